"""Losses L(y, f): what a mistake costs. All work entry by entry, except `Choice`."""

from __future__ import annotations

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.special import entr

from mtkernels._base import rules
from mtkernels._base.linalg import safe_sqrt
from mtkernels._base.precision import epsilon, precise, tiny
from mtkernels._base.pytree import Array, Node, number

__all__ = ["Choice", "EpsilonInsensitive", "Hinge", "Huber", "Logistic", "Loss", "Quantile", "Squared"]


class Curvature(Node):
    """A factor R of a loss's Hessian H = RR' in the predictions.

    R is diag(root), or with `probabilities` p along the last axis, (I − p1')·diag(root).
    Both methods accept extra trailing axes.
    """

    root: Array
    probabilities: Array | None = None

    @staticmethod
    def diagonal(second_derivatives: Array) -> Curvature:
        return Curvature(safe_sqrt(second_derivatives))

    def weighted(self, weight: Array) -> Curvature:
        return self.replace(root=self.root * safe_sqrt(weight))

    def whiten(self, values: Array) -> Array:
        """R' values."""
        if self.probabilities is not None:
            values = values - jnp.sum(_like(self.probabilities, values) * values, self.root.ndim - 1, keepdims=True)
        return _like(self.root, values) * values

    def colour(self, values: Array) -> Array:
        """R values."""
        values = _like(self.root, values) * values
        if self.probabilities is None:
            return values
        return values - _like(self.probabilities, values) * jnp.sum(values, self.root.ndim - 1, keepdims=True)


def _like(entries: Array, values: Array) -> Array:
    return entries.reshape(entries.shape + (1,) * (values.ndim - entries.ndim))


