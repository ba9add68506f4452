"""The evidence of a linear mixed model with few columns, from a summary of each task's rows.

A task's weighted rows are [X y] = Q·[[U, z], [0, r]] for an orthogonal Q, so U, z and r² hold all that the
squared loss can learn from them. Tasks lie on the last axis, where arithmetic on tiny matrices vectorises.
"""

from __future__ import annotations

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from mtkernels._base.linalg import Cholesky, add_diagonal, root
from mtkernels._base.precision import epsilon, tiny
from mtkernels._base.pytree import Array, Node, nodes, static
from mtkernels.data import Data
from mtkernels.data.inputs import namespace
from mtkernels.fitting.gaussian import Conditioned
from mtkernels.kernels import Hashed, Kernel, Linear
from mtkernels.kernels.base import Columns
from mtkernels.model import Model

# Code is unrolled over the columns, so more would compile slowly.
_MOST_COLUMNS = 6
# r² is a difference from y'y. Below this share of it, too few digits are left.
_SMALLEST_RESIDUAL = 1e-5
# z's covariance, in units of the noise, loses as many digits as it has. A search must start below this.
_LARGEST_VARIANCE = 1e9


class Summary(Node):
    rows: Array  # [U z], (columns, columns + 1, T)
    residual: Array  # r², (T,)
    weight: Array  # (T,), summed over each task's rows
    intercept: bool = static()  # the last column is of ones

    def condition(self, model: Model, noise: Array | None) -> Conditioned:
        """As `gaussian.condition`, without the values at the data. Only its first derivative is right."""
        T, p = len(self.weight), len(self.rows)
        relative = jnp.ones(()) if noise is None else noise / jnp.mean(noise)
        own, B = self._priors(model)
        products, logdet = _without_own_weights(self.rows, *jax.lax.stop_gradient((own, relative)))
        total = products @ jnp.ones(T)
        factor = Cholesky.of(add_diagonal(B.T @ total[:-1, :-1] @ B, 1.0), invert=True)
        spread = B @ factor.triangle.T  # a root of the shared weights' posterior covariance
        pull = total[-1, :-1] @ spread
        misfit = total[-1, -1] - pull @ pull + jnp.sum(self.residual / relative)
        logdet += factor.logdet() + jnp.sum((self.weight - p) * jnp.log(relative))

        mean, covariance = jax.lax.stop_gradient((spread @ pull, spread @ spread.T))
        change = _change(products, mean, covariance, own, relative)
        change -= jax.lax.stop_gradient(change)
        return Conditioned(misfit + change[0], logdet + change[1], None)

    def _priors(self, model: Model) -> tuple[list[tuple[Array, Array]], Array]:
        """Each term's covariance of a task's own weights with its factor by task, and a root of the shared one's."""
        terms = list(zip(map(self._map, model.kernels), model.given(len(self.weight)), strict=True))
        own = [(B @ B.T / model.lam, A.diagonal) for B, A in terms if A.diagonal is not None]
        shared = [B * root(A.common / model.lam) for B, A in terms if A.common is not None]
        return own, jnp.hstack(shared) if shared else jnp.zeros((len(self.rows), 1))

    def _map(self, kernel: Kernel) -> Array:
        """B, such that the kernel's features are the columns times B."""
        features = kernel.features(jnp.eye(len(self.rows), len(self.rows) - self.intercept))
        return features.at[:-1].add(-features[-1]) if self.intercept else features


