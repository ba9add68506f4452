"""Sparse task relations: an l1 penalty off A's diagonal, added to any spectral penalty."""

from __future__ import annotations

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from mtkernels._base import rules
from mtkernels._base.lapack import eigvalsh
from mtkernels._base.linalg import add_diagonal, definite_inverse, eigen_map
from mtkernels._base.precision import epsilon, tiny
from mtkernels._base.pytree import Array, Node, number
from mtkernels.penalties.base import Dual, Penalty
from mtkernels.penalties.spectral import SpectralPenalty

# More save few outer steps, and with 5 or fewer the hinge loss can stall.
_INNER_STEPS = 10


class OffDiagonalL1(Penalty):
    """weight · Σ|A[s, t]| over s ≠ t. It leaves the diagonal free, so add a spectral penalty such as `Trace`."""

    weight: Array = number(rules.non_negative, default=1.0)

    def value(self, A: Array) -> Array:
        return self.weight * jnp.sum(jnp.abs(_off_diagonal(A)))

    def check(self, n_tasks: int) -> None:
        raise ValueError("OffDiagonalL1 alone lets A's diagonal grow without bound; use OffDiagonalL1(h) + Trace(g)")

    def plus(self, other: Penalty) -> Penalty | None:
        if isinstance(other, OffDiagonalL1):
            return OffDiagonalL1(self.weight + other.weight)
        return SparseSum(other, self) if isinstance(other, SpectralPenalty) else None

    def times(self, weight: Array) -> OffDiagonalL1:
        return OffDiagonalL1(self.weight * OffDiagonalL1(weight).weight)


class _Memory(Node):
    A: Array
    signs: Array  # the l1 term's subgradient, in units of its weight


class SparseSum(Penalty):
    """A spectral penalty plus `OffDiagonalL1`. Its A-step has no closed form, so it is warm-started."""

    spectral: SpectralPenalty
    l1: OffDiagonalL1

    has_exact_step: ClassVar[bool] = False

    def value(self, A: Array) -> Array:
        return self.spectral.value(A) + self.l1.value(A)

    def is_convex(self) -> Array:
        return self.spectral.is_convex()

    def check(self, n_tasks: int) -> None:
        self.spectral.check(n_tasks)

    def plus(self, other: Penalty) -> Penalty | None:
        if isinstance(other, SparseSum):
            return self + other.spectral + other.l1
        if isinstance(other, OffDiagonalL1):
            return self.replace(l1=self.l1 + other)
        return self.replace(spectral=self.spectral + other) if isinstance(other, SpectralPenalty) else None

    def times(self, weight: Array) -> Penalty:
        return SparseSum(self.spectral.times(weight), self.l1.times(weight))

    def blank_memory(self, n_tasks: int, dtype: Any) -> _Memory:
        zeros = jnp.zeros((n_tasks, n_tasks), dtype)
        return _Memory(zeros, zeros)

    def advance(self, B: Array, lam: Array, shift: Array, memory: _Memory) -> tuple[Array, _Memory]:
        """Primal-dual proximal-gradient steps (Condat and Vũ) from where the last call stopped."""
        weight = self.l1.weight
        # The steps are short near zero, so a first call starts from the answer without the l1 term.
        start = jnp.where(jnp.any(memory.A != 0), memory.A, self.spectral.step(B, lam, shift))

        def descend(_: int, state: tuple) -> tuple:
            A, inverse, smallest, signs = state
            M = lam * inverse @ B @ inverse
            step = (smallest + shift) / (2 * (_spectral_norm_bound(M) + weight) + tiny(M) ** 0.5)
            step = jax.lax.stop_gradient(step)
            (moved, inverse), smallest = eigen_map(
                _prox_spectra, A + step * (M - weight * signs), (self.spectral, step, shift)
            )
            signs = signs + _off_diagonal(2 * moved - A) / (2 * step * jnp.where(weight > 0, weight, 1))
            return moved, inverse, smallest, jnp.clip(signs, -1, 1)

        smallest = jnp.maximum(eigvalsh(jax.lax.stop_gradient(start))[0], 0)
        state = start, definite_inverse(add_diagonal(start, shift)), smallest, memory.signs
        A, _, _, signs = jax.lax.fori_loop(0, _INNER_STEPS, descend, state)
        return A, _Memory(A, signs)

    def step(self, B: Array, lam: Array, shift: Array) -> Array:
        def moving(state: tuple) -> Array:
            memory, previous, count = state
            return (jnp.linalg.norm(memory.A - previous) > epsilon(B) ** 0.75 * jnp.linalg.norm(memory.A)) & (
                count < 2000
            )

        def repeat(state: tuple) -> tuple:
            return self.advance(B, lam, shift, state[0])[1], state[0].A, state[2] + 1

        return jax.lax.while_loop(moving, repeat, (self.blank_memory(len(B), B.dtype), jnp.ones_like(B), 0))[0].A

    def dual(self, M: Array, memory: _Memory) -> Dual:
        # The l1 term is at least <S, A> for every S in its box.
        return self.spectral.dual(M - self.l1.weight * memory.signs, None)

    def __repr__(self) -> str:
        return f"({self.spectral!r} + {self.l1!r})"


def _prox_spectra(x: Array, parameters: tuple) -> tuple[tuple[Array, Array], Array]:
    spectral, step, shift = parameters
    a = spectral.eigen_prox(x, step)
    return (a, 1 / (a + shift)), jnp.min(a)


def _spectral_norm_bound(M: Array) -> Array:
    """The Schatten 4-norm: close above the largest eigenvalue, for the price of one product."""
    size = jnp.max(jnp.abs(M)) + tiny(M)
    return size * jnp.sqrt(jnp.linalg.norm((M / size) @ (M / size)))


def _off_diagonal(matrix: Array) -> Array:
    return jnp.where(jnp.eye(len(matrix), dtype=bool), 0, matrix)
