"""Evaluating fitted functions at new inputs."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtkernels._inputs import as_inputs, in_column_order, namespace
from mtkernels._precision import cast, precise
from mtkernels._pytree import Array, is_concrete, nodes
from mtkernels.data import Data
from mtkernels.fitting.result import Fit, FittedTerm
from mtkernels.kernels import Kernel, Precomputed

# Rows are taken in batches whose kernel values are about this many numbers.
_BATCH_NUMBERS = 2**22


def predict(fit: Fit, X: Any, task: Any = None, *, index: Any = None) -> Array:
    """The fitted functions at X: scores for a classifier, and utilities for choices.

    Args:
        X: (n, d), or (n, options, d) for choices.
        task: each row's label, or one label for all rows. Without it, every task is predicted.
            A task that was not seen gets the shared function, if the structure has one.
        index: positions from `fit.index` or `data.index` in place of labels, for traced code.

    Returns:
        (n,) in the order of X's rows, or (n, T) without `task`. A grid's axes come first.
    """
    return _predict(fit.unnamed(), *read_query(fit, X, task, index), by_term=False)[0]


def predict_terms(fit: Fit, X: Any, task: Any = None, *, index: Any = None) -> tuple[Array, ...]:
    """Each term's part of `predict`, in the model's order. They sum to the prediction."""
    return _predict(fit.unnamed(), *read_query(fit, X, task, index), by_term=True)


def read_query(fit: Fit, X: Any, task: Any, index: Any) -> tuple[Array, Array | None]:
    """Checked inputs, and each row's position among the tasks (T if unseen), or None for all tasks."""
    if not isinstance(fit, Fit):
        raise TypeError(f"the first argument must be a fit, as `fit` returns it; got {type(fit).__name__}")
    X = in_column_order(X, fit.names.columns)
    X = as_inputs(
        X,
        ndim=3 if getattr(X, "ndim", None) == 3 or (fit.model.loss.targets == "choices" and np.ndim(X) == 3) else 2,
    )
    if X.shape[-1] != fit.n_columns:
        precomputed = any(isinstance(part, Precomputed) for part in nodes(fit.model))
        hint = (
            "one for each training row" if precomputed else f"as in training (one row has shape (1, {fit.n_columns}))"
        )
        raise ValueError(f"X must have {fit.n_columns} columns, {hint}; got shape {X.shape}")
    if task is not None and index is not None:
        raise ValueError("give `task` (labels) or `index` (positions), not both")
    if task is not None:
        single = not isinstance(task, list | tuple) and np.ndim(task) == 0 and is_concrete(task)
        index = fit.index(np.asarray(task)[None])[0] if single else fit.index(task)
    if index is None:
        return X, None
    index = namespace(index).asarray(index)
    if index.shape not in ((), X.shape[:1]):
        raise ValueError(f"task must have one entry for each of X's {len(X)} rows; got shape {index.shape}")
    if not np.issubdtype(index.dtype, np.integer):
        raise ValueError(f"index must hold whole numbers; got {index.dtype}. Pass labels as `task`")
    if is_concrete(index) and ((index < 0) | (index >= _n_known(fit))).any():
        raise ValueError(f"index must lie between 0 and {_n_known(fit) - 1}; get it from `fit.index(labels)`")
    return X, namespace(index).broadcast_to(index, X.shape[:1]).astype(np.int32)


def at_data(fit: Fit, data: Data) -> Array:
    """Predictions for data with the fit's own tasks, shaped like `data.y`."""
    return _predict(fit.unnamed(), data.X, data.task, by_term=False)[0]


def _n_known(fit: Fit) -> int:
    return fit.n_tasks + any(term.shared is not None for term in fit.terms)


@precise
def _predict(fit: Fit, X: Array, index: Array | None, *, by_term: bool) -> tuple[Array, ...]:
    axes = len(fit.shape)
    kernels = fit.model.kernels
    # A grid whose points have the same kernels and inputs evaluates them once.
    alike = (fit.inputs is None or fit.inputs.ndim == 2) and all(
        is_concrete(leaf) and (np.asarray(leaf) == np.asarray(leaf)[(0,) * axes]).all()
        for leaf in jax.tree.leaves(kernels if axes else ())
    )
    return _evaluate(fit, cast(X, fit.objective.dtype), index, by_term=by_term, alike=alike)


@functools.partial(jax.jit, static_argnames=("by_term", "alike"))
def _evaluate(fit: Fit, X: Array, index: Array | None, *, by_term: bool, alike: bool) -> tuple[Array, ...]:
    if not alike:
        return fit.map_points(lambda one: _evaluate(one, X, index, by_term=by_term, alike=True))
    grid = fit.shape
    kernels = jax.tree.map(lambda leaf: leaf[(0,) * len(grid)], fit.model.kernels)
    rows = X.reshape(-1, X.shape[-1])
    tasks = None if index is None else jnp.repeat(index, math.prod(X.shape[1:-1]))

    def of_batch(batch: tuple[Array, Array | None]) -> tuple[Array, ...]:
        parts = tuple(_term_values(k, term, fit.inputs, *batch) for k, term in zip(kernels, fit.terms, strict=True))
        return parts if by_term else (sum(parts),)

    width = sum(term.coefficients.shape[-1] for term in fit.terms) * (1 if index is None else math.prod(grid))
    parts = in_batches(of_batch, (rows, tasks), max(_BATCH_NUMBERS // width, 16))
    if tasks is not None:  # JAX would clamp a traced index that is out of range
        known = ((tasks >= 0) & (tasks < _n_known(fit))).reshape(-1, *[1] * len(grid))
        parts = tuple(jnp.where(known, part, jnp.nan) for part in parts)
    shape = (*grid, *X.shape[:-1], *([fit.n_tasks] if index is None else []))
    return tuple(jnp.moveaxis(part, 0, len(grid)).reshape(shape) for part in parts)


def in_batches(function: Any, rows: Any, size: int) -> Any:
    """Apply `function` to at most `size` rows of a pytree at a time, and join the results."""
    n = len(jax.tree.leaves(rows)[0])
    if n <= size:
        return function(rows)
    count = -(-n // size)
    positions = jnp.minimum(jnp.arange(count * -(-n // count)), n - 1).reshape(count, -1)
    results = jax.lax.map(lambda chosen: function(jax.tree.map(lambda leaf: leaf[chosen], rows)), positions)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:n], results)


def _term_values(kernel: Kernel, term: FittedTerm, inputs: Array | None, X: Array, index: Array | None) -> Array:
    """(rows, *grid) for the tasks at `index`, or (rows, *grid, T)."""
    basis = kernel.features(X) if term.explicit else kernel.matrix(X, inputs)
    if index is None:
        return jnp.einsum("nm,...tm->n...t", basis, term.coefficients)
    T = term.coefficients.shape[-2]
    seen = jnp.einsum("nm,...nm->n...", basis, jnp.take(term.coefficients, index, axis=-2, mode="clip"))
    unseen = 0 if term.shared is None else jnp.einsum("nm,...m->n...", basis, term.shared)
    return jnp.where((index < T).reshape(-1, *[1] * (seen.ndim - 1)), seen, unseen)
