"""A sparse matrix that can pass through compiled code."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from mtkernels._base.memory import refuse_if_too_large
from mtkernels._base.pytree import Array, Node, is_concrete, static

# A matrix is as good dense if it has this few entries, or this few for each one stored.
_SMALL, _FULL = 2**22, 8


class SparseRows(Node):
    """The stored entries, in any order. Entries at the same place add up."""

    values: Array
    rows: Array
    columns: Array
    shape: tuple[int, int] = static()

    ndim: ClassVar[int] = 2

    @staticmethod
    def padded(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> SparseRows:
        """With up to an eighth more entries, all zero, so that similar matrices share a compilation."""
        if max(*shape, 2 * len(values)) >= 2**31:
            raise ValueError(f"a sparse X must have under 2³¹ rows and columns and 2³⁰ entries; got shape {shape}")
        extra = 0, -len(values) % 2 ** max(len(values).bit_length() - 4, 0)
        places = (np.pad(index.astype(np.int32), extra) for index in (rows, columns))
        return SparseRows(np.pad(values, extra), next(places), next(places), (int(shape[0]), int(shape[1])))

    @staticmethod
    def of(X: Array) -> SparseRows:
        """A dense matrix with every entry stored; a sparse one as it is."""
        if isinstance(X, SparseRows):
            return X
        rows, columns = jnp.indices(X.shape, np.int32).reshape(2, -1)
        return SparseRows(X.ravel(), rows, columns, X.shape)

    @staticmethod
    def side_by_side(parts: list[SparseRows]) -> SparseRows:
        starts = np.cumsum([0, *(part.shape[1] for part in parts)]).tolist()
        return SparseRows(
            jnp.concatenate([part.values for part in parts]),
            jnp.concatenate([part.rows for part in parts]),
            jnp.concatenate([part.columns + start for part, start in zip(parts, starts[:-1], strict=True)]),
            (len(parts[0]), starts[-1]),
        )

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def as_good_dense(self) -> bool:
        return math.prod(self.shape) <= max(_SMALL, _FULL * self.values.shape[-1])

    def __len__(self) -> int:
        return self.shape[0]

    def astype(self, dtype: Any) -> SparseRows:
        return self.replace(values=self.values.astype(dtype))

    def dense(self) -> Array:
        job = f"making a sparse X of {self.shape[0]:,} × {self.shape[1]:,} dense, as this kernel or call must,"
        refuse_if_too_large(2 * math.prod(self.shape) * self.dtype.itemsize, job, "pass fewer rows at a time")
        if is_concrete(self):
            return scipy.sparse.coo_array((self.values, (self.rows, self.columns)), self.shape).toarray()
        return jnp.zeros(self.shape, self.dtype).at[self.rows, self.columns].add(self.values)

    def select(self, chosen: np.ndarray) -> SparseRows:
        """The columns at these positions. The others' entries stay, as zeros."""
        position = np.full(self.shape[1], -1, np.int32)
        position[chosen] = np.arange(len(chosen))
        if np.sum(position >= 0) < len(chosen):
            raise ValueError("a column of a sparse X cannot be chosen twice")
        columns = jnp.asarray(position)[self.columns]
        values = jnp.where(columns >= 0, self.values, 0)
        return SparseRows(values, self.rows, jnp.maximum(columns, 0), (len(self), len(chosen)))

    def squared(self) -> SparseRows:
        return self.replace(values=self.values**2)

    def row_sums(self, per_entry: Array) -> Array:
        return jax.ops.segment_sum(per_entry, self.rows, len(self))

    def times(self, weights: Array, which: Array | None = None) -> Array:
        """Each row's product with a vector of weights, or with the row of a matrix that `which` gives it."""
        chosen = weights[self.columns] if which is None else weights[which[self.rows], self.columns]
        return self.row_sums(self.values * chosen)

    def combine(self, c: Array, which: Array | None = None, count: int = 1) -> Array:
        """The adjoint of `times`: Σ cᵢ·rowᵢ, or `count` such sums with each row in the one that `which` names."""
        terms = self.values * c[self.rows]
        if which is None:
            return jax.ops.segment_sum(terms, self.columns, self.shape[1])
        return jnp.zeros((count, self.shape[1]), terms.dtype).at[which[self.rows], self.columns].add(terms)
