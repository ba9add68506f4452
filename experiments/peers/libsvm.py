"""The RBF multi-task SVM, by LIBSVM on the precomputed kernel k(x, x')·(1/μ + [t = t']).

LIBSVM always adds an unpenalised bias, so compare predictions with it, and not objectives.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn import config_context
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC


class KernelFits(NamedTuple):
    X: np.ndarray
    task: np.ndarray
    lengthscale: float
    mus: np.ndarray
    coefficients: np.ndarray  # (len(mus), n), signed, and 0 off the support
    biases: np.ndarray  # (len(mus),)


def fit(
    X: np.ndarray,
    y: np.ndarray,
    task: np.ndarray,
    *,
    mus: Sequence[float],
    C: float,
    lengthscale: float,
    tol: float = 1e-3,
) -> KernelFits:
    """One SVM for each μ, with k = exp(-d²/2ℓ²) evaluated once."""
    gram = rbf_kernel(X, gamma=0.5 / lengthscale**2)
    members = [np.flatnonzero(task == t) for t in np.unique(task)]
    blocks = [np.ix_(rows, rows) for rows in members]
    within_task = [gram[block] for block in blocks]
    coefficients, biases = np.zeros((len(mus), len(y))), np.zeros(len(mus))
    for i, mu in enumerate(mus):
        # μ times the kernel, with C/μ, is the same SVM, and only its within-task blocks change with μ.
        for block, values in zip(blocks, within_task, strict=True):
            gram[block] = (1 + mu) * values
        with config_context(assume_finite=True):
            svm = SVC(kernel="precomputed", C=C / mu, tol=tol, cache_size=1000).fit(gram, y)
        coefficients[i, svm.support_], biases[i] = mu * svm.dual_coef_[0], svm.intercept_[0]
    return KernelFits(X, task, lengthscale, np.asarray(mus, float), coefficients, biases)


def predict(fits: KernelFits, X: np.ndarray, task: np.ndarray) -> np.ndarray:
    """Decision values, (len(mus), n)."""
    kernel = rbf_kernel(fits.X, X, gamma=0.5 / fits.lengthscale**2)
    shared = fits.coefficients @ kernel / fits.mus[:, None]
    own = fits.coefficients @ (kernel * (fits.task[:, None] == task))
    return shared + own + fits.biases[:, None]
