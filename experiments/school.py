"""Evgeniou and Pontil's (2004) Table 3 on the School data, and later methods on the same splits."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import mtkernels as mtk
from experiments import metrics
from experiments.peers import task_clustering
from experiments.runner import Run, main
from experiments.timing import timed
from experiments.trials import OURS, PUBLISHED, RIVAL, dot_plot, summarize
from mtkernels import kernels, penalties, structures, svm
from mtkernels.datasets import Dataset

MUS, CS = [0.5, 1, 2, 10, 1000], [0.1, 1]
# The paper's Table 3, a row for each C. The first two figures at C = 1 are approximate.
PAPER = {"svm": [[34.30, 34.28, 34.26, 34.32, 11.92], [34.3, 34.3, 34.11, 29.71, 4.83]], "task_clustering": 29.5}
POOLED, SHARED_MEAN, CLUSTERING = "pooled ridge", "shared mean", "task clustering, 2 clusters"
ONE_CLUSTER, SCORE = "task clustering, 1 cluster", "explained_variance"
FEW_SCHOOLS = 30
LINEAR = kernels.Linear()

# From training rows, and new inputs with their schools, to predictions and notes on the fit.
Method = Callable[[Dataset, np.ndarray, np.ndarray], tuple[np.ndarray, dict[str, Any]]]


def searched(
    model: Callable[..., mtk.Model], train: Dataset, X: np.ndarray, task: np.ndarray, **search: Any
) -> tuple[np.ndarray, dict[str, Any]]:
    found = mtk.cross_validate(model, train.data(), metric="mse", **search)
    notes = {"chosen": found.best, "at_edge": bool(found.at_edge), "failed_points": int(np.sum(found.failed))}
    return mtk.predict(found.fit, X, task), notes


def ridge(tasks: Callable[..., structures.Structure], **grid: Any) -> Method:
    def model(lam: float, **numbers: float) -> mtk.Model:
        return mtk.Model(LINEAR * tasks(**numbers), lam=lam)

    return partial(searched, model, folds=5, lam=np.logspace(-1, 2.5, 8), **grid)


def learned(penalty: Callable[[float], penalties.Penalty], weights: np.ndarray, tol: float = 1e-4) -> Method:
    """Each school's weights are a hardly shrunk common part, plus its own part under the penalty."""

    def model(weight: float) -> mtk.Model:
        return mtk.Model(LINEAR * (structures.Common(0.01) + structures.Learned(penalty(weight))), lam=100.0)

    return partial(searched, model, folds=5, tol=tol, weight=weights)


