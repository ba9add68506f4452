"""Matrix functions whose derivatives stay finite at repeated and zero eigenvalues."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from mtkernels._precision import epsilon, tiny
from mtkernels._pytree import Array, Node, static


def root(variance: Array) -> Array:
    """A square root that keeps the derivative of its square right at zero."""
    return jnp.sqrt(variance + tiny(variance))


def safe_sqrt(x: Array) -> Array:
    """A square root that is exactly zero, with a zero derivative, at and below zero."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def add_diagonal(matrix: Array, diagonal: Array) -> Array:
    """Add a number, or a vector along the last axis, to the diagonal of each matrix."""
    on_diagonal = jnp.eye(matrix.shape[-1], dtype=bool)
    return matrix + jnp.where(on_diagonal, jnp.asarray(diagonal)[..., None], 0)


def rebuild(vectors: Array, eigenvalues: Array) -> Array:
    return (vectors * eigenvalues) @ vectors.T


def matrix_root(covariance: Array) -> Array:
    """R with RR' equal to a positive semi-definite matrix, singular or badly scaled."""
    variances = jax.lax.stop_gradient(jnp.diagonal(covariance))
    largest = jnp.max(variances)
    scale = jnp.sqrt(jnp.where(variances > 0, variances, jnp.where(largest > 0, largest, 1)))
    return scale[:, None] * _symmetric_root(covariance / scale / scale[:, None])


def _root_spectrum(matrix: Array) -> tuple[Array, Array]:
    eigenvalues, vectors = jnp.linalg.eigh(matrix)
    return vectors, jnp.sqrt(jnp.maximum(eigenvalues, epsilon(matrix)))


@jax.custom_jvp
def _symmetric_root(matrix: Array) -> Array:
    return rebuild(*_root_spectrum(matrix))


@_symmetric_root.defjvp
def _symmetric_root_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    vectors, roots = _root_spectrum(primals[0])
    change = vectors.T @ (tangents[0] + tangents[0].T) @ vectors / 2
    return rebuild(vectors, roots), vectors @ (change / (roots + roots[:, None])) @ vectors.T


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def eigen_map(function: Callable, matrix: Array, parameters: Any) -> tuple[tuple[Array, ...], Any]:
    """Apply `function(eigenvalues, parameters) -> (new spectra, extra)` to a symmetric matrix.

    Returns a matrix for each new spectrum, with the same eigenvectors, and `extra`. The function
    may couple the eigenvalues, but must treat them all alike.
    """
    eigenvalues, vectors = jnp.linalg.eigh(matrix)
    spectra, extra = function(eigenvalues, parameters)
    return tuple(rebuild(vectors, spectrum) for spectrum in spectra), extra


@eigen_map.defjvp
def _eigen_map_jvp(function: Callable, primals: tuple, tangents: tuple) -> tuple:
    (matrix, parameters), (d_matrix, d_parameters) = primals, tangents
    eigenvalues, vectors = jnp.linalg.eigh(matrix)
    change = vectors.T @ (d_matrix + d_matrix.T) @ vectors / 2
    (spectra, extra), (d_spectra, d_extra) = jax.jvp(
        function, (eigenvalues, parameters), (jnp.diagonal(change), d_parameters)
    )
    jacobians = jax.jacfwd(lambda values: function(values, parameters)[0])(eigenvalues)
    apart = eigenvalues[:, None] - eigenvalues
    tied = jnp.abs(apart) <= epsilon(matrix) ** 0.5 * (jnp.abs(eigenvalues) + jnp.abs(eigenvalues[:, None]))

    def derivative(spectrum: Array, d_spectrum: Array, jacobian: Array) -> Array:
        # Daleckii and Krein's divided differences, with their limit where eigenvalues tie.
        ratio = (spectrum[:, None] - spectrum) / jnp.where(tied, 1, apart)
        ratio = jnp.where(tied, jnp.diagonal(jacobian)[:, None] - jacobian, ratio)
        return vectors @ add_diagonal(ratio * change, d_spectrum) @ vectors.T

    matrices = tuple(rebuild(vectors, spectrum) for spectrum in spectra)
    return (matrices, extra), (tuple(map(derivative, spectra, d_spectra, jacobians)), d_extra)


def without_noise(eigenvalues: Array) -> Array:
    """Set to zero the eigenvalues of a positive semi-definite matrix that are only rounding."""
    floor = 4 * epsilon(eigenvalues) * jnp.max(eigenvalues, initial=0)
    return jnp.where(eigenvalues > floor, eigenvalues, 0)


class Cholesky(Node):
    """The factor L of positive definite matrices LL' (batched on leading axes), or its inverse."""

    triangle: Array
    inverted: bool = static()

    @staticmethod
    def of(matrix: Array, *, invert: bool) -> Cholesky:
        """Inverting costs as much again or more, and turns each later solve into a quick product."""
        # A few units of rounding on the diagonal keep a numerically singular matrix definite.
        matrix = add_diagonal(matrix, 4 * epsilon(matrix) * jnp.diagonal(matrix, axis1=-2, axis2=-1))
        triangle = jnp.linalg.cholesky(matrix, symmetrize_input=False)
        if invert:
            identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
            triangle = solve_triangular(triangle, identity, lower=True)
        return Cholesky(triangle, invert)

    def forward(self, vector: Array) -> Array:
        """L⁻¹ vector."""
        if self.inverted:
            return jnp.einsum("...ij,...j->...i", self.triangle, vector)
        return solve_triangular(self.triangle, vector[..., None], lower=True)[..., 0]

    def backward(self, vector: Array) -> Array:
        """L'⁻¹ vector."""
        if self.inverted:
            return jnp.einsum("...j,...ji->...i", vector, self.triangle)
        return solve_triangular(self.triangle, vector[..., None], lower=True, trans="T")[..., 0]

    def solve(self, vector: Array) -> Array:
        return self.backward(self.forward(vector))

    def logdet(self) -> Array:
        total = 2 * jnp.sum(jnp.log(jnp.diagonal(self.triangle, axis1=-2, axis2=-1)))
        return -total if self.inverted else total
