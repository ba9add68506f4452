"""Rows packed into equal tiles of one task each, so that ragged tasks make regular arrays."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from mtkernels._base.linalg import product
from mtkernels._base.pytree import Array, Node, static

_HEIGHTS = (*range(1, 17), 20, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
# Starting on a tile costs about as much as this many rows.
_OVERHEAD = 8
# From this many features on, a matrix for every tile at once would outweigh the features.
_WIDE = 64


def tile_counts(sizes: np.ndarray, height: int) -> np.ndarray:
    return np.maximum(-(-sizes // height), 1)


def best_height(sizes: np.ndarray) -> int:
    return min(
        (int(sizes.max()), *_HEIGHTS), key=lambda height: tile_counts(sizes, height).sum() * (height + _OVERHEAD)
    )


class Tiles(Node):
    rows: Array  # (tiles, height); the number of rows marks padding
    task: Array  # (tiles,), sorted; every task has at least one
    n_tasks: int = static()
    largest_task: int = static()

    @staticmethod
    def pack(task: np.ndarray, n_tasks: int, height: int | None = None) -> Tiles:
        sizes = np.bincount(task, minlength=n_tasks)
        height = height or best_height(sizes)
        per_task = tile_counts(sizes, height)
        padding = per_task * height - sizes
        rows = np.full(per_task.sum() * height, len(task), np.int32)
        # NumPy sorts integers of up to 16 bits in linear time.
        order = np.argsort(task.astype(np.min_scalar_type(n_tasks)), kind="stable")
        rows[np.arange(len(task)) + np.repeat(np.cumsum(padding) - padding, sizes)] = order
        owner = np.repeat(np.arange(n_tasks, dtype=np.int32), per_task)
        return Tiles(rows.reshape(-1, height), owner, n_tasks, int(sizes.max()))

    def arrange(self, per_row: Array) -> Array:
        """(rows, …) to (tiles, height, …), with zeros for padding."""
        return jnp.take(per_row, self.rows, axis=0, mode="fill", fill_value=0)

    def arrange_inputs(self, X: Array) -> Array:
        """`arrange`, with padding that repeats a real input, on which any kernel is finite."""
        return jnp.take(X, self.rows, axis=0, mode="clip")

    def restore(self, tiled: Array, n_rows: int) -> Array:
        """The inverse of `arrange`."""
        return jnp.zeros((n_rows, *tiled.shape[2:]), tiled.dtype).at[self.rows].set(tiled, mode="drop")

    def spread(self, per_task: Array) -> Array:
        """Give each tile its task's value."""
        return per_task if len(self.task) == self.n_tasks else per_task[self.task]

    def total(self, per_tile: Array) -> Array:
        """Sum over each task's tiles."""
        if len(self.task) == self.n_tasks:
            return per_tile
        return jax.ops.segment_sum(per_tile, self.task, self.n_tasks, indices_are_sorted=True)

    def products(self, left: Array, right: Array) -> Array:
        """Each task's Σ left'·right over its tiles, from two arrays of (tiles, entries, features)."""
        if left.shape[2] * right.shape[2] < _WIDE**2:
            return self.total(product(left.mT, right))

        def add(totals: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, None]:
            return totals.at[tile[0]].add(tile[1].T @ tile[2]), None

        zeros = jnp.zeros((self.n_tasks, left.shape[2], right.shape[2]), left.dtype)
        return jax.lax.scan(add, zeros, (self.task, left, right))[0]


class SpreadTiles(Tiles):
    """Rows that lie tile by tile already, so that none has to leave its device. Tiles are in any order."""

    def arrange(self, per_row: Array) -> Array:
        return per_row.reshape(*self.rows.shape, *per_row.shape[1:])

    def arrange_inputs(self, X: Array) -> Array:
        return self.arrange(X)

    def restore(self, tiled: Array, n_rows: int) -> Array:
        return tiled.reshape(n_rows, *tiled.shape[2:])

    def spread(self, per_task: Array) -> Array:
        return per_task[self.task]

    def total(self, per_tile: Array) -> Array:
        return jax.ops.segment_sum(per_tile, self.task, self.n_tasks)

    def products(self, left: Array, right: Array) -> Array:
        return self.total(product(left.mT, right))
