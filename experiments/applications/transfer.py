"""Transfer to a new task as its rows grow. The tasks are simulated."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import mtkernels as mtk
from experiments.applications.summary import Scores, draw, summarise
from experiments.runner import Run
from mtkernels import datasets, kernels, penalties, structures
from mtkernels.datasets import Dataset

_OLD_TASKS, _FEATURES, _NOISE = 30, 20, 0.5
_ROWS = (1, 2, 4, 8, 16, 32, 64)


def _model(tasks: structures.Structure, lam: float) -> mtk.Model:
    return mtk.Model(kernels.Linear() * tasks, lam=lam)


def _low_rank(lam: float) -> mtk.Model:
    return _model(structures.Learned(penalties.Trace(lam)), lam)


def simulate(n_new: int, seed: int) -> Dataset:
    """Tasks of rank 3. The first 30 are old, with 40 rows each; the others are new."""
    rows = [40] * _OLD_TASKS + [max(_ROWS)] * n_new
    return datasets.low_rank_tasks(len(rows), _FEATURES, rank=3, n_train=rows, noise=_NOISE, seed=seed)


def fit_old_tasks(old: Dataset) -> dict[str, mtk.Fit]:
    """Each method's fit, cross-validated on the old tasks."""
    learned, apart = (
        mtk.cross_validate(model, old.data(), lam=np.logspace(0, 2, 7), tol=1e-4).fit
        for model in (_low_rank, partial(_model, structures.Independent()))
    )
    return {"transfer": learned, "on its own": apart}


def learning_curve(fit: mtk.Fit, train: Dataset, test: Dataset) -> np.ndarray:
    """The new task's test MSE after its first rows. The rest get weight 0, so that nothing recompiles."""
    add = partial(mtk.add_task, fit, train.X, train.y, -1)
    fits = [add(weight=np.arange(len(train.y)) < count) for count in _ROWS]
    return np.array([np.mean((mtk.predict(larger, test.X, -1) - test.y) ** 2) for larger in fits])


def compare(n_new: int, seed: int) -> tuple[Scores, Scores]:
    """Mean learning curves for new tasks like the old ones, and for tasks from another simulation."""
    like, unlike = simulate(n_new, seed), simulate(n_new, seed + 1000)
    train, _ = like.split()
    fits = fit_old_tasks(train.take(train.task < _OLD_TASKS))

    def curves(tasks: Dataset) -> Scores:
        new = [[part.take(part.task == t) for part in tasks.split()] for t in range(_OLD_TASKS, tasks.n_tasks)]
        return {name: np.mean([learning_curve(fit, *each) for each in new], 0) for name, fit in fits.items()}

    return curves(like), curves(unlike)


def experiment(run: Run) -> dict[str, Any]:
    seeds = run.each(range(run.seed, run.seed + (2 if run.quick else 5)), "transfer")
    repeats = zip(*[compare(2 if run.quick else 10, seed) for seed in seeds], strict=True)
    summaries = dict(zip(("related", "unrelated"), map(summarise, repeats), strict=True))

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for (name, summary), ax in zip(summaries.items(), figure.subplots(1, 2, sharey=True), strict=True):
        ax.axhline(_NOISE**2, color="grey", linestyle=":", label="noise")
        draw(ax, _ROWS, summary)
        ax.set(title=f"Simulated new task, {name} to the old", xlabel="rows of the new task")
    figure.axes[0].set(ylabel="test mean squared error", ylim=(0, None))
    run.save(figure, "transfer")
    return {"noise_variance": _NOISE**2, "rows": _ROWS, "test_mse": summaries}
