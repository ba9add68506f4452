"""The linear system of a feature model: a block per task, coupled through one shared block.

Each task's own weights are eliminated first, which leaves a Schur complement whose size is the
number of features times the rank of the coupling, whatever the number of tasks.
"""

from __future__ import annotations

from typing import TypeAlias

import jax.numpy as jnp
import numpy as np

from mtkernels._base.linalg import Cholesky, add_diagonal, product, times, transposed_times
from mtkernels._base.pytree import Array, Node
from mtkernels.task_matrix import Parts, TaskMatrix

# For terms p ≥ q, Φ_p'HΦ_q per task, or summed over tasks on an axis of one if both terms are pooled.
Moments: TypeAlias = dict[tuple[int, int], Array]


class ArrowSystem(Node):
    """I + Ψ'HΨ = LL', with L = [[own, 0], [(links ⊗ couplings)', shared]]."""

    scale: Array
    own: Cholesky | None  # a block per task, over the terms that have a diagonal
    links: dict[int, Array]  # per coupled term, (T, own features, its features)
    couplings: dict[int, Array]  # per coupled term, (T, rank)
    shared: Cholesky | None

    @staticmethod
    def of(moments: Moments, scale: Array, tasks: tuple[TaskMatrix, ...], *, repeated: bool) -> ArrowSystem:
        def moment(p: int, q: int) -> Array:
            return scale * (moments[p, q] if p >= q else moments[q, p].mT)

        scales = {q: A.own_scale[:, :, None] for q, A in enumerate(tasks) if A.diagonal is not None}
        couplings = {q: A.coupling for q, A in enumerate(tasks) if A.rank}
        own, links, columns = None, {}, {}
        if scales:

            def against_own(q: int) -> Array:
                return jnp.concatenate([scales[p] * moment(p, q) for p in scales], axis=1)

            blocks = jnp.concatenate([against_own(q) * scales[q] for q in scales], axis=2)
            own = Cholesky.of(add_diagonal(blocks, 1.0), invert=True)
            links = {q: product(own.triangle, against_own(q)) for q in couplings}
            columns = dict(zip(scales, _split(own.triangle, [moments[q, q].shape[-1] for q in scales]), strict=True))

        def complement(p: int, q: int) -> Array:
            if p in columns:
                # H − H(I + H)⁻¹H cancels when H is large; (I + H)⁻¹H is the same and does not.
                return _couple_products(couplings[p], couplings[q], columns[p] / scales[p], links[q])
            if q in columns:
                return complement(q, p).T
            direct = _couple(couplings[p], couplings[q], moment(p, q))
            return direct - _couple_products(couplings[p], couplings[q], links[p], links[q]) if links else direct

        shared = None
        if couplings:
            schur = jnp.block([[complement(p, q) for q in couplings] for p in couplings])
            shared = Cholesky.of(add_diagonal((schur + schur.T) / 2, 1.0), invert=repeated)
        return ArrowSystem(scale, own, links, couplings, shared)

    def solve(self, theta: tuple[Parts, ...]) -> tuple[Parts, ...]:
        own = {q: parts.own for q, parts in enumerate(theta) if parts.own is not None}
        coupled = {q: parts.coupled for q, parts in enumerate(theta) if parts.coupled is not None}
        if self.own is not None:
            half = self.own.forward(jnp.concatenate(list(own.values()), axis=1))
        if self.shared is not None:
            for q, link in self.links.items():
                coupled[q] -= self.couplings[q].T @ transposed_times(link, half)
            solved = self.shared.solve(jnp.concatenate([part.ravel() for part in coupled.values()]))
            pieces = _split(solved, [part.size for part in coupled.values()])
            coupled = {q: piece.reshape(coupled[q].shape) for q, piece in zip(coupled, pieces, strict=True)}
        if self.own is not None:
            for q, link in self.links.items():
                half -= times(link, self.couplings[q] @ coupled[q])
            own = dict(
                zip(
                    own,
                    _split(self.own.backward(half), [part.shape[1] for part in own.values()]),
                    strict=True,
                )
            )
        return tuple(Parts(own.get(q), coupled.get(q)) for q in range(len(theta)))

    def root_at(self, tasks: tuple[TaskMatrix, ...], features: tuple[Array, ...], task: Array) -> tuple[Array, Array]:
        """L⁻¹ψ at inputs of one task, as its parts in the task's own block and in the shared one.

        A task that was not seen has no block, and is coupled through the common part alone.
        """
        own = shared = features[0][..., :0]
        if self.own is not None:
            scaled = [
                term * A.own_scale[task] for term, A in zip(features, tasks, strict=True) if A.diagonal is not None
            ]
            own = jnp.where(task < tasks[0].n_tasks, jnp.concatenate(scaled, axis=-1) @ self.own.triangle[task].T, 0)
        if self.shared is not None:
            rest = {q: features[q] - (own @ self.links[q][task] if self.links else 0) for q in self.couplings}
            coupled = jnp.concatenate([jnp.kron(tasks[q].coupling_of(task), term) for q, term in rest.items()], axis=-1)
            shared = jnp.vectorize(self.shared.forward, signature="(n)->(n)")(coupled)
        return own, shared

    def logdet(self) -> Array:
        return sum(factor.logdet() for factor in (self.own, self.shared) if factor is not None)


def _split(array: Array, sizes: list[int]) -> list[Array]:
    return jnp.split(array, np.cumsum(sizes)[:-1], axis=-1)


def _couple(left: Array, right: Array, blocks: Array) -> Array:
    """Σ_t (left_t right_t') ⊗ blocks_t."""
    total = jnp.einsum("ta,tb,tij->aibj", left[: len(blocks)], right[: len(blocks)], blocks)
    return total.reshape(left.shape[1] * blocks.shape[1], -1)


def _couple_products(left: Array, right: Array, first: Array, second: Array) -> Array:
    """`_couple` with the blocks first_t' second_t, which need not be formed at rank one."""
    if left.shape[1] == right.shape[1] == 1:
        return jnp.einsum("tki,tkj->ij", first * (left * right)[:, :, None], second)
    return _couple(left, right, first.mT @ second)
