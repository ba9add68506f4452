"""`sweep`: a fit at every point of a grid."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtkernels._precision import precise
from mtkernels._pytree import is_concrete
from mtkernels.data import Data
from mtkernels.fitting.fit import fit, warn_unless_converged
from mtkernels.fitting.result import Fit
from mtkernels.model import Model
from mtkernels.selection.grid import Grid, Point, fit_each
from mtkernels.solvers import Solver


def sweep(
    model: Callable[..., Model],
    data: Data,
    /,
    *,
    tol: Any = None,
    solver: Solver | None = None,
    max_steps: Any = None,
    **parameters: Any,
) -> Fit:
    """Fit `model(**point)` at every point of a grid.

    Points share kernel matrices and their decompositions, start from their neighbours, and are
    solved one at a time, so memory does not grow with the grid beyond the results. Under tracing
    this is `jax.vmap` of `fit`.

    Args:
        model: a function from named parameters to a `Model`.
        tol, solver, max_steps: as for `fit`.
        **parameters: a sequence of values makes an axis, in keyword order; one value is held fixed.

    Returns:
        A grid of fits: `fits.objective` has the grid's shape, and `fits[i, j]` is a fit.
    """
    options = {"tol": tol, "solver": solver, "max_steps": max_steps}
    grid = Grid.of(model, parameters, options)
    # The model function may also close over traced values.
    if is_concrete(data, parameters, options) and is_concrete(models := precise(grid.models)(data)):
        return _on_host(models, data, grid.shape, options)

    def fit_at(*values: Any) -> Fit:
        return fit(model(**dict(zip(grid.axes, values, strict=True)), **grid.fixed), data, **options).replace(
            state=None
        )

    mapped: Callable[..., Fit] = lambda *values: fit_at(*values).replace(inputs=None)  # noqa: E731
    for axis in reversed(range(len(grid.axes))):
        mapped = jax.vmap(mapped, tuple(0 if other == axis else None for other in range(len(grid.axes))))
    fits = mapped(*map(jnp.asarray, grid.axes.values()))
    return fits if all(term.explicit for term in fits.terms) else fits.replace(inputs=data.inputs)


@precise
def _on_host(models: dict[Point, Model], data: Data, shape: tuple[int, ...], options: dict[str, Any]) -> Fit:
    forms = {(jax.tree.structure(model), *(leaf.shape for leaf in jax.tree.leaves(model))) for model in models.values()}
    if len(forms) > 1:
        raise ValueError(
            "a sweep stacks its fits, so its parameters may change numbers only, and not the model's form "
            "(a class, a degree, a shape); loop over the forms, or compare them with `cross_validate`"
        )
    stacked = None
    for point, result, job in fit_each(models, data, **options):
        arrays = result.replace(model=None, inputs=None)
        if stacked is None:
            stacked = jax.tree.map(lambda leaf: np.empty(shape + leaf.shape, leaf.dtype), arrays)
        for whole, leaf in zip(jax.tree.leaves(stacked), jax.tree.leaves(arrays), strict=True):
            whole[point] = leaf
        stop = job.stop
        del job

    def stack(*leaves: np.ndarray) -> np.ndarray:
        if all(np.array_equal(leaf, leaves[0]) for leaf in leaves):
            return np.broadcast_to(leaves[0], shape + leaves[0].shape)
        return np.stack(leaves).reshape(shape + leaves[0].shape)

    fits = jax.tree.map(jnp.asarray, stacked)
    fits = fits.replace(
        model=jax.tree.map(stack, *(models[point] for point in np.ndindex(shape))), inputs=result.inputs
    )
    warn_unless_converged(fits, stop)
    return fits
