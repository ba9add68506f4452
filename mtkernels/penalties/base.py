"""What a penalty F(A) must provide, and what follows from it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import jax.numpy as jnp

from mtkernels._base import rules
from mtkernels._base.lapack import eigvalsh
from mtkernels._base.linalg import eigen_map, without_noise
from mtkernels._base.precision import cast, epsilon, precise
from mtkernels._base.pytree import Array, Node, brief, is_number, kind_of, number
from mtkernels.data.inputs import as_floats

# The largest t ≤ 1 at which F*(tM) is finite, and t ↦ an upper bound on F*(tM).
Dual: TypeAlias = tuple[Array, Callable[[Array], Array]]


class Penalty(Node):
    """Base class. A convex penalty defines `value`, `step` and `conjugate`.

    If its conjugate is infinite somewhere, it defines `dual_scale` too.
    """

    # Whether `step` is exact at any shift, 0 included, as block-coordinate descent needs.
    has_exact_step: ClassVar[bool] = True

    @precise
    def __call__(self, A: Any) -> Array:
        """F(A), for a positive semi-definite A."""
        A = as_floats(A, "A")
        if A.ndim != 2 or A.shape[0] != A.shape[1]:
            raise ValueError(f"A must be a square matrix; got shape {A.shape}")
        return cast(self, A.dtype).value(jnp.asarray(A))

    def value(self, A: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must define `value`")

    def step(self, B: Array, lam: Array, shift: Array) -> Array:
        """argmin over A ⪰ 0 of λ tr((A + shift·I)⁻¹B) + F(A)."""
        raise NotImplementedError(f"{type(self).__name__} must define `step`")

    def conjugate(self, M: Array) -> Array:
        """F*(M) = sup over A ⪰ 0 of <A, M> − F(A). Asked for only where `dual_scale` says it is finite."""
        raise NotImplementedError(f"{type(self).__name__} must define `conjugate`")

    def dual_scale(self, M: Array) -> Array:
        """The largest t ≤ 1 at which F*(tM) is finite."""
        return jnp.ones((), M.dtype)

    def is_convex(self) -> Array:
        """Where this is false, a fit reports stationarity and no gap."""
        return True

    def check(self, n_tasks: int) -> None:
        """Raise if A cannot be learned for this many tasks under this penalty."""

    # A penalty whose step is iterative keeps a memory between calls, by overriding these three.

    def blank_memory(self, n_tasks: int, dtype: Any) -> Any:
        return None

    def advance(self, B: Array, lam: Array, shift: Array, memory: Any) -> tuple[Array, Any]:
        return self.step(B, lam, shift), memory

    def dual(self, M: Array, memory: Any) -> Dual:
        return self.dual_scale(M), lambda scale: self.conjugate(scale * M)

    def plus(self, other: Penalty) -> Penalty | None:
        """The sum, if this class knows how to solve it."""
        return None

    def times(self, weight: Array) -> Penalty:
        return Scaled(self, weight)

    def __add__(self, other: Any) -> Penalty:
        if isinstance(other, int) and other == 0:  # the start of `sum`
            return self
        if not isinstance(other, Penalty):
            raise TypeError(
                f"cannot add a penalty and {kind_of(other)}: to add a structure, write `Common(mu) + Learned(penalty)`"
            )
        if (total := self.plus(other) or other.plus(self)) is None:
            raise TypeError(
                f"no solver supports {self!r} + {other!r}: only spectral penalties and OffDiagonalL1 can be "
                "summed. Use each in a term of its own, as in `k * Learned(first) + k * Learned(second)`"
            )
        return total

    def __mul__(self, weight: Any) -> Penalty:
        if not is_number(weight):
            raise TypeError(
                f"cannot multiply a penalty by {kind_of(weight)}: scale it by a number, "
                "and use it as `kernel * Learned(penalty)`"
            )
        return self.times(weight)

    __radd__ = __add__
    __rmul__ = __mul__


class Scaled(Penalty):
    """weight · F."""

    penalty: Penalty
    weight: Array = number(rules.positive)

    def value(self, A: Array) -> Array:
        return self.weight * self.penalty.value(A)

    def step(self, B: Array, lam: Array, shift: Array) -> Array:
        return self.penalty.step(B, lam / self.weight, shift)

    def conjugate(self, M: Array) -> Array:
        return self.weight * self.penalty.conjugate(M / self.weight)

    def dual_scale(self, M: Array) -> Array:
        return self.penalty.dual_scale(M / self.weight)

    @property
    def has_exact_step(self) -> bool:  # type: ignore[override]
        return self.penalty.has_exact_step

    def blank_memory(self, n_tasks: int, dtype: Any) -> Any:
        return self.penalty.blank_memory(n_tasks, dtype)

    def advance(self, B: Array, lam: Array, shift: Array, memory: Any) -> tuple[Array, Any]:
        return self.penalty.advance(B, lam / self.weight, shift, memory)

    def dual(self, M: Array, memory: Any) -> Dual:
        limit, conjugate = self.penalty.dual(M / self.weight, memory)
        return limit, lambda scale: self.weight * conjugate(scale)

    def is_convex(self) -> Array:
        return self.penalty.is_convex()

    def check(self, n_tasks: int) -> None:
        self.penalty.check(n_tasks)

    def __repr__(self) -> str:
        return f"{brief(self.weight)} * {self.penalty!r}"


class EigenPenalty(Penalty):
    """A penalty on A's eigenvalues alone. With fewer features than tasks, it needs no T×T matrix."""

    @property
    def mean_variance(self) -> Array | None:
        """If set, A's fixed eigenvalue along 1; the methods below then see the other T − 1."""
        return None

    def eigen_value(self, a: Array) -> Array:
        raise NotImplementedError

    def eigen_step(self, b: Array, lam: Array, shift: Array) -> Array:
        raise NotImplementedError

    def eigen_dual(self, m: Array) -> Dual:
        raise NotImplementedError

    def value(self, A: Array) -> Array:
        free = self.eigen_value(eigvalsh(self._free_part(A)))
        if self.mean_variance is None:
            return free
        return free + indicator(jnp.max(jnp.abs(jnp.sum(A, axis=1) - self.mean_variance)), jnp.trace(A))

    def step(self, B: Array, lam: Array, shift: Array) -> Array:
        (A,), _ = eigen_map(_step_spectrum, self._free_part(B), (self, lam, shift))
        if self.mean_variance is None:
            return A
        return _reflect(jnp.pad(A, (1, 0)).at[0, 0].set(self.mean_variance))

    def dual(self, M: Array, memory: Any) -> Dual:
        return self.dual_with_mean(eigvalsh(self._free_part(M)), jnp.sum(M) / len(M))

    def dual_with_mean(self, m: Array, along_mean: Array) -> Dual:
        limit, conjugate = self.eigen_dual(m)
        fixed = 0 if self.mean_variance is None else self.mean_variance * along_mean
        return limit, lambda scale: conjugate(scale) + scale * fixed

    def conjugate(self, M: Array) -> Array:
        return self.dual(M, None)[1](1.0)

    def dual_scale(self, M: Array) -> Array:
        return self.dual(M, None)[0]

    def _free_part(self, matrix: Array) -> Array:
        return matrix if self.mean_variance is None else _reflect(matrix)[1:, 1:]


def _step_spectrum(b: Array, parameters: tuple) -> tuple[tuple[Array], None]:
    penalty, lam, shift = parameters
    return (penalty.eigen_step(without_noise(b), lam, shift),), None


def _reflect(matrix: Array) -> Array:
    """HMH for the Householder reflection H that swaps the first axis with the direction of 1."""
    normal = jnp.full(len(matrix), len(matrix) ** -0.5, matrix.dtype).at[0].add(1)
    for _ in range(2):
        matrix = (matrix - jnp.outer(normal, normal @ matrix) / normal[0]).T
    return matrix


def indicator(violation: Array, scale: Array) -> Array:
    """0 where a constraint holds and infinity elsewhere, with slack because rounding alone crosses a bound."""
    return jnp.where(violation <= epsilon(violation) ** 0.5 * scale, jnp.zeros_like(violation), jnp.inf)