def clustering(n_clusters: int, train: Dataset, X: np.ndarray, task: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    fit = task_clustering.fit(train.X, train.y, train.task, n_clusters=n_clusters)
    return np.sum(X * fit.weights[task], axis=1), {"converged": fit.converged}


def curved(landmarks: np.ndarray, lengthscale: float, shared: float, intercept: float, slope: float) -> mtk.Model:
    curve = shared * kernels.Nystrom(kernels.RBF(lengthscale), landmarks)
    line = kernels.Constant(intercept) + kernels.Linear(slope)
    return mtk.Model((curve + LINEAR) * structures.Common() + line * structures.Independent())


def non_linear(train: Dataset, X: np.ndarray, task: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    landmarks = mtk.fixed(kernels.choose_landmarks(train.X, 128))
    start = {"lengthscale": 2.0, "shared": 0.1, "intercept": 0.1, "slope": 0.01}
    tuned = mtk.tune(curved, train.data(), tol=0.01, landmarks=landmarks, **start)
    notes = {"chosen": {name: tuned.best[name] for name in start}, "converged": bool(tuned.converged)}
    return mtk.predict(tuned.fit, X, task), notes


def default_estimator(train: Dataset, X: np.ndarray, task: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    estimator = mtk.estimators.MultiTaskRegressor(task=0).fit(np.column_stack([train.task, train.X]), train.y)
    return estimator.predict(np.column_stack([task, X])), {}


def standardized(method: Method) -> Method:
    """`method` with y and the two percentages standardised. Indicators and the constant column stay 0 or 1."""

    def scaled(train: Dataset, X: np.ndarray, task: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        measured = np.ptp(train.X, axis=0) > 1
        centre, unit = measured * train.X.mean(axis=0), np.where(measured, train.X.std(axis=0), 1)
        rows = replace(train, X=(train.X - centre) / unit, y=(train.y - train.y.mean()) / train.y.std())
        prediction, notes = method(rows, (X - centre) / unit, task)
        return train.y.mean() + train.y.std() * prediction, notes

    return scaled


def powers(low: float, high: float, per_decade: int = 3) -> np.ndarray:
    return np.logspace(low, high, round((high - low) * per_decade) + 1)


ON_STANDARD_SCALE: dict[str, Method] = {
    "independent ridge": ridge(structures.Independent),
    POOLED: ridge(structures.Common),
    SHARED_MEAN: ridge(structures.SharedMean, mu=powers(-3, 0, 1)),
    ONE_CLUSTER: partial(clustering, 1),
    CLUSTERING: partial(clustering, 2),
    "Trace": learned(penalties.Trace, powers(0, 2)),
    "TraceBound": learned(penalties.TraceBound, powers(0, 2)),
    "Frobenius": learned(penalties.Frobenius, powers(1, 3)),
    "SquaredFrobenius": learned(penalties.SquaredFrobenius, powers(-1, 3, 2)),
    "Schatten, p = 1.5": learned(partial(penalties.Schatten, 1.5), powers(-0.5, 2.5, 2)),
    "Clustered, 3 clusters": learned(lambda w: penalties.Clustered(3, w, w, 10 * w), powers(-2, 0)),
    "FeatureSelection": learned(penalties.FeatureSelection, powers(0, 2)),
    "LogDet": learned(partial(penalties.LogDet, epsilon=10.0), powers(1, 3), tol=1e-3),
    "Rank, 2": learned(partial(penalties.Rank, 2), powers(0, 2), tol=1e-3),
    "RBF kernel, shared": non_linear,
}
# Each step under these penalties takes dozens of T×T decompositions.
COSTLY: dict[str, Method] = {
    "Trace + OffDiagonalL1": learned(
        lambda w: w * (penalties.Trace() + penalties.OffDiagonalL1(0.03)), powers(-0.5, 2, 2), tol=1e-3
    ),
    "SparseBasis, 3": learned(partial(penalties.SparseBasis, 3), powers(0, 1.5, 2), tol=1e-2),
    "Laplacian": learned(penalties.Laplacian, powers(-2, 2, 2), tol=1e-2),
}
# Every form of model takes seconds to compile.
NOT_QUICK = ["TraceBound", "Frobenius", "SquaredFrobenius", "Schatten, p = 1.5", "FeatureSelection", "LogDet"]
METHODS: dict[str, Method] = {
    "multi-task SVM": partial(searched, svm.regressor, folds=3, tol=1e-3, mu=MUS, C=CS, epsilon=0.0),
    **{name: standardized(method) for name, method in (ON_STANDARD_SCALE | COSTLY).items()},
    "default estimator": default_estimator,
}

Splits = list[tuple[Dataset, Dataset]]


def first_schools(splits: Splits, n_schools: int) -> Splits:
    return [(train.take(train.task < n_schools), test.take(test.task < n_schools)) for train, test in splits]


def table_3(splits: Splits) -> dict[str, Any]:
    """The paper's linear ε-regression at each C and μ, with ε = 0 and unscaled data."""
    scores, seconds = [], []
    for train, test in splits:
        fits, spent = timed(partial(mtk.sweep, svm.regressor, C=CS, mu=MUS, epsilon=0.0, tol=1e-4), train.data())
        scores.append(metrics.explained_variance(test.y, mtk.predict(fits, test.X, test.task)))
        seconds.append(spent)
    spread = {"mean": np.mean(scores, axis=0), "sd": np.std(scores, axis=0, ddof=1)}
    return {"C": CS, "mu": MUS, **spread, "cpu_seconds": np.median(seconds)}


def compare(run: Run, methods: Mapping[str, Method], splits: Splits) -> dict[str, Any]:
    def score(method: Method, train: Dataset, test: Dataset) -> dict[str, Any]:
        (prediction, notes), seconds = timed(method, train, test.X, test.task)
        return {SCORE: metrics.explained_variance(test.y, prediction), "cpu_seconds": seconds, **notes}

    repeats = [
        {name: score(method, *split) for name, method in methods.items()} for split in run.each(splits, "splits")
    ]
    return summarize(repeats, [SCORE], against=[POOLED, SHARED_MEAN, CLUSTERING])


def plot(table: dict[str, Any], methods: dict[str, Any]) -> Figure:
    figure = Figure((11.5, 5.4), layout="constrained")
    curves, ranking = figure.subplots(1, 2)
    for C, style, ours, paper in zip(CS, ["o-", "s--"], table["mean"], PAPER["svm"], strict=True):
        curves.semilogx(MUS, ours, style, color=OURS, label=f"ours, C = {C}")
        curves.semilogx(MUS, paper, style, color=PUBLISHED, mfc="none", lw=1, label=f"paper, C = {C}")
    curves.axhline(methods[POOLED][SCORE]["mean"], color="gray", lw=1, label=POOLED)
    curves.axhline(PAPER["task_clustering"], color=RIVAL, linestyle=":", label="task clustering, as published")
    curves.set(title="The multi-task SVM", xlabel="μ", ylabel="explained variance, %")
    curves.set_xticks(MUS, map(str, MUS))
    curves.minorticks_off()
    curves.legend(frameon=False)
    means = {name: result[SCORE]["mean"] for name, result in methods.items()}
    dot_plot(ranking, dict(sorted(means.items(), key=lambda item: -item[1])), [ONE_CLUSTER, CLUSTERING], ".2f")
    ranking.set(title="Every method, tuned on training rows", xlabel="explained variance, %")
    return figure


def experiment(run: Run) -> dict[str, Any]:
    """The multi-task SVM, learned structures and task clustering, on exam scores in 139 schools."""
    dataset = mtk.datasets.school()
    splits = [dataset.split(i) for i in range(2 if run.quick else 10)]
    table = table_3(splits)
    left_out = [*COSTLY, *NOT_QUICK] if run.quick else COSTLY
    methods = compare(run, {name: method for name, method in METHODS.items() if name not in left_out}, splits)
    run.save(plot(table, methods))
    results = {"splits": len(splits), "paper": PAPER, "table_3": table, "methods": methods}
    if run.quick:
        run.skipped |= dict.fromkeys(left_out, "left out by --quick")
        return results
    costly = {name: METHODS[name] for name in [SHARED_MEAN, "Trace", *COSTLY]}
    few = compare(run, costly, first_schools(splits, FEW_SCHOOLS))
    return results | {"few_schools": {"schools": FEW_SCHOOLS, "methods": few}}


if __name__ == "__main__":
    main("school", experiment)
