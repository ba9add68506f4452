"""Independent RBF kernel ridge regressions on shared inputs, with λ cross-validated by himalaya."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from himalaya.kernel_ridge import KernelRidgeCV
from sklearn.model_selection import KFold

from experiments.peers._arrays import Scaler


class RidgeResult(NamedTuple):
    prediction: np.ndarray  # (n_new, T)
    lams: np.ndarray  # (T,), the λ that each task chose
    scores: np.ndarray  # (T,), each task's cross-validated score there; higher is better


def fit_predict(
    X: np.ndarray,
    Y: np.ndarray,
    X_new: np.ndarray,
    *,
    lengthscale: float,
    lams: Sequence[float] = tuple(np.logspace(-6, 1, 20)),
    folds: int = 5,
    seed: int = 0,
) -> RidgeResult:
    """Minimise ‖y - f‖² + λ‖f‖² for each column of Y, with k = exp(-d²/2ℓ²).

    Inputs and outputs are standardised first, which himalaya needs and does not do; `lengthscale` is in those
    units. Folds are shuffled, since recorded rows often come in time order.
    """
    inputs, outputs = Scaler.of(X), Scaler.of(Y)
    model = KernelRidgeCV(
        alphas=np.asarray(lams, float),
        kernel="rbf",
        kernel_params={"gamma": 0.5 / lengthscale**2},
        cv=KFold(folds, shuffle=True, random_state=seed),
    ).fit(inputs.apply(X), outputs.apply(Y))
    return RidgeResult(outputs.undo(model.predict(inputs.apply(X_new))), model.best_alphas_, model.cv_scores_)
