"""Planted structure is recovered, and read back by task label."""

import numpy as np
import pytest

import mtkernels as mtk
from mtkernels import datasets, relations
from mtkernels.kernels import Linear
from mtkernels.penalties import Clustered, Laplacian, LogDet, OffDiagonalL1, Rank, SparseBasis, Trace
from mtkernels.structures import Learned

NAMES = np.array(list("hbfdagce"))  # sorting them shuffles the tasks
SHAPE = {"n_tasks": 8, "n_features": 100, "n_train": 150, "n_test": 1, "noise": 0.3}


def fitted(dataset, penalty, lam=1.0):
    train = dataset.split()[0]
    data = mtk.Data.from_long(train.X, train.y, NAMES[train.task])
    return mtk.fit(mtk.Model(Linear() * Learned(penalty), lam=lam), data)


def same_cluster(labels):
    return np.equal.outer(labels, labels)


def planted_pairs(dataset):
    return {tuple(sorted(NAMES[pair])) for pair in np.argwhere(dataset.truth.adjacency)}


@pytest.mark.parametrize("penalty", [Clustered(3), Trace()], ids=repr)
def test_planted_clusters(penalty):
    dataset = datasets.clustered_tasks(**SHAPE)
    found = relations.clusters(fitted(dataset, penalty))
    np.testing.assert_array_equal(same_cluster([found[name] for name in NAMES]), same_cluster(dataset.truth.clusters))


@pytest.mark.parametrize("rank", [1, 3])
def test_planted_rank(rank):
    dataset = datasets.low_rank_tasks(rank=rank, **SHAPE)
    truth = dataset.truth.weights[np.argsort(NAMES)]
    assert relations.rank(fitted(dataset, Trace(100.0), lam=40.0)) == rank
    assert relations.rank(fitted(dataset, LogDet(10.0), lam=40.0)) == rank
    L = relations.loadings(fitted(dataset, Rank(rank)))
    assert L.shape == (8, rank)
    assert np.linalg.norm(truth - L @ np.linalg.pinv(L) @ truth) < 0.05 * np.linalg.norm(truth)


def test_planted_sparsity_pattern():
    dataset = datasets.sparse_tasks(**SHAPE)
    found = relations.edges(fitted(dataset, Trace(1.0) + OffDiagonalL1(0.25)))
    assert set(found) == planted_pairs(dataset)
    truth = relations.edges(dataset.truth.A[np.argsort(NAMES)][:, np.argsort(NAMES)])
    assert [np.sign(found[pair]) for pair in sorted(found)] == [np.sign(truth[pair]) for pair in sorted(truth)]


def test_planted_basis():
    dataset = datasets.clustered_tasks(spread=0, **SHAPE)
    used = relations.loadings(fitted(dataset, SparseBasis(3, 10.0), lam=100.0)) != 0
    assert (used.sum(axis=1) == 1).all()
    truth = dataset.truth.clusters[np.argsort(NAMES)]
    np.testing.assert_array_equal(same_cluster(used.argmax(axis=1)), same_cluster(truth))


def test_planted_graph():
    dataset = datasets.graph_tasks(**SHAPE)
    strongest = list(relations.edges(fitted(dataset, Laplacian())))[:7]
    assert set(strongest) == planted_pairs(dataset)


def test_order_puts_each_cluster_together():
    truth, shuffle = datasets.clustered_tasks(n_tasks=14, n_clusters=4).truth, np.random.default_rng(0).permutation(14)
    order = relations.order(truth.A[shuffle][:, shuffle])
    assert sorted(order) == list(range(14))
    assert np.count_nonzero(np.diff(truth.clusters[shuffle][order])) == 3


def test_correlations_ignore_scale_and_a_task_of_no_variance():
    found = relations.correlations([[4, -1, 0], [-1, 1, 0], [0, 0, 0]])
    np.testing.assert_allclose(found, [[1, -0.5, 0], [-0.5, 1, 0], [0, 0, 1]])


@pytest.mark.parametrize("A", [np.eye(1), np.eye(2), np.zeros((4, 4)), np.ones((4, 4))], ids=lambda A: str(A.sum()))
def test_degenerate_matrices_are_read(A):
    assert sorted(relations.order(A)) == list(relations.clusters(A)) == list(range(len(A)))
    assert relations.rank(A) == np.linalg.matrix_rank(A)
    np.testing.assert_allclose(relations.loadings(A) @ relations.loadings(A).T, A, atol=1e-12)


def test_bad_requests_are_named():
    fit = fitted(datasets.clustered_tasks(**SHAPE), Trace())
    for call, message in [
        (lambda: relations.rank(np.ones((2, 3))), "T×T"),
        (lambda: relations.rank(fit, term=1), "term must"),
        (lambda: relations.edges(fit, threshold=2), "threshold"),
        (lambda: relations.clusters(fit, 9), "n_clusters"),
        (lambda: relations.selected_features(fit), "FeatureSelection"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
