"""What the representations share whose functions are weight vectors."""

from typing import ClassVar

import jax.numpy as jnp

from mtkernels._base.pytree import Array
from mtkernels.gram.base import Gram
from mtkernels.task_matrix import Parts

Weights = tuple[Parts, ...]


class WeightGram(Gram):
    """Theta is each term's whitened weights."""

    explicit: ClassVar[bool] = True

    def halves(self, functions: Array) -> tuple[Array, Array]:
        return functions, functions

    def coordinates(self, term: int, functions: Array) -> Array:
        return functions

    def from_coefficients(self, term: int, coefficients: Array) -> Array:
        return coefficients

    def parts(self, theta: Weights) -> Weights:
        return theta

    def keeping(self, theta: Weights, parts: Weights) -> Weights:
        return parts

    def rounding(self, c: Array, largest_variance: Array) -> Array:
        # Ψ'c is summed before it is squared, so only the root of the cancellation counts.
        return jnp.sqrt(largest_variance * jnp.sum(c**2) * self.norm(self.represent(c)))
