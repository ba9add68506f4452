"""Tools for derivative rules that are right or say that they are not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import gmres

from mtkernels._base.lapack import eigvalsh
from mtkernels._base.precision import epsilon
from mtkernels._base.pytree import Array, Tree, is_concrete
from mtkernels._base.warning import ConvergenceWarning, warn

_KRYLOV_VECTORS = 50
_MOST_ROUNDS = 200


class NoDerivativeError(NotImplementedError, ValueError):
    """A derivative was asked for where none is offered."""


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def refuse_derivative(tree: Tree, message: str) -> Tree:
    """The identity, which raises if it is differentiated."""
    return tree


@refuse_derivative.defjvp
def _refuse(message: str, primals: tuple, tangents: tuple) -> tuple:
    raise NoDerivativeError(message)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def refuse_derivative_if_singular(covariance: Array, message: str) -> Array:
    """The identity, which raises if it is differentiated at a singular matrix."""
    return covariance


@refuse_derivative_if_singular.defjvp
def _refuse_if_singular(message: str, primals: tuple, tangents: tuple) -> tuple:
    eigenvalues = eigvalsh(primals[0])
    refuse_if(jnp.any(eigenvalues[..., 0] <= 100 * epsilon(eigenvalues) * eigenvalues[..., -1]), message)
    return primals[0], tangents[0]


def refuse_if(condition: Array, message: str) -> None:
    def refuse() -> None:
        raise NoDerivativeError(message)

    if not is_concrete(condition):
        on_host_if(condition, refuse)
    elif condition:
        refuse()


def on_host_if(condition: Array, action: Callable[[], None]) -> None:
    """Run `action` from compiled code, whenever the condition holds."""

    # Under vmap both branches run, so the host checks again.
    def act(holds: Array) -> None:
        if holds:
            action()

    jax.lax.cond(condition, lambda: jax.debug.callback(act, condition), lambda: None)


def checked_solve(
    operator: Callable[[Tree], Tree], target: Tree, inverse: Callable[[Tree], Tree] | None = None
) -> Tree:
    """x with operator(x) = target, in forward and reverse mode. It warns if x is inaccurate.

    A linear `inverse` is refined against rounding. Without one, restarted GMRES solves the system.
    """
    flat, unravel = ravel_pytree(target)

    def on_vectors(function: Callable[[Tree], Tree]) -> Callable[[Array], Array]:
        return lambda vector: ravel_pytree(function(unravel(vector)))[0]

    def solve(matvec: Callable[[Array], Array], b: Array, *, transposed: bool) -> Array:
        if inverse is None:
            return _refined(matvec, b, lambda r: r, functools.partial(_gmres_cycle, matvec))
        direct = on_vectors(inverse)
        return _refined(matvec, b, _transpose(direct, b) if transposed else direct, lambda error: error)

    solvers = (functools.partial(solve, transposed=transposed) for transposed in (False, True))
    return unravel(jax.lax.custom_linear_solve(on_vectors(operator), flat, *solvers))


def transposable(linear: Callable[[Tree], Tree], like: Tree) -> Callable[[Tree], Tree]:
    """A linear function as its own derivative, which JAX can transpose even through scatters and solvers."""
    return jax.linearize(linear, jax.tree.map(jnp.zeros_like, like))[1]


def _transpose(linear: Callable[[Array], Array], like: Array) -> Callable[[Array], Array]:
    pull_back = jax.vjp(linear, jnp.zeros_like(like))[1]
    return lambda vector: pull_back(vector)[0]


def _size(vector: Array) -> Array:
    return jnp.max(jnp.abs(vector))


class _Refinement(NamedTuple):
    x: Array
    first: Array  # the size of the error at x = 0
    last: Array
    stalls: Array
    rounds: Array


def _refined(matvec: Callable, b: Array, estimate_error: Callable, correct: Callable) -> Array:
    """Add corrections until the error is near rounding, or stops falling."""
    eps = epsilon(b)

    def refine(state: _Refinement) -> _Refinement:
        error = estimate_error(b - matvec(state.x))
        size = _size(error)
        first = jnp.where(state.rounds == 0, size, state.first)
        stalls = state.stalls + (size > 0.95 * state.last)
        return _Refinement(state.x + correct(error), first, size, stalls, state.rounds + 1)

    def unsettled(state: _Refinement) -> Array:
        return (state.last > eps**0.6 * state.first) & (state.stalls < 4) & (state.rounds < _MOST_ROUNDS)

    zero = jnp.zeros((), b.dtype)
    found = jax.lax.while_loop(unsettled, refine, _Refinement(jnp.zeros_like(b), zero, zero + jnp.inf, 0, 0))
    on_host_if(~(found.last <= eps**0.3 * found.first), _warn_inaccurate)
    return found.x


def _gmres_cycle(matvec: Callable[[Array], Array], b: Array) -> Array:
    # JAX's tests for breakdown are absolute.
    scale = jnp.where(_size(b) > 0, _size(b), 1)
    tol = epsilon(b) ** 0.4
    return scale * gmres(matvec, b / scale, tol=tol, restart=_KRYLOV_VECTORS, maxiter=1, solve_method="incremental")[0]


def _warn_inaccurate() -> None:
    warn(
        "the linear system behind a derivative could not be solved accurately, so the derivative is unreliable. "
        "The solution may not be unique: raise lam, scale the inputs, or use float64.",
        ConvergenceWarning,
    )
