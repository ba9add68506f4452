"""Classical linear regression of several outputs on shared inputs, standardised and with an intercept."""

from collections.abc import Callable

import numpy as np

from experiments.peers._arrays import Scaler

_LAMS = np.logspace(-4, 4, 33)
_FOLDS = 10


def ridge(X: np.ndarray, Y: np.ndarray, X_new: np.ndarray, *, lams: np.ndarray = _LAMS) -> np.ndarray:
    """(n_new, T) predictions of ridge, with one cross-validated λ for all outputs."""
    return _tune_and_predict(_ridge_weights, X, Y, X_new, lams)


def curds_and_whey(X: np.ndarray, Y: np.ndarray, X_new: np.ndarray, *, lams: np.ndarray = _LAMS) -> np.ndarray:
    """(n_new, T) predictions of Breiman and Friedman's (1997) method, on top of ridge.

    It shrinks the predictions along each canonical direction of the outputs by the generalised
    cross-validation factor, the more so the weaker that direction's correlation with the inputs. λ is
    cross-validated for the whole method: ridge's own best λ would shrink twice. Y needs full column rank.
    """
    return _tune_and_predict(_curds_and_whey_weights, X, Y, X_new, lams)


def _ridge_weights(X: np.ndarray, Y: np.ndarray, lam: float) -> np.ndarray:
    return np.linalg.solve(X.T @ X + lam * np.eye(X.shape[1]), X.T @ Y)


def _curds_and_whey_weights(X: np.ndarray, Y: np.ndarray, lam: float) -> np.ndarray:
    whitened, factor = np.linalg.qr(Y)
    weights = _ridge_weights(X, whitened, lam)
    c2, directions = np.linalg.eigh(whitened.T @ X @ weights)  # squared canonical correlations
    r = np.trace(_ridge_weights(X, X, lam)) / len(X)  # degrees of freedom a row
    shrinkage = np.maximum((1 - r) * (c2 - r) / ((1 - r) ** 2 * c2 + r**2 * (1 - c2)), 0)
    return (weights @ directions * shrinkage) @ directions.T @ factor


def _tune_and_predict(
    weights_of: Callable[[np.ndarray, np.ndarray, float], np.ndarray],
    X: np.ndarray,
    Y: np.ndarray,
    X_new: np.ndarray,
    lams: np.ndarray,
) -> np.ndarray:
    def predict(rows: np.ndarray, lam: float, at: np.ndarray) -> np.ndarray:
        inputs, outputs = Scaler.of(X[rows]), Scaler.of(Y[rows])
        return outputs.undo(inputs.apply(at) @ weights_of(inputs.apply(X[rows]), outputs.apply(Y[rows]), lam))

    def held_out_error(lam: float) -> float:
        folds = [np.arange(len(X)) % _FOLDS == fold for fold in range(_FOLDS)]
        residuals = np.vstack([Y[held] - predict(~held, lam, X[held]) for held in folds])
        return np.mean((residuals / Scaler.of(Y).scale) ** 2)

    return predict(np.arange(len(X)), min(lams, key=held_out_error), X_new)
