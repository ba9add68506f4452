"""Scalar kernels k(x, z): how inputs resemble each other.

Kernels combine with `+` and `*`, scale by a number, and see a subset of columns through `on`.
A kernel times a structure is a multi-task kernel.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtkernels import _rules
from mtkernels._inputs import as_inputs
from mtkernels._linalg import matrix_root, root, safe_sqrt
from mtkernels._precision import cast, precise
from mtkernels._pytree import Array, Node, is_concrete, number, static

__all__ = [
    "RBF",
    "Columns",
    "Constant",
    "Kernel",
    "Linear",
    "Matern",
    "Polynomial",
    "Precomputed",
    "Product",
    "Sum",
]


class Kernel(Node):
    """Base class. A kernel defines `matrix`, or `n_features` and `features` if it has a finite feature map."""

    @precise
    def __call__(self, X: Any, Z: Any = None) -> Array:
        """The matrix of k(x, z) over the rows of X and Z (by default X again)."""
        X = as_inputs(X)
        Z = X if Z is None else as_inputs(Z)
        kernel, X, Z = cast((self, X, Z), jnp.promote_types(X.dtype, Z.dtype))
        return kernel.matrix(jnp.asarray(X), jnp.asarray(Z))

    def matrix(self, X: Array, Z: Array) -> Array:
        return self.features(X) @ self.features(Z).T

    def diagonal(self, X: Array) -> Array:
        """k(x, x) for each row."""
        return jax.vmap(lambda x: self.matrix(x[None], x[None])[0, 0])(X)

    def n_features(self, n_columns: int) -> int | None:
        """The width of `features` on inputs with this many columns; None if there is no such map."""
        return None

    def features(self, X: Array) -> Array:
        """Φ with k(X, Z) = Φ(X)Φ(Z)'."""
        raise NotImplementedError(f"{type(self).__name__} must define `matrix`, or `features` and `n_features`")

    @property
    def degree_in_x(self) -> float:
        """The degree of the kernel's functions as polynomials in x; infinite if they are none."""
        return math.inf

    def check(self, X: Array) -> None:
        """Raise if the kernel cannot be trained on these inputs."""

    def on(self, columns: int | slice | Iterable[int]) -> Kernel:
        """This kernel on some columns only, given by position, slice or mask."""
        if isinstance(columns, slice):
            return Columns(self, (), (columns.start, columns.stop, columns.step))
        chosen = np.atleast_1d(np.asarray(columns))
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        if chosen.ndim != 1 or chosen.size == 0 or chosen.dtype.kind not in "iu":
            raise ValueError(f"columns must be one or more positions, a slice or a mask; got {columns!r}")
        return Columns(self, tuple(chosen.tolist()))

    def __add__(self, other: Any) -> Kernel:
        if isinstance(other, int) and other == 0:  # the start of `sum`
            return self
        if not isinstance(other, Kernel):
            raise TypeError(
                f"cannot add a kernel and {type(other).__name__}: add kernels to kernels (a number is "
                "`Constant(value)`), and multiply by a structure, as in `(k1 + k2) * SharedMean(mu)`"
            )
        return Sum(_flattened(Sum, self, other))

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Node) and not isinstance(other, Kernel):
            return NotImplemented
        return Product(_flattened(Product, self, other if isinstance(other, Kernel) else Constant(other)))

    __radd__ = __add__
    __rmul__ = __mul__


def _flattened(kind: type[Sum | Product], *kernels: Kernel) -> tuple[Kernel, ...]:
    return tuple(part for kernel in kernels for part in (kernel.parts if isinstance(kernel, kind) else [kernel]))


def _check_width(kernel: Kernel, name: str, X: Array) -> None:
    shape = np.shape(getattr(kernel, name))
    if shape and shape[0] != X.shape[1]:
        raise ValueError(f"{type(kernel).__name__}: {name} has shape {shape} but X has {X.shape[1]} columns")


