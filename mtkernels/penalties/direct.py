"""Penalties that are not a function of A alone, and so take the whole proximal step themselves."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, NamedTuple

from mtkernels._base.pytree import Array
from mtkernels.penalties.base import Dual, Penalty
from mtkernels.task_matrix import LearnedMatrix


class Shrunk(NamedTuple):
    functions: Array
    A: LearnedMatrix
    norm: Array  # of the functions, under A
    cost: Array  # the penalty's value


class DirectPenalty(Penalty):
    """Base class. What is learned is kept in a subclass of `LearnedMatrix`, and reaches the fit as it is."""

    has_exact_step: ClassVar[bool] = False
    # Whether the functions must be weight vectors, a column for each feature of the kernel.
    needs_weights: ClassVar[bool] = False

    def value(self, A: Array) -> Array:
        raise ValueError(f"{type(self).__name__} has no value at a task matrix: it penalises what A is built from")

    def blank(self, functions: Array) -> LearnedMatrix:
        """What is learned, before any step, for functions of this shape."""
        raise NotImplementedError

    def shrink(self, point: Array, products: Callable, lam: Array, shift: Array, last: LearnedMatrix) -> Shrunk:
        """Minimise λ·norm + cost + (λ/shift)‖functions − point‖². `products` gives rows' inner products."""
        raise NotImplementedError

    def dual_at(self, representers: Array, lam: Array) -> Dual:
        """The conjugate, along the representers of a dual point."""
        raise NotImplementedError
