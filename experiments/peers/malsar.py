"""Trace-norm multi-task regression by the method of MALSAR's `Least_Trace`: accelerated proximal gradient.

It minimises Σ_t ‖y_t - X_t w_t‖² + 2√(λγ)·‖W‖_*, which has the same optimum as learning A under γ tr A.
To be a fair rival it works on each task's X'X, restarts its momentum, and starts each λ from the last.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from experiments.peers._arrays import Moments

_STEPS_BETWEEN_CHECKS = 20


class TraceNormFit(NamedTuple):
    weights: np.ndarray  # (T, d)
    objective: float
    gap: float  # the relative duality gap; above `tol` if the steps ran out
    steps: int


def fit_path(
    X: np.ndarray,
    y: np.ndarray,
    task: np.ndarray,
    *,
    lams: Sequence[float],
    gamma: float = 1.0,
    tol: float = 1e-6,
    max_steps: int = 200_000,
) -> list[TraceNormFit]:
    """A fit for each of `lams`, in the order given. They are solved from the largest down."""
    moments = Moments.of(X, y, task)
    step = 0.5 / np.linalg.eigvalsh(moments.xx).max()
    weights, fits = np.zeros_like(moments.xy), {}
    for lam in sorted(set(lams), reverse=True):
        fits[lam] = _fista(moments, weights, 2 * np.sqrt(lam * gamma), step, tol, max_steps)
        weights = fits[lam].weights
    return [fits[lam] for lam in lams]


def _fista(
    moments: Moments, weights: np.ndarray, strength: float, step: float, tol: float, max_steps: int
) -> TraceNormFit:
    ahead, momentum, steps = weights, 1.0, 0
    while True:
        objective, gap = _certify(moments, weights, strength)
        if gap <= tol or steps >= max_steps:
            return TraceNormFit(weights, objective, gap, steps)
        for _ in range(_STEPS_BETWEEN_CHECKS):
            descended = ahead - 2 * step * (moments.times(ahead) - moments.xy)
            previous, weights = weights, _shrink_singular_values(descended, step * strength)
            if np.vdot(ahead - weights, weights - previous) > 0:
                momentum = 1.0
            last, momentum = momentum, (1 + np.sqrt(1 + 4 * momentum**2)) / 2
            ahead = weights + (last - 1) / momentum * (weights - previous)
        steps += _STEPS_BETWEEN_CHECKS


def _shrink_singular_values(W: np.ndarray, threshold: float) -> np.ndarray:
    if W.shape[0] < W.shape[1]:
        return _shrink_singular_values(W.T, threshold).T
    # Decomposing the smaller Gram matrix is cheaper than an SVD, and the gap checks the result.
    squares, vectors = np.linalg.eigh(W.T @ W)
    kept = squares > threshold**2
    vectors = vectors[:, kept]
    return (W @ vectors * (1 - threshold / np.sqrt(squares[kept]))) @ vectors.T


def _certify(moments: Moments, weights: np.ndarray, strength: float) -> tuple[float, float]:
    """The objective and its relative gap to the dual at the residuals, scaled to be feasible."""
    squared_error = moments.squared_errors(weights).sum()
    primal = squared_error + strength * np.linalg.norm(weights, "nuc")
    gradient_norm = 2 * np.linalg.norm(moments.times(weights) - moments.xy, 2)
    scale = strength / max(strength, gradient_norm)
    dual = 2 * scale * (moments.yy.sum() - np.vdot(moments.xy, weights)) - scale**2 * squared_error
    return float(primal), float((primal - dual) / primal) if primal > 0 else 0.0
