"""Array preparation that several peers share."""

from typing import NamedTuple

import numpy as np


class Scaler(NamedTuple):
    """Column means and standard deviations, taken from training rows."""

    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Scaler":
        scale = np.nanstd(values, axis=0)
        return cls(np.nanmean(values, axis=0), np.where(scale > 0, scale, 1.0))

    def apply(self, values: np.ndarray) -> np.ndarray:
        return (values - self.mean) / self.scale

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values * self.scale + self.mean


class Moments(NamedTuple):
    """Each task's X'X, X'y, y'y and number of rows: all that a squared loss needs."""

    xx: np.ndarray
    xy: np.ndarray
    yy: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, X: np.ndarray, y: np.ndarray, task: np.ndarray) -> "Moments":
        rows = np.bincount(task)
        blocks = np.split(np.column_stack([X, y])[np.argsort(task, kind="stable")], rows.cumsum()[:-1])
        products = np.array([block.T @ block for block in blocks])
        return cls(products[:, :-1, :-1].copy(), products[:, :-1, -1].copy(), products[:, -1, -1], rows)

    def times(self, weights: np.ndarray) -> np.ndarray:
        """X'Xw for each task, given (..., T, d) weights."""
        return (self.xx @ weights[..., None])[..., 0]

    def squared_errors(self, weights: np.ndarray) -> np.ndarray:
        """‖y - Xw‖² for each task, given (..., T, d) weights."""
        return self.yy + np.sum(weights * (self.times(weights) - 2 * self.xy), axis=-1)