class Linear(Kernel):
    """k(x, z) = x'Sz. `scale` is S: a number, a variance per feature, or a covariance matrix."""

    scale: Array = number(_rules.covariance, default=1.0, ndim=(0, 1, 2))

    def n_features(self, n_columns: int) -> int:
        return n_columns

    def features(self, X: Array) -> Array:
        self.check(X)
        return X @ matrix_root(self.scale) if self.scale.ndim == 2 else X * root(self.scale)

    @property
    def degree_in_x(self) -> float:
        return 1

    def check(self, X: Array) -> None:
        _check_width(self, "scale", X)


class Constant(Kernel):
    """k(x, z) = value. Added to another kernel, it gives an intercept."""

    value: Array = number(_rules.non_negative, default=1.0)

    def matrix(self, X: Array, Z: Array) -> Array:
        return jnp.full((len(X), len(Z)), self.value, X.dtype)

    def n_features(self, n_columns: int) -> int:
        return 1

    def features(self, X: Array) -> Array:
        return jnp.full((len(X), 1), root(self.value), X.dtype)

    @property
    def degree_in_x(self) -> float:
        return 0


class Polynomial(Kernel):
    """k(x, z) = (x'z + offset)^degree."""

    degree: int = static(default=2)
    offset: Array = number(_rules.non_negative, default=1.0)

    def __post_init__(self) -> None:
        if not is_concrete(self.degree) or self.degree < 1 or self.degree != int(self.degree):
            raise ValueError(f"Polynomial: degree must be a whole number from 1, not traced; got {self.degree}")
        object.__setattr__(self, "degree", int(self.degree))
        super().__post_init__()

    def matrix(self, X: Array, Z: Array) -> Array:
        return (X @ Z.T + self.offset) ** self.degree

    def n_features(self, n_columns: int) -> int:
        return (n_columns + 1) ** self.degree

    def features(self, X: Array) -> Array:
        return functools.reduce(
            _row_products, [jnp.pad(X, [(0, 0), (0, 1)], constant_values=root(self.offset))] * self.degree
        )

    @property
    def degree_in_x(self) -> float:
        return self.degree


class Stationary(Kernel):
    """A kernel of the distance alone, with one length scale or one per feature."""

    lengthscale: Array = number(_rules.positive, default=1.0, ndim=(0, 1))

    def profile(self, squared_distance: Array) -> Array:
        raise NotImplementedError

    def matrix(self, X: Array, Z: Array) -> Array:
        self.check(X)
        return self.profile(_squared_distances(X, Z, jnp.broadcast_to(self.lengthscale, X.shape[1:])))

    def check(self, X: Array) -> None:
        _check_width(self, "lengthscale", X)


def _squared_distances(X: Array, Z: Array, lengthscale: Array) -> Array:
    if X.shape[1] <= 8:  # exact differences are as quick here as a matrix product
        return sum(((X[:, j, None] - Z[:, j]) / lengthscale[j]) ** 2 for j in range(X.shape[1]))
    # Centre first, or a large offset swamps the distance when the square is expanded.
    centre = jax.lax.stop_gradient(jnp.mean(Z, axis=0))
    X, Z = (X - centre) / lengthscale, (Z - centre) / lengthscale
    return jnp.maximum(jnp.sum(X**2, axis=1)[:, None] + jnp.sum(Z**2, axis=1) - 2 * X @ Z.T, 0)


class RBF(Stationary):
    """k(x, z) = exp(−‖x − z‖² / 2ℓ²), with one length scale ℓ or one per feature."""

    def profile(self, squared_distance: Array) -> Array:
        return jnp.exp(-squared_distance / 2)


