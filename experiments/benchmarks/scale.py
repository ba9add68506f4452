"""Large jobs on one machine. Each runs in its own process and returns its seconds and peak memory.

The time covers building the data set, fitting and predicting every row. `Timing.answer` is the gap.
"""

from typing import Any

import numpy as np
import scipy.sparse

import mtkernels as mtk
from experiments.benchmarks.harness import Timing, in_own_process, timed
from mtkernels import kernels, losses, structures


def linear(n_rows: int = 1_000_000, structure: Any = None, loss: Any = None) -> Timing:
    """20 features, and a very unequal task for every 100 rows."""
    model = mtk.Model(kernels.Linear() * (structure or structures.SharedMean(1.0)), loss or losses.Squared())
    return in_own_process(_linear, model, n_rows)


def nystrom(n_rows: int = 200_000, n_tasks: int = 50, n_landmarks: int = 500) -> Timing:
    """An RBF kernel on 5 features."""
    return in_own_process(_curved, n_rows, n_tasks, n_landmarks, losses.Squared())


def exact(loss: Any, n_rows: int = 20_000, n_tasks: int = 50) -> Timing:
    """The data of `nystrom`, under the RBF kernel itself."""
    return in_own_process(_curved, n_rows, n_tasks, None, loss)


def hashing(n_users: int = 100_000, n_weights: int = 2**20, loss: Any = None) -> Timing:
    """Five messages a user on average, each with 10 of 50,000 words."""
    kernel = kernels.Hashed(kernels.Linear() + kernels.Constant(), n_weights)
    model = mtk.Model(kernel * structures.SharedMean(0.2), loss or losses.Squared(), lam=5.0)
    return in_own_process(_hashing, model, n_users)


def _linear(model: mtk.Model, n_rows: int) -> Timing:
    random = np.random.default_rng(0)
    task, X = _unequal(random, n_rows // 100, n_rows), random.normal(size=(n_rows, 20))
    weights = random.normal(size=20) + 0.5 * random.normal(size=(n_rows // 100, 20))
    return timed(_fit_and_predict, model, X, np.einsum("nd,nd->n", X, weights[task]) + random.normal(size=n_rows), task)


def _curved(n_rows: int, n_tasks: int, n_landmarks: int | None, loss: Any) -> Timing:
    random = np.random.default_rng(0)
    task, X = _unequal(random, n_tasks, n_rows), random.normal(size=(n_rows, 5))
    y = np.sin(X[:, 0] * X[:, 1]) + random.normal(size=n_tasks)[task] * np.cos(X[:, 2]) + random.normal(size=n_rows)
    kernel: kernels.Kernel = kernels.RBF(2.0)
    if n_landmarks:
        kernel = kernels.Nystrom(kernel, kernels.choose_landmarks(X, n_landmarks))
    return timed(_fit_and_predict, mtk.Model(kernel * structures.SharedMean(1.0), loss), X, y, task)


def _hashing(model: mtk.Model, n_users: int) -> Timing:
    random, n_rows, n_words = np.random.default_rng(0), 5 * n_users, 50_000
    user, words = _unequal(random, n_users, n_rows), _unequal(random, n_words, 10 * n_rows)
    X = scipy.sparse.csr_array((np.ones(len(words)), words, 10 * np.arange(n_rows + 1)), (n_rows, n_words))
    y = X @ random.normal(size=n_words) / 2 + random.normal(size=n_users)[user] + random.normal(size=n_rows)
    return timed(_fit_and_predict, model, X, y - np.median(y), user)


def _unequal(random: np.random.Generator, count: int, size: int) -> np.ndarray:
    """Shuffled labels from 0 to count − 1: each once, and the rest by Zipf's law."""
    shares = 1 / np.arange(1, count + 1)
    return random.permutation(np.r_[np.arange(count), random.choice(count, size - count, p=shares / shares.sum())])


def _fit_and_predict(model: mtk.Model, X: Any, y: np.ndarray, task: np.ndarray) -> float:
    fit = mtk.fit(model, mtk.Data.from_long(X, y > 0 if model.loss.targets == "classes" else y, task), tol=1e-4)
    np.asarray(mtk.predict(fit, X, task))
    return float(fit.gap)