def summarised(model: Model, data: Data) -> Summary | None:
    """The summary of concrete float64 data, if it serves this model."""
    intercept = not all(isinstance(part, Linear | Columns) for part in nodes(model.kernels))
    if data.layout != "long" or not model.loss.quadratic or data.X.shape[1] + intercept > _MOST_COLUMNS:
        return None
    if not all(_is_affine(kernel, data.X.shape[1]) for kernel in model.kernels):
        return None
    y, task, weight = np.asarray(data.y), np.asarray(data.task, np.intp), np.asarray(data.weight)
    columns = np.array([*np.asarray(data.X).T, *[np.ones(len(y))] * intercept, y])
    columns *= np.sqrt(weight)
    moments = np.empty((len(columns), len(columns), data.n_tasks))
    for i, j in itertools.combinations_with_replacement(range(len(columns)), 2):
        moments[i, j] = moments[j, i] = np.bincount(task, columns[i] * columns[j], data.n_tasks)
    rows, _ = _eliminated(moments[:-1, :-1], moments[:-1])
    residual = np.maximum(moments[-1, -1] - np.sum(rows[:, -1] ** 2, axis=0), 0)
    summary = jax.device_put(Summary(rows, residual, np.bincount(task, weight, data.n_tasks), intercept))
    accurate = residual.sum() > _SMALLEST_RESIDUAL * moments[-1, -1].sum()
    return summary if accurate and _suits(summary, model) else None


def _is_affine(kernel: Kernel, n_columns: int) -> bool:
    return kernel.degree_in_x <= 1 and not isinstance(kernel, Hashed) and kernel.n_features(n_columns) is not None


@jax.jit
def _suits(summary: Summary, model: Model) -> Array:
    if any(A.loadings is not None for A in model.given(len(summary.weight))):
        return False
    sizes = jnp.max(summary.rows[:, :-1] ** 2, axis=(0, 2))
    return sum(jnp.diagonal(S) @ sizes * jnp.max(each) for S, each in summary._priors(model)[0]) < _LARGEST_VARIANCE


def _without_own_weights(rows: Array, own: list[tuple[Array, Array]], noise: Array) -> tuple[Array, Array]:
    """Each task's [U z]'C⁻¹[U z], and Σ log det C, where C is z's covariance given the shared weights."""
    U = rows[:, :-1]
    covariance = noise * jnp.ones_like(U[0, 0]) * jnp.eye(len(U))[:, :, None]
    for S, variances in own:
        covariance += variances * _sandwich(U, S)
    whitened, pivots = _eliminated(covariance, rows)
    return sum(row[:, None] * row for row in whitened), jnp.sum(jnp.log(pivots))


def _change(products: Array, mean: Array, covariance: Array, own: list[tuple[Array, Array]], noise: Array) -> Array:
    """Two numbers that vary with `own` and `noise` as the misfit and the log determinant do.

    `mean` and `covariance` are the shared weights' posterior. Autodiff through the tasks takes five times as long.
    """
    P, to_residual, scale = products[:-1, :-1], jnp.append(-mean, 1), noise / jax.lax.stop_gradient(noise)
    pulls: Array = sum(column * factor for column, factor in zip(products, to_residual, strict=True))
    # C is `scale` times a covariance whose noise is constant.
    by_scale = -(to_residual @ pulls), len(P) - jnp.tensordot(covariance, P)
    change = jnp.array([jnp.sum(slope * scale) for slope in by_scale])
    slopes = -pulls[:-1, None] * pulls[:-1], P - _sandwich(P, covariance)
    for S, variances in own:
        change += jnp.array([jnp.vdot(slope @ (variances / scale), S) for slope in slopes])
    return change


def _sandwich(outer: Array, inner: Array) -> Array:
    """Each task's outer·inner·outer'."""
    half: Array = sum(outer[:, k, None] * inner[k, :, None] for k in range(len(inner)))
    return sum(half[:, None, k] * outer[:, k] for k in range(len(inner)))


def _eliminated(matrix: Array, right: Array) -> tuple[Array, Array]:
    """L⁻¹·right and the squares of L's diagonal, for each task's matrix = LL'."""
    xp, rows, pivots = namespace(matrix, right), [], []
    # A few units of rounding keep a singular matrix definite, such as the moments of a task with one row.
    for margin in 16 * epsilon(matrix) * xp.diagonal(matrix).T + tiny(matrix):
        pivots.append(xp.maximum(matrix[0, 0], 0) + margin)
        scale = 1 / xp.sqrt(pivots[-1])
        rows.append(scale * right[0])
        column = scale * matrix[1:, 0]
        matrix, right = matrix[1:, 1:] - column[:, None] * column, right[1:] - column[:, None] * rows[-1]
    return xp.stack(rows), xp.stack(pivots)