class Matern(Stationary):
    """The Matérn kernel of smoothness `nu`: 0.5, 1.5 or 2.5."""

    nu: float = static(default=1.5)

    def __post_init__(self) -> None:
        if not is_concrete(self.nu) or self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"Matern: nu must be 0.5, 1.5 or 2.5 (the limit is RBF), not traced; got {self.nu}")
        object.__setattr__(self, "nu", float(self.nu))
        super().__post_init__()

    def profile(self, squared_distance: Array) -> Array:
        r = safe_sqrt(2 * self.nu * squared_distance)
        return {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[self.nu] * jnp.exp(-r)


class Precomputed(Kernel):
    """X is the kernel matrix itself: n×n to fit, and (new rows)×n to predict."""

    def matrix(self, X: Array, Z: Array) -> Array:
        return X

    def diagonal(self, X: Array) -> Array:
        raise ValueError("Precomputed() does not hold k(x, x) for new inputs")

    def check(self, X: Array) -> None:
        if X.shape[0] != X.shape[1]:
            raise ValueError(f"with Precomputed(), X must be the square kernel matrix; got shape {X.shape}")
        if is_concrete(X) and not _rules.covariance(np.asarray(X))[0]:
            raise ValueError("with Precomputed(), X must be symmetric and positive semi-definite")


class _Combination(Kernel):
    parts: tuple[Kernel, ...]

    def _widths(self, n_columns: int) -> list[Any] | None:
        widths = [part.n_features(n_columns) for part in self.parts]
        return None if None in widths else widths

    def check(self, X: Array) -> None:
        for part in self.parts:
            part.check(X)


class Sum(_Combination):
    """k₁ + k₂ + …"""

    def matrix(self, X: Array, Z: Array) -> Array:
        return sum(part.matrix(X, Z) for part in self.parts)

    def diagonal(self, X: Array) -> Array:
        return sum(part.diagonal(X) for part in self.parts)

    def n_features(self, n_columns: int) -> int | None:
        widths = self._widths(n_columns)
        return None if widths is None else sum(widths)

    def features(self, X: Array) -> Array:
        return jnp.concatenate([part.features(X) for part in self.parts], axis=1)

    @property
    def degree_in_x(self) -> float:
        return max(part.degree_in_x for part in self.parts)

    def __repr__(self) -> str:
        return "(" + " + ".join(map(repr, self.parts)) + ")"


class Product(_Combination):
    """k₁ · k₂ · …"""

    def matrix(self, X: Array, Z: Array) -> Array:
        return functools.reduce(operator.mul, (part.matrix(X, Z) for part in self.parts))

    def diagonal(self, X: Array) -> Array:
        return functools.reduce(operator.mul, (part.diagonal(X) for part in self.parts))

    def n_features(self, n_columns: int) -> int | None:
        widths = self._widths(n_columns)
        return None if widths is None else math.prod(widths)

    def features(self, X: Array) -> Array:
        return functools.reduce(_row_products, (part.features(X) for part in self.parts))

    @property
    def degree_in_x(self) -> float:
        return sum(part.degree_in_x for part in self.parts)

    def __repr__(self) -> str:
        return " * ".join(map(repr, self.parts))


def _row_products(left: Array, right: Array) -> Array:
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), left.shape[1] * right.shape[1])


class Columns(Kernel):
    """A kernel on some of the columns; see `Kernel.on`."""

    kernel: Kernel
    positions: tuple[int, ...] = static()
    span: tuple | None = static(default=None)

    def _chosen(self, n_columns: int) -> np.ndarray:
        chosen = np.arange(n_columns)[slice(*self.span)] if self.span else np.array(self.positions)
        if chosen.size == 0 or chosen.max() >= n_columns or chosen.min() < -n_columns:
            raise ValueError(f"{self!r} asks for columns that X, with {n_columns}, does not have")
        return chosen

    def _select(self, X: Array) -> Array:
        return X[:, self._chosen(X.shape[1])]

    def matrix(self, X: Array, Z: Array) -> Array:
        return self.kernel.matrix(self._select(X), self._select(Z))

    def diagonal(self, X: Array) -> Array:
        return self.kernel.diagonal(self._select(X))

    def n_features(self, n_columns: int) -> int | None:
        return self.kernel.n_features(len(self._chosen(n_columns)))

    def features(self, X: Array) -> Array:
        return self.kernel.features(self._select(X))

    @property
    def degree_in_x(self) -> float:
        return self.kernel.degree_in_x

    def check(self, X: Array) -> None:
        self.kernel.check(self._select(X))

    def __repr__(self) -> str:
        return f"{self.kernel!r}.on({slice(*self.span) if self.span else list(self.positions)})"
