"""The demo: `python -m mtkernels` on simulated tasks, and `python -m mtkernels school` on real ones."""

import argparse
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import mtkernels as mtk
from mtkernels import datasets, penalties, svm
from mtkernels.datasets import Dataset
from mtkernels.kernels import Linear
from mtkernels.structures import Common, Independent, Learned, SharedMean, Structure

# Cross-validation chooses among each family's members. A penalty's weight would only repeat what λ does.
LEARNED: dict[str, list[Structure]] = {
    "learned A, Frobenius": [Learned(penalties.Frobenius())],
    "learned A, trace": [Learned(penalties.Trace())],
    "learned A, clustered": [Learned(penalties.Clustered(3, eps_within=within)) for within in (10, 100)],
}
BASELINES: dict[str, list[Structure]] = {"independent": [Independent()], "pooled": [Common()]}


def simulated() -> None:
    """Sweep μ and learn A on clustered tasks, beside the two baselines."""
    tasks = datasets.clustered_tasks(n_tasks=18, n_features=20, n_clusters=3, n_train=20, noise=0.5)
    train, test = tasks.split(0)
    print(
        "18 simulated linear tasks in 3 clusters: 20 features, 20 training rows a task, noise variance 0.25.\n"
        "Each λ is chosen by cross-validation on the training rows. The gap bounds the objective's\n"
        "relative distance from its optimum.\n"
    )
    shared: dict[str, list[Structure]] = {f"shared mean, μ = {mu:g}": [SharedMean(mu)] for mu in (0.1, 1, 10, 100)}
    _print_row("", ["λ", "test MSE", "gap"])
    for name, structures in (BASELINES | shared | LEARNED).items():
        fit = _choose(_linear, structures, np.logspace(-1, 3, 9), train)
        _print_row(name, [f"{fit.model.lam:.3g}", f"{_squared_error(fit, test):.3f}", f"{fit.gap:.0e}"])


def sweep_school(pupils: Dataset) -> None:
    """Evgeniou and Pontil's sweep over μ and C, on every split."""
    print(
        f"School: {len(pupils.y):,} pupils in {pupils.n_tasks} schools, unscaled. Explained variance of the test\n"
        f"rows in %, as a mean over {len(pupils.splits)} splits, and the largest relative duality gap.\n"
    )
    mus, Cs = [0.5, 1, 2, 10, 1000], [0.1, 1]
    _print_row("linear ε-regression, ε = 0", [*(f"μ = {mu:g}" for mu in mus), "gap"])
    scores, gaps = _score_splits(lambda train: mtk.sweep(svm.regressor, train.data(), C=Cs, mu=mus, tol=1e-4), pupils)
    for C, row, gap in zip(Cs, scores, gaps, strict=True):
        _print_row(f"  C = {C:g}", [*(f"{score:.2f}" for score in row), f"{gap.max():.0e}"])


def learn_school(pupils: Dataset) -> None:
    """A learned A beside the two baselines, on every split."""
    print("\nSquared loss, with settings chosen by cross-validation on each split's training rows.")
    print("A is learned for the schools' differences from a common function.")
    _print_row("", ["score", "gap"])
    for name, structures in (BASELINES | LEARNED).items():
        model = _around_common if name in LEARNED else _linear
        score, gap = _score_splits(functools.partial(_choose, model, structures, np.logspace(-1, 6, 15)), pupils)
        _print_row(f"  {name}", [f"{score:.2f}", f"{gap:.0e}"])


def _linear(structure: Structure, lam: float) -> mtk.Model:
    return mtk.Model(Linear() * structure, lam=lam)


def _around_common(structure: Structure, lam: float) -> mtk.Model:
    # With μ = 1/λ the common function costs ‖f₀‖² throughout, and λ shrinks only the differences from it.
    return _linear(Common(1 / lam) + structure, lam)


def _choose(model: Callable[..., mtk.Model], structures: list[Structure], lams: np.ndarray, train: Dataset) -> mtk.Fit:
    return mtk.cross_validate(model, train.data(), folds=5, structure=structures, lam=lams, tol=1e-4).fit


def _squared_error(fit: mtk.Fit, test: Dataset) -> Any:
    return np.mean((mtk.predict(fit, test.X, test.task) - test.y) ** 2, axis=-1)


def _score_splits(fit_to: Callable[[Dataset], mtk.Fit], pupils: Dataset) -> tuple[Any, Any]:
    """The mean explained variance in %, and the largest gap."""
    fits = [(fit_to(train), test) for train, test in map(pupils.split, range(len(pupils.splits)))]
    scores = [100 * (1 - _squared_error(fit, test) / test.y.var()) for fit, test in fits]
    return np.mean(scores, axis=0), np.max([fit.gap for fit, _ in fits], axis=0)


def _print_row(name: str, cells: Iterable[str]) -> None:
    print(f"{name:<26}" + "".join(f"{cell:>10}" for cell in cells), flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m mtkernels", description="A demo of multi-task kernel learning.")
    parser.add_argument(
        "data",
        nargs="?",
        choices=["simulated", "school"],
        default="simulated",
        help="simulated tasks (the default, offline), or the School data, from MTKERNELS_DATA or by download",
    )
    if parser.parse_args(arguments).data == "simulated":
        simulated()
        return
    try:
        pupils = datasets.school()
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"The School data could not be loaded. {error}")
    sweep_school(pupils)
    learn_school(pupils)


if __name__ == "__main__":
    # Redirected output on Windows has no Greek letters by default.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    main()
