"""Matrix decompositions that are safe to batch.

On a CPU, jaxlib spreads a batch of decompositions over its thread pool and blocks one of the pool's
own threads until they end. With two cores, two such batches at once hang for ever. So a batch,
whether from leading axes or from `vmap`, is cut into pieces too small to be spread.

The OpenBLAS under it also crashes in a Cholesky of 16,000 rows on two threads, so a large matrix is
factored block by block.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from mtkernels._base.pytree import Array

# jaxlib spreads a batch from 2e5 flops, and no decomposition is put above 10n³.
_CUBES_IN_A_PIECE = 20_000
# Up to this size, arithmetic on whole batches beats a call for each matrix.
_TINY = 4
_MOST_ROWS_AT_ONCE, _BLOCK = 10_000, 2500


def _in_pieces(decompose: Callable[[Array], Any]) -> Callable[[Array], Any]:
    @jax.custom_batching.custom_vmap
    def safely(matrices: Array) -> Any:
        batch, n = matrices.shape[:-2], matrices.shape[-1]
        piece = max((_CUBES_IN_A_PIECE - 1) // max(n, 1) ** 3, 1)
        if math.prod(batch) <= piece:
            return decompose(matrices)

        def on_cpu(matrices: Array) -> Any:
            flat = matrices.reshape(-1, n, n)
            # The last piece is filled with copies, which saves compiling a shorter one.
            pieces = jnp.pad(flat, [(0, -len(flat) % piece), (0, 0), (0, 0)], mode="edge").reshape(-1, piece, n, n)
            found = jax.lax.map(decompose, pieces)
            return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(flat)].reshape(batch + x.shape[2:]), found)

        return jax.lax.platform_dependent(matrices, cpu=on_cpu, default=decompose)

    @safely.def_vmap
    def _(size: int, batched: Any, matrices: Array) -> tuple[Any, Any]:
        found = safely(matrices)
        return found, jax.tree.map(lambda _: True, found)

    return safely


def _invert_triangle(triangle: Array) -> Array:
    identity = jnp.broadcast_to(jnp.eye(triangle.shape[-1], dtype=triangle.dtype), triangle.shape)
    return solve_triangular(triangle, identity, lower=True)


def _factor(matrix: Array) -> Array:
    n = matrix.shape[-1]
    if n <= _MOST_ROWS_AT_ONCE:
        return jnp.linalg.cholesky(matrix, symmetrize_input=False)
    for start in range(0, n, _BLOCK):
        block, done = slice(start, start + _BLOCK), slice(start)
        panel = matrix[..., start:, block] - matrix[..., start:, done] @ matrix[..., block, done].mT
        corner = _factor(panel[..., :_BLOCK, :])
        below = solve_triangular(corner, panel[..., _BLOCK:, :].mT, lower=True).mT
        columns = jnp.concatenate([jnp.zeros_like(matrix[..., done, block]), corner, below], axis=-2)
        matrix = jax.lax.dynamic_update_slice_in_dim(matrix, columns, start, axis=-1)
    return matrix


# (eigenvalues, vectors) of a symmetric matrix. It has no derivative: see `linalg.eigen_map`.
eigh = _in_pieces(lambda matrix: tuple(jnp.linalg.eigh(matrix)))
cholesky = _in_pieces(_factor)
invert_triangle = _in_pieces(_invert_triangle)
_inverse_cholesky = _in_pieces(lambda matrix: _invert_triangle(_factor(matrix)))


def inverse_cholesky(matrix: Array) -> Array:
    """L⁻¹, for matrix = LL'."""
    n = matrix.shape[-1]
    if not 0 < n <= _TINY:
        return _inverse_cholesky(matrix)
    # Gram–Schmidt on the unit vectors, in the matrix's inner product.
    rows: list[Array] = []
    for i, unit in enumerate(jnp.eye(n, dtype=matrix.dtype)):

        def product(vector: Array, i: int = i) -> Array:
            return sum(vector[..., j, None] * matrix[..., i, j, None] for j in range(i + 1))

        row = unit - sum(product(earlier) * earlier for earlier in rows)
        rows.append(row * jax.lax.rsqrt(product(row)))
    return jnp.stack(rows, axis=-2)


@jax.custom_jvp
def eigvalsh(matrix: Array) -> Array:
    return eigh(matrix)[0]


@eigvalsh.defjvp
def _eigvalsh_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    eigenvalues, vectors = _smooth_eigh(primals[0])
    return eigenvalues, jnp.sum(vectors * (tangents[0] @ vectors), axis=-2)


@jax.custom_jvp
def _smooth_eigh(matrix: Array) -> tuple[Array, Array]:
    """For second derivatives of eigenvalues, which are NaN where two of them tie."""
    return eigh(matrix)


@_smooth_eigh.defjvp
def _smooth_eigh_jvp(primals: tuple, tangents: tuple) -> tuple:
    eigenvalues, vectors = _smooth_eigh(primals[0])
    change = vectors.mT @ (tangents[0] + tangents[0].mT) @ vectors / 2
    apart = eigenvalues[..., None, :] - eigenvalues[..., None]
    turn = change / jnp.where(jnp.eye(apart.shape[-1], dtype=bool), jnp.inf, apart)
    return (eigenvalues, vectors), (jnp.diagonal(change, axis1=-2, axis2=-1), vectors @ turn)
