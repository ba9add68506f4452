"""The six data sets: their splits, scores, baselines and rivals."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from experiments import metrics
from experiments.rivals import methods
from mtkernels import datasets, structures
from mtkernels.datasets import Dataset

Split = tuple[Dataset, Dataset]


class Score(NamedTuple):
    """`of(test, prediction)` is one number a split, or where there is one split, one for each site or person."""

    of: Callable[[Dataset, np.ndarray], Any]
    higher_is_better: bool


class Problem(NamedTuple):
    load: Callable[[], Dataset]
    scores: dict[str, Score]
    baselines: dict[str, methods.Method]
    rivals: dict[str, tuple[str, Callable[..., np.ndarray]]]  # the peer's module, and a method that takes it first
    split: Callable[[Dataset, int], Split] = Dataset.split
    paired_by: str = "split"


def _hide_cadmium(sites: Dataset, i: int) -> Split:
    """Train on logs, with nickel and zinc known at the test sites too."""
    return replace(sites, y=np.log(sites.y)).hide("Cd", split=i), sites.split(i)[1]


def _by_person(score: Callable[..., float], test: Dataset, chances: np.ndarray) -> list[float]:
    return [score(test.y[test.task == person], chances[test.task == person]) for person in np.unique(test.task)]


def _baselines(method: Callable[..., np.ndarray]) -> dict[str, methods.Method]:
    return {"independent": partial(method, structures.Independent()), "pooled": partial(method, structures.Common())}


_LIGHTGBM = {"LightGBM": ("lightgbm_trees", methods.trees)}
_GPBOOST = {"GPBoost": ("gpboost_slopes", methods.independent_slopes)}

PROBLEMS = {
    "School": Problem(
        datasets.school,
        {"explained variance, %": Score(lambda test, found: metrics.explained_variance(test.y, found), True)},
        _baselines(methods.linear),
        {"mixedlm-rs": ("mixedlm", methods.five_slopes), **_LIGHTGBM},
    ),
    "Landmine": Problem(
        datasets.landmine,
        {"mean AUC, %": Score(lambda test, found: metrics.mean_auc(test.y, found, test.task), True)},
        _baselines(methods.linear),
        {**_LIGHTGBM, **_GPBOOST},
    ),
    "Computer": Problem(
        datasets.computer,
        {"RMSE": Score(lambda test, found: np.sqrt(np.mean((found - test.y) ** 2)), False)},
        _baselines(methods.linear),
        {**_GPBOOST, "mixedlm-rs": ("mixedlm", methods.correlated_slopes)},
    ),
    "SARCOS": Problem(
        datasets.sarcos,
        {"mean nMSE": Score(lambda test, found: metrics.normalized_mse(test.y, found), False)},
        {"independent": methods.each_output},
        {"GPyTorch": ("gpytorch_gp", methods.shared_inputs), "himalaya": ("himalaya_ridge", methods.kernel_ridge)},
    ),
    "Jura": Problem(
        partial(datasets.jura, ["Cd", "Ni", "Zn"]),
        {"MAE of cadmium": Score(lambda test, logs: np.abs(np.exp(logs[:, 0]) - test.y[:, 0]), False)},
        {"independent": methods.each_output, "pooled": methods.one_surface},
        {
            "GPyTorch, two terms": ("gpytorch_gp", partial(methods.coregionalised, n_terms=2)),
            "GPyTorch, one term": ("gpytorch_gp", partial(methods.coregionalised, n_terms=1)),
        },
        _hide_cadmium,
        "site",
    ),
    "Camera": Problem(
        datasets.camera,
        {
            "log-likelihood": Score(partial(_by_person, metrics.choice_log_likelihood), True),
            "hit rate, %": Score(partial(_by_person, metrics.hit_rate), True),
        },
        _baselines(methods.logit),
        {"NumPyro": ("numpyro_logit", methods.hierarchical_bayes)},
        paired_by="person",
    ),
}
