"""Linear mixed models with correlated random effects, by mixedlm-rs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from mixedlm_rs import MixedLM
from scipy.linalg import qr

# The constant, then the pupil-level columns: two of the three years, female, and two of the three bands.
_SCHOOL_RANDOM_COLUMNS = (27, 0, 1, 5, 8, 9)


class MixedFit(NamedTuple):
    weights: np.ndarray  # (T, d): fixed plus random effects
    shared: np.ndarray  # (d,): the fixed effects
    covariance: np.ndarray  # of the random effects
    noise_variance: float
    log_likelihood: float  # restricted, under REML
    converged: bool


def fit(
    X: np.ndarray,
    y: np.ndarray,
    task: np.ndarray,
    *,
    random_columns: Sequence[int],
    fixed_columns: Sequence[int] | None = None,
    reml: bool = True,
) -> MixedFit:
    """Fixed effects on `fixed_columns` (all by default), which must have full rank, and random effects.

    No intercept is added. For a random intercept and slope, pass X = [1, x] and `random_columns=[0, 1]`.
    """
    fixed, random = list(range(X.shape[1]) if fixed_columns is None else fixed_columns), list(random_columns)
    result = MixedLM(y, X[:, fixed], task, exog_re=X[:, random]).fit(reml=reml)
    shared = np.zeros(X.shape[1])
    shared[fixed] = result.fe_params
    weights = np.tile(shared, (task.max() + 1, 1))
    weights[np.ix_(np.asarray(result.model.group_labels), np.array(random))] += result.random_effects_array
    return MixedFit(weights, shared, result.cov_re, result.scale, result.llf, result.converged)


def fit_school(X: np.ndarray, y: np.ndarray, task: np.ndarray) -> MixedFit:
    """A random intercept and five random slopes on School's 28 columns; redundant ones are not fitted."""
    _, pivots = qr(X, mode="r", pivoting=True)
    independent = sorted(pivots[: np.linalg.matrix_rank(X)])
    return fit(X, y, task, random_columns=_SCHOOL_RANDOM_COLUMNS, fixed_columns=independent)
