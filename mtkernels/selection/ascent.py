"""Maximising with L-BFGS.

The loop and its line search run on the host, so the objective is compiled once and not inside each
of them, a point where it breaks down is only a step too long, and Ctrl-C works.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import LbfgsInvHessProduct

from mtkernels._base.progress import progress

_MEMORY = 30  # steps
# The search ends when this many steps together gain less than the tolerance.
_PATIENCE = 4
# The most that a coordinate moves at a step's first try; longer leaps land on plateaus in log space.
_REACH = 2.0


class Point(NamedTuple):
    position: np.ndarray
    value: float
    gradient: np.ndarray
    extra: Any  # whatever the objective wants back at the next point

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.value) and np.isfinite(self.gradient).all())


Objective = Callable[[np.ndarray, Any], Point]


def ascend(objective: Objective, point: Point, tol: float, max_steps: int) -> tuple[Point, int, bool]:
    """The best point reached from a finite one, the steps taken, and whether it is a maximum within `tol`."""
    values = [point.value]
    history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
    with progress(None, "tuning", "step") as advance:
        for step in range(max_steps):
            if not point.gradient.any():
                return point, step, True
            direction = _direction(point.gradient, history)
            promise = point.gradient @ direction
            if step and 0 <= promise < tol * 1e-3:
                return point, step, True
            if (better := _line_search(objective, point, direction)) is None:
                # Near a maximum, rounding in the value hides what little is left to gain.
                return point, step, bool(0 <= promise < tol + 1e-8 * abs(point.value))
            move, bend = better.position - point.position, point.gradient - better.gradient
            if move @ bend > 0:
                history.append((move, bend))
            point = better
            values.append(point.value)
            advance()
            if len(values) > _PATIENCE and values[-1] - values[-1 - _PATIENCE] < tol:
                return point, step + 1, True
    return point, max_steps, False


def _direction(gradient: np.ndarray, history: deque[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """The quasi-Newton step, from past moves and the falls in the gradient along them."""
    if not history:
        return gradient / max(float(np.linalg.norm(gradient)), 1)
    moves, bends = map(np.array, zip(*history, strict=True))
    # SciPy starts from the identity, so the gradients are put in the units of the latest move.
    scale = moves[-1] @ bends[-1] / (bends[-1] @ bends[-1])
    return LbfgsInvHessProduct(moves, scale * bends) @ (scale * gradient)


def _line_search(objective: Objective, point: Point, direction: np.ndarray) -> Point | None:
    """A point that meets the weak Wolfe conditions, or at least is higher; None if there is none."""
    slope, best = point.gradient @ direction, None
    low, high, length = 0.0, np.inf, min(1.0, _REACH / np.abs(direction).max())
    for _ in range(20 if slope > 0 else 0):
        trial = objective(point.position + length * direction, point.extra)
        if not trial.finite or trial.value <= point.value + 1e-4 * length * slope:
            high = length
        elif trial.gradient @ direction > 0.9 * slope:
            low, best = length, trial
        else:
            return trial
        length = 3 * length if high == np.inf else low + (high - low) / 3
    return best
