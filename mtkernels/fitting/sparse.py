"""Fitted functions at sparse inputs, and those whose weights are hashed."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from mtkernels._base.pytree import Array
from mtkernels.fitting.result import FittedTerm
from mtkernels.kernels import Hashed, Kernel
from mtkernels.kernels.sparse import sparse_features
from mtkernels.task_matrix import Parts, TaskMatrix


class HashedTerm(FittedTerm):
    """The tasks' own weights are in `table`, and `coefficients` is a column with each task's scale on them."""

    table: Array | None


def hashed_term(A: TaskMatrix, parts: Parts) -> HashedTerm:
    if parts.own is None:
        return HashedTerm(jnp.zeros((A.n_tasks, 1), jnp.result_type(A.common)), A.shared(parts), None, True, None)
    return HashedTerm(A.own_scale, A.shared(parts), None, True, parts.own[0])


def sparse_values(kernel: Kernel, term: FittedTerm, X: Array, index: Array | None) -> Array:
    """One term of one fit: (rows,) for the tasks at `index`, or (rows, T)."""
    T = len(term.coefficients)
    features = kernel.shared_features(X) if isinstance(kernel, Hashed) else sparse_features(kernel, X)
    shared = jnp.zeros(len(X), X.dtype) if term.shared is None else features.times(term.shared)

    def seen(index: Array) -> Array:
        if not (isinstance(kernel, Hashed) and isinstance(term, HashedTerm)):
            return features.times(term.coefficients, index)
        if term.table is None:
            return shared
        return shared + term.coefficients[index, 0] * kernel.own_features(X, index).times(term.table)

    if index is None:
        return jax.lax.map(lambda task: seen(jnp.full(len(X), task)), jnp.arange(T)).T
    return jnp.where(index < T, seen(index), shared)
