"""The posterior of the task functions, in a form for each way of conditioning.

Each gives the moments of one task's function at a few inputs: one row, or a question's options.
Covariances are those under the prior covariance G, which the caller scales. Task T is one not seen:
it shares the common part, and the rest of it is as variable as that of the average task.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from mtkernels._base.pytree import Array, Node
from mtkernels.data import Data
from mtkernels.fitting.gaussian import Conditioned, Expansion, Separation, has_few_features
from mtkernels.gram.arrow import ArrowSystem
from mtkernels.gram.dense import KernelSystem
from mtkernels.kernels import Kernel
from mtkernels.model import Model
from mtkernels.task_matrix import TaskMatrix


class Belief(Node):
    kernels: tuple[Kernel, ...]
    tasks: tuple[TaskMatrix, ...]

    @staticmethod
    def of(found: Conditioned, model: Model, data: Data) -> Belief:
        kernels, tasks = model.kernels, model.given(data.n_tasks)
        if isinstance(found, Separation):
            inputs = None if has_few_features(model, data) else data.X
            arrays = found.coefficients, found.input_basis, found.task_basis, found.spectrum
            return SeparableBelief(kernels, tasks, inputs, *arrays)
        assert isinstance(found, Expansion)
        if not found.gram.explicit:
            task = None if data.task is None else jnp.repeat(data.task, data.y.size // len(data.y))
            return KernelBelief(kernels, tasks, data.inputs, task, found.theta, found.system)
        weights = []
        for A, parts in zip(tasks, found.gram.parts(found.theta), strict=True):
            seen, shared = A.colour(parts), A.shared(parts)
            weights.append(jnp.vstack([seen, jnp.zeros_like(seen[0]) if shared is None else shared]))
        return WeightBelief(kernels, tasks, tuple(weights), found.system)

    def moments(self, X: Array, task: Array) -> tuple[Array, Array]:
        """The mean and covariance of the task's function at the rows of X."""
        raise NotImplementedError

    @property
    def numbers_per_input(self) -> int:
        """About how many numbers `moments` holds for each input."""
        raise NotImplementedError

    def _prior(self, X: Array, task: Array) -> Array:
        return sum(
            jnp.where(task < A.n_tasks, A.variances()[task], jnp.mean(A.variances()))
            * (kernel.diagonal(X)[:, None] if len(X) == 1 else kernel.matrix(X, X))
            for kernel, A in zip(self.kernels, self.tasks, strict=True)
        )


class WeightBelief(Belief):
    """Feature models: the weights and their factored precision, and nothing of the rows."""

    weights: tuple[Array, ...]  # per term, (T + 1, features)
    system: ArrowSystem

    def moments(self, X: Array, task: Array) -> tuple[Array, Array]:
        features = tuple(kernel.features(X) for kernel in self.kernels)
        mean = sum(term @ weights[task] for term, weights in zip(features, self.weights, strict=True))
        terms = zip(self.tasks, features, strict=True)
        unshared = sum((jnp.mean(A.variances()) - _common(A)) * term @ term.T for A, term in terms)
        own, shared = self.system.root_at(self.tasks, features, task)
        return mean, jnp.where(task < self.tasks[0].n_tasks, own @ own.T, unshared) + shared @ shared.T

    @property
    def numbers_per_input(self) -> int:
        own = 0 if self.system.own is None else self.system.own.triangle.shape[-1]
        return sum(weights.shape[1] * (1 + own + A.rank) for weights, A in zip(self.weights, self.tasks, strict=True))


class KernelBelief(Belief):
    """Any kernel: a coefficient per entry of the data, and the factored covariance of those entries."""

    inputs: Array
    task: Array | None  # of each input; None if the inputs are shared
    coefficients: Array
    system: KernelSystem

    def moments(self, X: Array, task: Array) -> tuple[Array, Array]:
        cross = 0
        for kernel, A in zip(self.kernels, self.tasks, strict=True):
            K, column = kernel.matrix(X, self.inputs), _column(A, task)
            cross += K[:, :, None] * column if self.task is None else K * column[self.task]
        whitened = jax.vmap(self.system.curvature.whiten)(jnp.reshape(cross, (len(X), *self.coefficients.shape)))
        explained = whitened.reshape(len(X), -1) @ jax.vmap(self.system.inverse)(whitened).reshape(len(X), -1).T
        return jnp.reshape(cross, (len(X), -1)) @ self.coefficients.ravel(), self._prior(X, task) - explained

    @property
    def numbers_per_input(self) -> int:
        return self.coefficients.size


class SeparableBelief(Belief):
    """See `Separation`. With no `inputs` it works on features."""

    inputs: Array | None
    coefficients: Array
    input_basis: Array
    task_basis: Array
    spectrum: Array

    def moments(self, X: Array, task: Array) -> tuple[Array, Array]:
        kernel, column = self.kernels[0], _column(self.tasks[0], task)
        basis = kernel.features(X) if self.inputs is None else kernel.matrix(X, self.inputs)
        rotated = basis @ self.input_basis
        explained = rotated * ((1 / self.spectrum) @ (column @ self.task_basis) ** 2) @ rotated.T
        return basis @ self.coefficients @ column, self._prior(X, task) - explained

    @property
    def numbers_per_input(self) -> int:
        return sum(self.spectrum.shape)


def _common(A: TaskMatrix) -> Array:
    return 0 if A.common is None else A.common


def _column(A: TaskMatrix, task: Array) -> Array:
    """The task's covariance with each task seen."""
    own = 0 if A.diagonal is None else jnp.where(jnp.arange(A.n_tasks) == task, A.diagonal, 0)
    return own if A.coupling is None else own + A.coupling @ A.coupling_of(task)
