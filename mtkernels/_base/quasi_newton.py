"""L-BFGS for a smooth function plus an l1 term, with exact zeros (the orthant-wise method of Andrew and Gao)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from mtkernels._base.precision import epsilon, tiny
from mtkernels._base.pytree import Array, Node, choose

# A call ends once the slope has fallen to this share, or after this many steps.
_REDUCTION, _STEPS = 1e-2, 40
_TRIALS = 25  # of a step's length


class Point(Node):
    x: Array
    value: Array
    slope: Array  # the shortest subgradient, which is zero at a stationary point


def descend(smooth: Callable[[Array], Array], x: Array, l1: Array, *, non_negative: bool) -> Point:
    """Move from x most of the way to a local minimum of smooth(x) + l1·Σ|x|."""
    lbfgs = optax.scale_by_lbfgs(memory_size=6)

    def at(x: Array) -> Point:
        value, gradient = jax.value_and_grad(smooth)(x)
        at_zero = gradient - jnp.clip(gradient, -l1, jnp.inf if non_negative else l1)
        return Point(x, value + l1 * jnp.sum(jnp.abs(x)), jnp.where(x == 0, at_zero, gradient + l1 * jnp.sign(x)))

    def step(state: tuple) -> tuple:
        point, memory, count, _ = state
        orthant = jnp.sign(jnp.where(point.x == 0, -point.slope, point.x))
        direction, memory = lbfgs.update(point.slope, memory, point.x)
        direction = jnp.where((point.x != 0) | (direction * point.slope > 0), direction, 0)
        trusted = (count > 0) & (jnp.vdot(direction, point.slope) > 0)
        direction = jnp.where(trusted, direction, _first_guess(point) * point.slope)

        def shorten(search: tuple) -> tuple:
            moved = point.x - 0.25 ** search[1] * direction
            return at(jnp.where(moved * orthant > 0, moved, 0)), search[1] + 1

        trial, _ = jax.lax.while_loop(
            lambda search: ~_improves(search[0], point) & (search[1] < _TRIALS),
            shorten,
            (point, jnp.zeros((), x.dtype)),
        )
        improved = _improves(trial, point)
        return choose(improved, trial, point), memory, count + 1, improved

    def unfinished(state: tuple) -> Array:
        point, _, count, moved = state
        return moved & (count < _STEPS) & (jnp.linalg.norm(point.slope) > _REDUCTION * jnp.linalg.norm(first.slope))

    first = at(x)
    return jax.lax.while_loop(unfinished, step, (first, lbfgs.init(x), 0, True))[0]


def _first_guess(point: Point) -> Array:
    """A step length in the problem's own units, for when no curvature is known."""
    size, steepness = jnp.sum(point.x**2), jnp.sum(point.slope**2)
    return jnp.where(size > 0, size / (point.value + tiny(size)), point.value / (steepness + tiny(size))) / 4


def _improves(trial: Point, point: Point) -> Array:
    moved = trial.x - point.x
    expected, noise = jnp.vdot(point.slope, moved), epsilon(moved) ** 0.75 * jnp.abs(point.value)
    lower = trial.value <= point.value + 1e-4 * expected
    # Where values differ by rounding alone, the slopes tell whether the step overshot.
    short = jnp.vdot(jnp.where(trial.x == 0, point.slope, trial.slope), moved) <= -0.8 * expected
    return (expected < 0) & jnp.where(-expected > noise, lower, short & (trial.value <= point.value + noise))
