"""The Gram matrix G = Σ_q K_q ∘ A_q[t, t] as an operator.

Solvers handle three kinds of value, and never learn how they are laid out:

- *entries*: a number per observation, shaped like `y`;
- *functions*: one term's task functions, a row each, which mix linearly across rows;
- *theta*: the functions of all terms under the given structures, as a pytree that adds and scales.

Writing Ψ for the map from theta to entries, G = ΨΨ'.
"""

from __future__ import annotations

from typing import Any, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp

from mtkernels._base.pytree import Array, Node
from mtkernels.losses import Curvature
from mtkernels.task_matrix import Parts, TaskMatrix

Theta: TypeAlias = Any
# Factored I + Ψ'HΨ. Those that factor exactly also offer `logdet()`.
System: TypeAlias = Any


class Gram(Node):
    y: Array
    weight: Array
    largest: tuple[Array, ...]  # each term's greatest k(x, x)
    tasks: tuple[TaskMatrix, ...]

    # Functions are weight vectors, so the inner product of two is their dot product.
    explicit: ClassVar[bool] = False
    # Solves are iterative, so a rough one costs less.
    matrix_free: ClassVar[bool] = False
    # A solve costs the same however unequal the weights are.
    takes_any_weights: ClassVar[bool] = False

    def with_tasks(self, tasks: tuple[TaskMatrix, ...]) -> Self:
        """The same kernels and data under other structures. Nothing is computed again."""
        return self.replace(tasks=tasks)

    @property
    def metric(self) -> Array:
        """The weights on entries under which `factor` is cheapest; positive wherever `weight` is."""
        return self.weight

    @property
    def metric_is_weight(self) -> bool:
        return True

    @property
    def factor_cost(self) -> float:
        """About how many solves take as long as a new factor."""
        return 0.0

    def reweighted(self, factors: Array) -> Self:
        """The same with each entry's weight multiplied by its factor, if it `takes_any_weights`."""
        return self.replace(weight=self.weight * factors)

    def arrange(self, values: Array) -> Array:
        """Entries, from an array shaped like `data.y`."""
        return values

    def restore(self, entries: Array, n_rows: int) -> Array:
        """The inverse of `arrange`."""
        return entries

    # Functions of one term.

    def adjoint(self, term: int, c: Array) -> Array:
        """For each task, Σ cᵢ k(xᵢ, ·) over its entries."""
        raise NotImplementedError

    def apply(self, term: int, functions: Array) -> Array:
        """Each entry's own task function at its input."""
        raise NotImplementedError

    def halves(self, functions: Array) -> tuple[Array, Array]:
        """Two arrays such that the inner product of f and g is f's first times g's second."""
        raise NotImplementedError

    def coefficients(self, functions: Array) -> Array:
        """The weights on features if `explicit`, else on the kernel at each training input."""
        return self.halves(functions)[0]

    def coordinates(self, term: int, functions: Array) -> Array | None:
        """The functions in an orthonormal basis, if one is at hand."""
        return None

    def from_coefficients(self, term: int, coefficients: Array) -> Array:
        raise NotImplementedError

    def products(self, functions: Array) -> Array:
        """The matrix of inner products between the rows."""
        first, second = self.halves(functions)
        products = first @ second.T
        return (products + products.T) / 2

    def covector(self, functions: Array) -> Array:
        """The array whose dot product with any functions is their summed inner product with these."""
        first, second = self.halves(functions)
        return functions if self.explicit else jnp.hstack([second, first]) / 2

    def squared_norm(self, functions: Array) -> Array:
        return jnp.vdot(*self.halves(functions))

    # All terms together.

    def represent(self, c: Array) -> Theta:
        """Ψ'c."""
        raise NotImplementedError

    def parts(self, theta: Theta) -> tuple[Parts, ...]:
        raise NotImplementedError

    def coefficient_parts(self, theta: Theta) -> tuple[Parts, ...]:
        """The `coefficients` of each of `parts`."""
        return jax.tree.map(self.coefficients, self.parts(theta))

    def keeping(self, theta: Theta, parts: tuple[Parts, ...]) -> Theta:
        """Theta for these structures, from theta for larger ones and the `parts` of it that remain."""
        raise NotImplementedError

    def values(self, theta: Theta) -> Array:
        """Ψθ."""
        terms = zip(self.tasks, self.parts(theta), strict=True)
        present = [(q, A, parts) for q, (A, parts) in enumerate(terms) if A.diagonal is not None or A.rank]
        return sum((self.apply(q, A.colour(parts)) for q, A, parts in present), jnp.zeros_like(self.y))

    def norm(self, theta: Theta) -> Array:
        """‖f‖², summed over the terms."""
        return sum(self.squared_norm(part) for parts in self.parts(theta) for part in parts if part is not None)

    def factor(self, scale: Array, curvature: Curvature | None = None, *, repeated: bool = False) -> System:
        """Factor I + Ψ'HΨ, where H is `scale` times the curvature, or times the metric if there is none.

        `repeated` spends more on the factor to make each of many solves quick.
        """
        raise NotImplementedError

    def solve(self, system: System, theta: Theta) -> Theta:
        """(I + Ψ'HΨ)⁻¹θ."""
        raise NotImplementedError

    def solve_roughly(self, system: System, theta: Theta, reduction: Array) -> Theta:
        """As `solve`, but it may stop once the residual has shrunk by this factor."""
        return self.solve(system, theta)

    def load(self, target: Array) -> Any:
        """What `regress` needs of its target, so that a constant target is read once."""
        raise NotImplementedError

    def regress(
        self, system: System, load: Any, offsets: tuple[Array | None, ...], guess: Theta
    ) -> tuple[Theta, Array]:
        """Minimise ‖f − target‖²_H + ‖θ‖², for f = Ψθ plus each term's `offsets` and H from the metric.

        Returns θ, and f wherever the metric is positive. A term with offsets must have a diagonal.
        An iterative system starts from `guess`.
        """
        raise NotImplementedError

    def rounding(self, c: Array, largest_variance: Array) -> Array:
        """The size of the terms that cancel in c'Gc, if no G[i, i] exceeds `largest_variance`."""
        raise NotImplementedError

    def _representer_parts(self, c: Array) -> tuple[Parts, ...]:
        return tuple(A.whiten(self.adjoint(q, c)) for q, A in enumerate(self.tasks))
