"""Reading what a fit found: which tasks are related, and through what.

Each function takes one fit. Those about A also take a plain T×T matrix, whose tasks are then 0 to T − 1. In a
model of several terms, `term` picks one; by default it is the only learned one. Results are NumPy arrays and
plain Python values.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from mtkernels._precision import epsilon, precise
from mtkernels.fitting.result import Fit
from mtkernels.penalties import Clustered, Penalty

__all__ = ["clusters", "correlations", "order", "rank"]

_RESTARTS = 10


class _Relations(NamedTuple):
    tasks: list
    total: np.ndarray  # A, given and learned parts together
    found: np.ndarray  # the learned part, or all of A if there is none
    penalty: Penalty | None


def correlations(fit: Fit | Any, *, term: int | None = None) -> np.ndarray:
    """A scaled to a unit diagonal, in the order of `fit.tasks`. A task of no variance is correlated with no other."""
    return _unit_diagonal(_read(fit, term).total)


def rank(fit: Fit | Any, *, threshold: float | None = None, term: int | None = None) -> int:
    """How many eigenvalues of the learned part of A exceed `threshold` times the largest (by default, rounding)."""
    eigenvalues = np.linalg.eigvalsh(_read(fit, term).found)
    return int(np.sum(_stands_out(eigenvalues, threshold)))


def clusters(fit: Fit | Any, n_clusters: int | None = None, *, term: int | None = None) -> dict[Any, int]:
    """Each task's cluster, by task label. Clusters are numbered from 0, in the order of their first tasks.

    It is k-means on the top eigenvectors: of the membership matrix N under `Clustered`, which also gives the
    default `n_clusters`, and otherwise of the correlations, where the default is at the widest gap between
    eigenvalues.
    """
    relations = _read(fit, term)
    if n_clusters is not None and n_clusters not in range(1, len(relations.tasks) + 1):
        raise ValueError(f"n_clusters must be a whole number from 1 to {len(relations.tasks)}; got {n_clusters}")
    return dict(zip(relations.tasks, _cluster(relations, n_clusters).tolist(), strict=True))


def order(fit: Fit | Any, *, term: int | None = None) -> np.ndarray:
    """The tasks' positions, arranged cluster by cluster, so that `A[np.ix_(order, order)]` shows its blocks."""
    return np.argsort(_cluster(_read(fit, term), None), kind="stable")


def _term(fit: Fit, term: int | None) -> int:
    if not isinstance(fit, Fit):
        raise TypeError(f"this needs a fit, as `fit` returns it; got {type(fit).__name__}")
    if fit.shape:
        raise ValueError("this reads one fit; pick one from the grid as `fits[i]`")
    if np.isnan(fit.objective):
        raise ValueError("the fit failed, and has nothing to read")
    terms = range(len(fit.terms))
    candidates = [q for q in terms if fit.terms[q].learned is not None] or terms
    if term is None and len(candidates) == 1:
        return candidates[0]
    if term is None or term not in terms:
        raise ValueError(f"term must pick one of the model's terms, from 0 to {terms[-1]}; got {term}")
    return term


def _read(fit: Fit | Any, term: int | None) -> _Relations:
    if not isinstance(fit, Fit):
        A = np.asarray(fit) * 1.0
        if A.ndim != 2 or A.shape[0] != A.shape[1] or not A.size or not np.isfinite(A).all():
            raise ValueError(f"expected a fit, or a finite T×T matrix; got shape {A.shape}")
        return _Relations(list(range(len(A))), A, A, None)
    q = _term(fit, term)
    total, learned = np.asarray(fit.A[q] if len(fit.terms) > 1 else fit.A), fit.terms[q].learned
    found = total if learned is None else np.asarray(precise(type(learned).dense)(learned))
    return _Relations(list(fit.names.tasks.values), total, found, fit.model.penalties[q])


def _stands_out(values: np.ndarray, threshold: float | None) -> np.ndarray:
    if threshold is not None and not 0 <= threshold < 1:
        raise ValueError(f"threshold is a share of the largest value, from 0 to below 1; got {threshold}")
    share = epsilon(values) ** 0.5 if threshold is None else threshold
    return np.abs(values) > share * np.max(np.abs(values), initial=0)


def _unit_diagonal(A: np.ndarray) -> np.ndarray:
    variances = np.diagonal(A)
    scale = np.sqrt(np.where(variances > np.finfo(A.dtype).eps * variances.max(), variances, np.inf))
    return np.where(np.eye(len(A), dtype=bool), 1, np.clip(A / np.outer(scale, scale), -1, 1))


def _cluster(relations: _Relations, n_clusters: int | None) -> np.ndarray:
    if isinstance(relations.penalty, Clustered):
        # Away from the direction of 1, on which all tasks agree, N has A's eigenvectors, in the same order.
        count = int(n_clusters or np.ceil(relations.penalty.n_clusters))
        centred = relations.found - relations.found.mean(axis=0)
        vectors = np.linalg.eigh(centred - centred.mean(axis=1, keepdims=True))[1]
        return _k_means(vectors[:, ::-1][:, : count - 1], count)
    correlated = _unit_diagonal(relations.found)
    # Opposed tasks are as far apart as unrelated ones, so negative correlations count for nothing.
    affinity = np.maximum(correlated, 0) ** 2
    scale = affinity.sum(axis=1) ** -0.5
    eigenvalues, vectors = (part[..., ::-1] for part in np.linalg.eigh(affinity * np.outer(scale, scale)))
    gaps = -np.diff(eigenvalues, append=0)
    count = int(n_clusters or 1 + np.argmax(gaps[: (len(gaps) + 1) // 2 + 1]))
    top = vectors[:, :count]
    return _k_means(top / np.maximum(np.linalg.norm(top, axis=1, keepdims=True), 1e-12), count)


def _k_means(points: np.ndarray, count: int) -> np.ndarray:
    """The best of a few runs, each seeded with points far apart. No chance is involved."""

    def distances(centres: Any) -> np.ndarray:
        return np.stack([np.sum((points - centre) ** 2, axis=1) for centre in centres], axis=1)

    def run(first: int) -> tuple[float, np.ndarray]:
        centres, nearest = [points[first]], np.full(len(points), np.inf)
        while len(centres) < count:
            nearest = np.minimum(nearest, distances(centres[-1:])[:, 0])
            centres.append(points[np.argmax(nearest)])
        labels = np.argmin(distances(centres), axis=1)
        for _ in range(100):
            apart = distances([points[labels == label].mean(axis=0) for label in np.unique(labels)])
            labels, previous = np.argmin(apart, axis=1), labels
            if (labels == previous).all():
                break
        return apart.min(axis=1).sum(), labels

    labels = min(map(run, range(0, len(points), -(-len(points) // _RESTARTS))), key=lambda result: result[0])[1]
    _, firsts, codes = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[codes]
