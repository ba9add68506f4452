"""Which representation of the Gram matrix a problem gets, from the shapes alone."""

from __future__ import annotations

from typing import NamedTuple

import jax

from mtkernels._memory import refuse_if_too_large
from mtkernels.data import Data
from mtkernels.gram.base import Gram
from mtkernels.gram.dense import DenseGram
from mtkernels.gram.features import FeatureGram
from mtkernels.gram.kronecker import KroneckerGram
from mtkernels.model import Model

# Weights are more accurate than dual coefficients on unscaled inputs, so they win any cheap problem.
_CHEAP_FLOPS = 1e8
# Shared inputs with gaps or several terms are solved as a dense matrix up to this many entries.
_DENSE_ENTRIES = 1500


class _Cost(NamedTuple):
    flops: float
    numbers: float  # held in memory at once


class _TermShape(NamedTuple):
    width: int | None
    own: bool
    rank: int
    pooled: bool


def build_gram(model: Model, data: Data, *, learned_is_dense: bool = False, exact: bool = False) -> Gram:
    """The cheapest representation that fits in memory, under the model's given structures.

    Args:
        learned_is_dense: the solver factors systems with a learned A in them, and not only its shift.
        exact: rule out conjugate gradients, for a caller that needs determinants.
    """
    given = model.given(data.n_tasks)
    shapes = [
        _TermShape(
            term.kernel.n_features(data.X.shape[-1]),
            own=A.diagonal is not None or (penalty is not None and not learned_is_dense),
            rank=A.rank + (data.n_tasks if penalty is not None and learned_is_dense else 0),
            pooled=A.diagonal is None and A.loadings is None and penalty is None,
        )
        for term, A, penalty in zip(model.terms, given, model.penalties, strict=True)
    ]
    kronecker = data.layout == "wide" and (
        (data.complete and len(shapes) == 1 and (model.loss.quadratic or not exact))
        or (data.y.size > _DENSE_ENTRIES and not exact)
    )
    cost, features = _kernel_cost(data, len(shapes), kronecker), _feature_cost(data, shapes)
    gram: Gram
    if features is not None and features.flops <= max(cost.flops, _CHEAP_FLOPS):
        _refuse(features, data, "fewer features, or a structure of lower rank such as SharedMean")
        gram = FeatureGram.build(model.kernels, data, tuple(shape.pooled for shape in shapes))
    else:
        _refuse(cost, data, "a kernel with few features, such as kernels.Nystrom or kernels.RandomFeatures")
        gram = (KroneckerGram.decompose if kronecker else DenseGram.build)(model.kernels, data)
    return gram.with_tasks(given)


def _kernel_cost(data: Data, n_terms: int, kronecker: bool) -> _Cost:
    n, entries, T = len(data.inputs), data.y.size, data.n_tasks
    functions = 8 * n_terms * n * T + 3 * T**2
    if kronecker:
        return _Cost(10 * (n**3 + T**3), (n_terms + 4) * n**2 + functions)
    return _Cost(entries**3 / 3, n_terms * n**2 + 2.5 * entries**2 + functions)


def _feature_cost(data: Data, shapes: list[_TermShape]) -> _Cost | None:
    if any(shape.width is None for shape in shapes):
        return None
    widths = [float(shape.width or 0) for shape in shapes]
    total = sum(widths)
    per_task = sum(width for width, shape in zip(widths, shapes, strict=True) if not shape.pooled)
    own = sum(width for width, shape in zip(widths, shapes, strict=True) if shape.own)
    coupled = sum(width * shape.rank for width, shape in zip(widths, shapes, strict=True))
    T, rows = data.n_tasks, len(data.inputs)
    blocks = T if data.tiles is None else len(data.tiles.task)
    flops = (rows if data.complete else data.y.size) * total**2 + T * (3 * own**2 * total + coupled**2) + coupled**3 / 3
    numbers = 3 * rows * total + (blocks + 4 * T) * per_task * total + 3 * coupled**2 + 8 * data.y.size
    return _Cost(flops, numbers + T * max(shape.rank for shape in shapes) * per_task * total)


def _refuse(cost: _Cost, data: Data, mend: str) -> None:
    itemsize = jax.dtypes.canonicalize_dtype(data.y.dtype).itemsize
    refuse_if_too_large(cost.numbers * itemsize, f"fitting {data.y.size:,} observations", f"use {mend}")
