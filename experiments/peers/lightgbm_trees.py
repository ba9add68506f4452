"""Boosted trees with the task as a categorical feature, by LightGBM."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import lightgbm
import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold

# LightGBM's default of 100 rows a category would never let a small task be split off.
CANDIDATES = tuple(
    {"num_leaves": leaves, "min_data_per_group": rows, "cat_smooth": smoothing}
    for leaves in (4, 8, 24)
    for rows, smoothing in ((5, 2), (50, 10))
)


class TreeFit(NamedTuple):
    booster: lightgbm.Booster
    settings: dict[str, Any]  # the chosen candidate, with its number of trees


def fit(
    X: np.ndarray,
    y: np.ndarray,
    task: np.ndarray,
    *,
    classification: bool = False,
    candidates: Sequence[Mapping[str, Any]] = CANDIDATES,
    folds: int = 5,
    threads: int = 1,
    seed: int = 0,
) -> TreeFit:
    """Choose among `candidates`, and the number of trees, by cross-validation on these rows; then refit."""
    common = {
        "objective": "binary" if classification else "regression",
        "learning_rate": 0.05,
        "feature_fraction": 0.7,
        "max_cat_threshold": 64,
        "num_threads": threads,
        "seed": seed,
        "verbosity": -1,
    }
    features, target = np.column_stack([task, X]), (y > 0).astype(float) if classification else y
    splitter = (StratifiedKFold if classification else KFold)(folds, shuffle=True, random_state=seed)
    splits = list(splitter.split(features, target))

    def rows() -> lightgbm.Dataset:
        return lightgbm.Dataset(features, target, categorical_feature=[0])

    def validate(candidate: Mapping[str, Any]) -> tuple[float, dict[str, Any]]:
        stop = lightgbm.early_stopping(30, verbose=False)
        history = lightgbm.cv({**common, **candidate}, rows(), 2000, folds=splits, callbacks=[stop])
        losses = np.asarray(history["valid binary_logloss-mean" if classification else "valid l2-mean"])
        return losses[-1], {**candidate, "num_iterations": len(losses)}

    _, settings = min(map(validate, candidates), key=lambda scored: scored[0])
    return TreeFit(lightgbm.train({**common, **settings}, rows()), settings)


def predict(fit: TreeFit, X: np.ndarray, task: np.ndarray) -> np.ndarray:
    """Predicted values, or log-odds for classification."""
    return np.asarray(fit.booster.predict(np.column_stack([task, X]), raw_score=True))


def leaves(fit: TreeFit, X: np.ndarray, task: np.ndarray) -> np.ndarray:
    """(n, trees): the leaf that each row reaches in each tree."""
    return np.asarray(fit.booster.predict(np.column_stack([task, X]), pred_leaf=True))
