"""Shared inputs: G = K ⊗ A, so one eigendecomposition of K serves every A and λ.

With gaps, unequal curvature or several terms, the same solve preconditions conjugate gradients.
No array is ever larger than n×n or n×T.
"""

from __future__ import annotations

import operator
from functools import reduce
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

from mtkernels._base.lapack import eigh
from mtkernels._base.precision import epsilon
from mtkernels._base.pytree import Array, static
from mtkernels.data import Data
from mtkernels.gram.dense import DenseGram, KernelSystem
from mtkernels.kernels import Kernel
from mtkernels.losses import Curvature


class KroneckerSystem(KernelSystem):
    input_vectors: Array
    task_vectors: Array
    spectrum: Array  # (n, T), the eigenvalues of I + R'GR

    def inverse(self, entries: Array) -> Array:
        rotated = (entries @ self.task_vectors).T @ self.input_vectors
        return self.input_vectors @ (self.task_vectors @ (rotated / self.spectrum.T)).T

    def logdet(self) -> Array:
        return jnp.sum(jnp.log(self.spectrum))


class IterativeSystem(KernelSystem):
    gram: KroneckerGram
    nearby: KroneckerSystem

    def inverse(self, entries: Array) -> Array:
        root = self.curvature.root

        def precondition(residual: Array) -> Array:
            return jnp.where(root > 0, self.nearby.inverse(jnp.where(root > 0, residual, 0)), residual)

        def operator(v: Array) -> Array:
            return v + root * self.gram.values(root * v)

        return cg(operator, entries, M=precondition, tol=epsilon(entries) ** 0.8, maxiter=2000)[0]


class KroneckerGram(DenseGram):
    row_weight: Array  # (n, 1), the mean weight of each row's observed entries
    # Of the mean kernel matrix under those weights. Derivatives do not flow through them.
    eigenvalues: Array
    eigenvectors: Array
    complete: bool = static()

    takes_any_weights: ClassVar[bool] = False

    @classmethod
    def decompose(cls, kernels: tuple[Kernel, ...], data: Data) -> Self:
        observed = jnp.sum(data.weight > 0, axis=1, keepdims=True)
        row_weight = jnp.sum(data.weight, axis=1, keepdims=True) / jnp.maximum(observed, 1)
        gram = cls.build(kernels, data, jax.lax.stop_gradient(row_weight), None, None, data.complete)
        root = jnp.sqrt(gram.row_weight)
        K = jax.lax.stop_gradient(sum(gram.matrices) / len(kernels))
        eigenvalues, eigenvectors = eigh(root * K * root.T)
        return gram.replace(eigenvalues=jnp.maximum(eigenvalues, 0), eigenvectors=eigenvectors)

    @property
    def metric(self) -> Array:
        return self.weight if self.complete else jnp.broadcast_to(self.row_weight, self.weight.shape)

    @property
    def metric_is_weight(self) -> bool:
        return self.complete

    @property
    def factor_cost(self) -> float:
        return 0.0

    def factor(self, scale: Array, curvature: Curvature | None = None, *, repeated: bool = False) -> KernelSystem:
        A = jax.lax.stop_gradient(reduce(operator.add, self.tasks).dense(self.y.dtype))
        variances, task_vectors = eigh(A)
        exact = curvature is None and len(self.tasks) == 1
        curvature = (curvature or Curvature.diagonal(self.metric)).weighted(scale)
        if not exact:
            curved = jnp.sum(jnp.where(curvature.root > 0, self.row_weight, 0))
            scale = jnp.sum(curvature.root**2) / jnp.where(curved > 0, curved, 1)
        spectrum = 1 + scale * jnp.outer(self.eigenvalues, jnp.maximum(variances, 0))
        system = KroneckerSystem(curvature, self.eigenvectors, task_vectors, spectrum)
        return system if exact else IterativeSystem(curvature, self, system)
