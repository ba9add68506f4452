"""Evgeniou and Pontil's linear multi-task SVM, by LIBLINEAR on their sparse feature map.

Both fits minimise Σ loss + (μ‖w₀‖² + Σ‖v_t‖²) / 2C, with w_t = w₀ + v_t and no intercept.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.svm import LinearSVC, LinearSVR


class LinearFit(NamedTuple):
    weights: np.ndarray  # (T, d): w₀ + v_t
    shared: np.ndarray  # (d,): w₀
    converged: bool  # by LIBLINEAR's own test, which is not a duality gap


def feature_map(X: np.ndarray, task: np.ndarray, mu: float) -> sparse.csr_matrix:
    """Φ(x, t) = (x/√μ, 0, …, x, …, 0), storing only the non-zero entries of X."""
    n, d = X.shape
    values = np.hstack([X / np.sqrt(mu), X])
    columns = np.hstack([np.tile(np.arange(d), (n, 1)), d * (task[:, None] + 1) + np.arange(d)])
    shape = (n, d * (task.max() + 2))
    features = sparse.csr_matrix((values.ravel(), columns.ravel(), 2 * d * np.arange(n + 1)), shape)
    features.eliminate_zeros()
    return features


def fit_regression(
    X: np.ndarray,
    y: np.ndarray,
    task: np.ndarray,
    *,
    mu: float,
    C: float,
    epsilon: float = 0.0,
    tol: float = 1e-4,
    max_iter: int = 1000,
) -> LinearFit:
    """The ε-insensitive loss. `tol` and `max_iter` default to scikit-learn's values."""
    svm = LinearSVR(epsilon=epsilon, C=C, fit_intercept=False, dual=True, tol=tol, max_iter=max_iter, random_state=0)
    return _fit(svm, X, y, task, mu)


def fit_classification(
    X: np.ndarray,
    y: np.ndarray,
    task: np.ndarray,
    *,
    mu: float,
    C: float,
    tol: float = 1e-2,
    max_iter: int = 100_000,
) -> LinearFit:
    """The hinge loss. A tighter `tol` costs LIBLINEAR many passes for little change in the objective."""
    svm = LinearSVC(loss="hinge", C=C, fit_intercept=False, dual=True, tol=tol, max_iter=max_iter, random_state=0)
    return _fit(svm, X, y, task, mu)


def _fit(svm: LinearSVC | LinearSVR, X: np.ndarray, y: np.ndarray, task: np.ndarray, mu: float) -> LinearFit:
    blocks = svm.fit(feature_map(X, task, mu), y).coef_.reshape(-1, X.shape[1])
    shared = blocks[0] / np.sqrt(mu)
    return LinearFit(shared + blocks[1:], shared, bool(svm.n_iter_ < svm.max_iter))
