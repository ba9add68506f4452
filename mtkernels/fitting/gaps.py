"""The evidence on shared inputs with a few gaps, from the Kronecker structure of the full table.

With Σ = K⊗A/λ + I⊗N over all entries and P = Σ⁻¹, the observed block of Σ has the determinant
det Σ · det P[gaps, gaps] and the inverse P − ZZ', where ZZ' = P[:, gaps]·P[gaps, gaps]⁻¹·P[gaps, :].
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from mtkernels._base.lapack import eigh
from mtkernels._base.linalg import Cholesky, add_diagonal, rebuild
from mtkernels._base.pytree import Array, is_concrete
from mtkernels.data import Data
from mtkernels.fitting.gaussian import Conditioned, condition, frozen, has_few_features, noise_variances
from mtkernels.model import Model

# Z holds gaps × entries numbers.
_MOST_NUMBERS = 2**27


class _FewGaps(Data):
    # The row and the task of each gap. Rows out of range pad them, so that a few more do not recompile.
    gaps: Array = None


def with_gaps_listed(model: Model, data: Data) -> Data:
    """The data in a form that `condition_for_evidence` takes more quickly, if there is one."""
    if data.layout != "wide" or len(model.terms) > 1 or not model.loss.quadratic or has_few_features(model, data):
        return data
    if data.complete or not is_concrete(data.weight) or not np.isin(data.weight, (0, 1)).all():
        return data
    gaps = np.argwhere(np.asarray(data.weight) == 0)
    grain = 2 ** max(len(gaps).bit_length() - 3, 3)
    size = -(-len(gaps) // grain) * grain
    if size > data.y.size / 2 or size * data.y.size > _MOST_NUMBERS:
        return data
    return _FewGaps(**vars(data), gaps=np.pad(gaps, [(0, size - len(gaps)), (0, 0)], constant_values=len(data.y)))


def condition_for_evidence(model: Model, data: Data, noise: Array | None, start: Array | None = None) -> Conditioned:
    """`condition`, for a caller that needs no posterior."""
    if not isinstance(data, _FewGaps):
        return condition(model, data, noise, start)
    N = jnp.eye(data.n_tasks, dtype=data.y.dtype)
    if noise is not None:
        N = (noise if noise.ndim == 2 else N * noise) / jnp.mean(noise_variances(noise))
    K, A = model.kernels[0].matrix(data.X, data.X), model.given(data.n_tasks)[0].dense(N.dtype) / model.lam
    solved, logdet, slopes = _factor(*frozen((K, A, N, data.y)), data.gaps)
    values = K @ solved @ A
    # The misfit is stationary in `solved`, and `change` is zero with the determinant's derivative.
    change = sum(jnp.vdot(slope, M - jax.lax.stop_gradient(M)) for slope, M in zip(slopes, (K, A, N), strict=True))
    return Conditioned(jnp.vdot(solved, 2 * data.y - values - solved @ N), logdet + change, values)


def _factor(K: Array, A: Array, N: Array, Y: Array, gaps: Array) -> tuple[Array, Array, tuple[Array, ...]]:
    """The observed block's solve with Y, its log determinant, and that one's gradients in K, A and N."""
    noise = Cholesky.of(N, invert=True)
    (s, U), (a, V) = eigh(K), eigh(noise.triangle @ A @ noise.triangle.T)
    s, a, B = jnp.maximum(s, 0), jnp.maximum(a, 0), noise.triangle.T @ V
    shrink = 1 / (1 + jnp.outer(a, s))

    # In the basis B ⊗ U, with tasks before inputs, P is the diagonal `shrink`.
    real = gaps[:, 0] < len(K)
    units = jnp.where(real[:, None, None], B[gaps[:, 1], :, None] * U[gaps[:, 0], None, :], 0).reshape(len(gaps), -1)
    columns = units * shrink.ravel()
    among_gaps = Cholesky.of(add_diagonal(columns @ units.T, ~real), invert=True)
    Z = (among_gaps.triangle @ columns).reshape(len(gaps), *shrink.shape)

    rotated = B.T @ Y.T @ U
    solved = shrink * rotated - jnp.tensordot(jnp.tensordot(Z, rotated), Z, 1)
    logdet = len(K) * noise.logdet() - jnp.sum(jnp.log(shrink)) + among_gaps.logdet()
    spread = (Z * jnp.sqrt(a)[:, None]).reshape(-1, len(K)) @ U.T
    slopes = (
        rebuild(U, a @ shrink) - spread.T @ spread,
        rebuild(B, shrink @ s) - B @ jnp.einsum("gti,gsi->ts", Z * s, Z) @ B.T,
        rebuild(B, jnp.sum(shrink, axis=1)) - B @ jnp.einsum("gti,gsi->ts", Z, Z) @ B.T,
    )
    return U @ (B @ solved).T, logdet, slopes
