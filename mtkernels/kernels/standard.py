"""The standard kernels."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np

from mtkernels._base import rules
from mtkernels._base.linalg import matrix_root, root, safe_sqrt
from mtkernels._base.precision import epsilon
from mtkernels._base.pytree import Array, is_concrete, number, static
from mtkernels.data.inputs import as_count
from mtkernels.kernels.base import Kernel, row_products


def _check_width(kernel: Kernel, name: str, X: Array) -> None:
    shape = np.shape(getattr(kernel, name))
    if shape and shape[0] != X.shape[1]:
        raise ValueError(f"{type(kernel).__name__}: {name} has shape {shape} but X has {X.shape[1]} columns")


class Linear(Kernel):
    """k(x, z) = x'Sz. `scale` is S: a number, a variance per feature, or a covariance matrix."""

    scale: Array = number(rules.covariance, default=1.0, ndim=(0, 1, 2))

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


class Polynomial(Kernel):
    """k(x, z) = (x'z + offset)^degree."""

    degree: int = static(default=2)
    offset: Array = number(rules.non_negative, default=1.0)

    def __post_init__(self) -> None:
        object.__setattr__(self, "degree", as_count(self.degree, "Polynomial: degree"))
        super().__post_init__()

    def matrix(self, X: Array, Z: Array) -> Array:
        return (X @ Z.T + self.offset) ** self.degree

    def n_features(self, n_columns: int) -> int:
        return (n_columns + 1) ** self.degree

    def features(self, X: Array) -> Array:
        with_offset = jnp.hstack([X, jnp.full((len(X), 1), root(self.offset), X.dtype)])
        return functools.reduce(row_products, [with_offset] * self.degree)

    @property
    def degree_in_x(self) -> float:
        return self.degree


class Stationary(Kernel):
    """A kernel of the distance alone, with one length scale or one per feature."""

    lengthscale: Array = number(rules.positive, default=1.0, ndim=(0, 1))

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
    norms = jnp.sum(X**2, axis=1)[:, None] + jnp.sum(Z**2, axis=1)
    squared = norms - 2 * X @ Z.T
    # Equal rows leave only rounding, which a Matérn kernel's square root would magnify.
    return jnp.where(squared <= 4 * epsilon(X) * norms, 0, squared)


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
        if is_concrete(X) and not rules.covariance(np.asarray(X))[0]:
            raise ValueError("with Precomputed(), X must be symmetric and positive semi-definite")