class Loss(Node):
    """Base class. A convex loss defines `value`, `dual`, `project` and `prox`."""

    # Differentiable, so that Newton's method applies and fits have gradients.
    smooth: ClassVar[bool] = False
    # Smooth but without curvature far from the target, where Newton's method crawls.
    flat_tails: ClassVar[bool] = False
    # Exactly (y − f)², so that one linear solve is enough.
    quadratic: ClassVar[bool] = False
    # What y holds: "values", "classes" (as ±1) or "choices" (one-hot).
    targets: ClassVar[str] = "values"

    @precise
    def __call__(self, y: Any, f: Any) -> Array:
        """The loss of each prediction f against its target y."""
        return self.value(jnp.asarray(y) * 1.0, jnp.asarray(f) * 1.0)

    def value(self, y: Array, f: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must define `value`")

    def dual(self, y: Array, u: Array) -> Array:
        """φ(u) = min over f of L(y, f) + uf, for u in its domain: minus the conjugate at −u."""
        raise NotImplementedError(f"{type(self).__name__} must define `dual`")

    def project(self, y: Array, u: Array) -> Array:
        """A point of `dual`'s domain near u, and u itself if it lies there."""
        raise NotImplementedError(f"{type(self).__name__} must define `project`")

    def prox(self, y: Array, v: Array, step: Array) -> Array:
        """argmin over f of step·L(y, f) + (f − v)²/2, for step ≥ 0."""
        raise NotImplementedError(f"{type(self).__name__} must define `prox`")

    def prox_near(self, y: Array, v: Array, step: Array, guess: Array) -> Array:
        """`prox`, for a loss that finds it sooner from a guess."""
        return self.prox(y, v, step)

    def pull(self, y: Array, f: Array) -> Array:
        """−∂L/∂f: the dual variable that belongs to f."""
        return -jax.grad(lambda f: jnp.sum(self.value(y, f)))(f)

    def curvature(self, y: Array, f: Array) -> Curvature:
        second = -jax.jvp(lambda f: self.pull(y, f), (f,), (jnp.ones_like(f),))[1]
        return Curvature.diagonal(second)


class Squared(Loss):
    """(y − f)²."""

    smooth: ClassVar[bool] = True
    quadratic: ClassVar[bool] = True

    def value(self, y: Array, f: Array) -> Array:
        return (y - f) ** 2

    def dual(self, y: Array, u: Array) -> Array:
        return u * y - u**2 / 4

    def project(self, y: Array, u: Array) -> Array:
        return u

    def prox(self, y: Array, v: Array, step: Array) -> Array:
        return v + step * (y - v) / (step + 0.5)


class Huber(Loss):
    """r² for residuals r up to `delta`, and 2δ|r| − δ² beyond."""

    delta: Array = number(rules.positive, default=1.0)
    smooth: ClassVar[bool] = True
    flat_tails: ClassVar[bool] = True

    def value(self, y: Array, f: Array) -> Array:
        residual = jnp.abs(y - f)
        return jnp.where(residual <= self.delta, (y - f) ** 2, self.delta * (2 * residual - self.delta))

    def dual(self, y: Array, u: Array) -> Array:
        return u * y - u**2 / 4

    def project(self, y: Array, u: Array) -> Array:
        return jnp.clip(u, -2 * self.delta, 2 * self.delta)

    def prox(self, y: Array, v: Array, step: Array) -> Array:
        return v + step * self.project(y, (y - v) / (step + 0.5))


class PiecewiseLinear(Loss):
    """A loss whose dual is uy − ε|u| on an interval, which is all that such losses differ in."""

    def interval(self, y: Array) -> tuple[Array, Array]:
        raise NotImplementedError

    @property
    def dead_zone(self) -> Array:
        return 0.0

    def _excess(self, residual: Array) -> Array:
        return residual - jnp.clip(residual, -self.dead_zone, self.dead_zone)

    def value(self, y: Array, f: Array) -> Array:
        (low, high), excess = self.interval(y), self._excess(y - f)
        return jnp.maximum(low * excess, high * excess)

    def dual(self, y: Array, u: Array) -> Array:
        return u * y - self.dead_zone * jnp.abs(u)

    def project(self, y: Array, u: Array) -> Array:
        return jnp.clip(u, *self.interval(y))

    def prox(self, y: Array, v: Array, step: Array) -> Array:
        low, high = self.interval(y)
        return v + jnp.clip(self._excess(y - v), step * low, step * high)


class Hinge(PiecewiseLinear):
    """max(0, 1 − yf), for two classes."""

    targets: ClassVar[str] = "classes"

    def value(self, y: Array, f: Array) -> Array:
        return jnp.maximum(1 - y * f, 0)

    def interval(self, y: Array) -> tuple[Array, Array]:
        return jnp.minimum(y, 0), jnp.maximum(y, 0)


class EpsilonInsensitive(PiecewiseLinear):
    """max(0, |y − f| − ε). With ε = 0 it is the absolute loss."""

    epsilon: Array = number(rules.non_negative, default=0.0)

    def interval(self, y: Array) -> tuple[Array, Array]:
        return -1.0, 1.0

    @property
    def dead_zone(self) -> Array:
        return self.epsilon


class Quantile(PiecewiseLinear):
    """max(τr, (τ − 1)r) for the residual r = y − f, which fits the quantile of `level` τ."""

    level: Array = number(rules.fraction, default=0.5)

    def interval(self, y: Array) -> tuple[Array, Array]:
        return self.level - 1, self.level


class Logistic(Loss):
    """log(1 + exp(−yf)), for two classes."""

    smooth: ClassVar[bool] = True
    targets: ClassVar[str] = "classes"

    def value(self, y: Array, f: Array) -> Array:
        return jnp.logaddexp(0, -y * f)

    def dual(self, y: Array, u: Array) -> Array:
        return entr(u * y) + entr(1 - u * y)

    def project(self, y: Array, u: Array) -> Array:
        return y * jnp.clip(u * y, 0, 1)

    def pull(self, y: Array, f: Array) -> Array:
        return y * jax.nn.sigmoid(-y * f)

    def prox(self, y: Array, v: Array, step: Array) -> Array:
        # The margin m solves m − yv = step·σ(−m). That is concave for m > 0 and convex for m < 0,
        # so Newton's method is monotone from any point between 0 and the root.
        start = y * v

        def newton(margin: Array) -> Array:
            miss = jax.nn.sigmoid(-margin)
            return margin - (margin - start - step * miss) / (1 + step * miss * (1 - miss))

        return y * _fixed_point(newton, jnp.clip(0, start, start + step))


class Choice(Loss):
    """−log softmax(f)[chosen]: one pick among the options on the last axis, with y one-hot.

    A question's loss stands at its chosen option, and the other entries are 0.
    """

    smooth: ClassVar[bool] = True
    targets: ClassVar[str] = "choices"

    def value(self, y: Array, f: Array) -> Array:
        return -y * jax.nn.log_softmax(f)

    def dual(self, y: Array, u: Array) -> Array:
        return entr(jnp.maximum(y - u, 0))

    def project(self, y: Array, u: Array) -> Array:
        # Mending the chosen entry keeps small probabilities of the others exact.
        others = jnp.maximum(-u, 0) * (1 - y)
        others /= jnp.maximum(jnp.sum(others, -1, keepdims=True), 1)
        return y * jnp.sum(others, -1, keepdims=True) - others

    def pull(self, y: Array, f: Array) -> Array:
        return y - jax.nn.softmax(f)

    def curvature(self, y: Array, f: Array) -> Curvature:
        return Curvature(jnp.exp(jax.nn.log_softmax(f) / 2), jax.nn.softmax(f))

    def prox(self, y: Array, v: Array, step: Array) -> Array:
        return self.prox_near(y, v, step, v)

    def prox_near(self, y: Array, v: Array, step: Array, guess: Array) -> Array:
        # Each option solves log p + step·(p − y) = v + level, and `level` makes Σp = 1.
        def newton(log_p: Array) -> Array:
            p = jnp.exp(log_p)
            excess, slope = log_p - v - step * self.project(y, y - p), 1 + step * p
            level = jnp.sum(p * excess / slope, -1, keepdims=True) / jnp.sum(p / slope, -1, keepdims=True)
            move = (level - excess) / slope
            # Rises are taken in p, where the equation is concave, so that they cannot overshoot.
            free = jnp.maximum(-jnp.log(step * p + tiny(p)), 0)
            return jax.nn.log_softmax(log_p + jnp.minimum(move, free) + jnp.log1p(jnp.maximum(move - free, 0)))

        # f has the mean of v. Written as v + step·(y − p), it would lose a digit for each tenfold step.
        log_p = _fixed_point(newton, jax.nn.log_softmax(guess))
        return log_p + jnp.mean(v - log_p, -1, keepdims=True)


def _fixed_point(newton: Any, start: Array) -> Array:
    """Repeat a Newton step until it moves so little that the next would be below rounding."""

    def unsettled(state: tuple) -> Array:
        x, previous, count = state
        return jnp.any(jnp.abs(x - previous) > epsilon(x) ** 0.5 * (1 + jnp.abs(x))) & (count < 60)

    first = start, jnp.full_like(start, jnp.inf), 0
    return jax.lax.while_loop(unsettled, lambda state: (newton(state[0]), state[0], state[2] + 1), first)[0]
