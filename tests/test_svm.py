import cvxpy as cp
import jax
import numpy as np
import pytest

import mtkernels as mtk
from experiments.peers import liblinear
from mtkernels import kernels, structures, svm
from mtkernels.fitting.weights import linear_weights

T, D, N = 4, 3, 40
LAMBDA1, LAMBDA2 = 1.3, 0.4
MU, C = svm.from_lambdas(LAMBDA1, LAMBDA2, T)

rng = np.random.default_rng(0)
X, TASK = rng.normal(size=(N, D)), rng.permutation(np.repeat(np.arange(T), [4, 8, 12, 16]))
Y = np.sum(X * (1 + rng.normal(size=(T, D)))[TASK], axis=1) + rng.normal(size=N)
VALUES, SIGNS = mtk.Data.from_long(X, Y, TASK), mtk.Data.from_long(X, np.sign(Y), TASK)


def hinge(predictions):
    return cp.sum(cp.pos(1 - cp.multiply(np.sign(Y), predictions)))


def linear(W):
    return cp.sum(cp.multiply(X, W[TASK]), axis=1)


def minimum(objective):
    return cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)


@pytest.fixture(scope="module")
def fit():
    return mtk.fit(svm.classifier(MU, C), SIGNS, tol=1e-10)


def test_the_classifier_solves_the_papers_problem(fit):
    shared, own = cp.Variable((1, D)), cp.Variable((T, D))
    penalty = LAMBDA1 / T * cp.sum_squares(own) + LAMBDA2 * cp.sum_squares(shared)
    assert fit.objective == pytest.approx(minimum(hinge(linear(np.ones((T, 1)) @ shared + own)) + penalty), rel=1e-6)
    found = linear_weights(fit)
    np.testing.assert_allclose(found.shared, shared.value[0], atol=1e-4)
    np.testing.assert_allclose(found.weights - found.shared, own.value, atol=1e-4)
    assert not found.intercepts.any()


def test_lemma_2_1_the_shared_weights_are_a_shrunken_mean(fit):
    found = linear_weights(fit)
    np.testing.assert_allclose(found.shared, LAMBDA1 / (LAMBDA1 + LAMBDA2) * found.weights.mean(axis=0), atol=1e-6)


def test_lemma_2_2_the_penalty_is_size_plus_variance(fit):
    rho1, rho2 = svm.to_rhos(MU, C, T)
    assert (rho1, rho2) == pytest.approx(np.array([LAMBDA1 * LAMBDA2, LAMBDA1**2]) / (T * (LAMBDA1 + LAMBDA2)))
    W = cp.Variable((T, D))
    penalty = rho1 * cp.sum_squares(W) + rho2 * cp.sum_squares((np.eye(T) - 1 / T) @ W)
    assert fit.objective == pytest.approx(minimum(hinge(linear(W)) + penalty), rel=1e-6)
    np.testing.assert_allclose(linear_weights(fit).weights, W.value, atol=1e-4)
    np.testing.assert_allclose(structures.Variance(rho1, rho2).matrix(T), fit.A / svm.to_lam(C))


def test_the_classifier_matches_liblinear(fit):
    peer, found = liblinear.fit_classification(X, np.sign(Y), TASK, mu=MU, C=C, tol=1e-9), linear_weights(fit)
    np.testing.assert_allclose(found.weights, peer.weights, atol=1e-4)
    np.testing.assert_allclose(found.shared, peer.shared, atol=1e-4)


def test_a_grid_of_regressors_matches_liblinear():
    mus, Cs = [0.5, 2.0, 50.0], [0.1, 1.0]
    found = linear_weights(mtk.sweep(svm.regressor, VALUES, mu=mus, C=Cs, epsilon=0.2, tol=1e-10))
    assert found.weights.shape == (3, 2, T, D)
    for i, j in np.ndindex(3, 2):
        peer = liblinear.fit_regression(X, Y, TASK, mu=mus[i], C=Cs[j], epsilon=0.2, tol=1e-9, max_iter=10**6)
        np.testing.assert_allclose(found.weights[i, j], peer.weights, atol=1e-4)
        np.testing.assert_allclose(found.shared[i, j], peer.shared, atol=1e-4)


@pytest.mark.parametrize("shared", [None, kernels.Linear()])
def test_a_non_linear_classifier_matches_the_papers_dual(shared):
    K = np.exp(-np.sum((X[:, None] - X) ** 2, axis=-1) / 2)
    G = (K if shared is None else X @ X.T) / MU + K * (TASK[:, None] == TASK)
    alpha = cp.Variable(N, bounds=[0, C])
    dual = -minimum(cp.quad_form(cp.multiply(np.sign(Y), alpha), cp.psd_wrap(G)) / 2 - cp.sum(alpha))
    fit = mtk.fit(svm.classifier(MU, C, kernel=kernels.RBF(1.0), shared_kernel=shared), SIGNS, tol=1e-9)
    assert C * fit.objective == pytest.approx(dual, rel=1e-6)
    np.testing.assert_allclose(mtk.predict(fit, X, TASK), G @ (np.sign(Y) * alpha.value), atol=1e-3)
    with pytest.raises(ValueError, match=r"RBF.* is not linear"):
        linear_weights(fit)


def test_conversions_invert_each_other_up_to_independent_tasks():
    mu, C = np.array([1e-8, 0.3, 1e8, np.inf]), np.array([0.1, 2.0, 5.0, 1.0])
    np.testing.assert_allclose(svm.from_lambdas(*svm.to_lambdas(mu, C, T), T), (mu, C), rtol=1e-12)
    np.testing.assert_allclose(svm.from_rhos(*svm.to_rhos(mu, C, T), T), (mu, C), rtol=1e-12)
    np.testing.assert_allclose(svm.from_lam(svm.to_lam(C)), C)


def test_builders_and_conversions_can_be_traced():
    slope = jax.grad(lambda rho1: svm.regressor(*svm.from_rhos(rho1, 0.5, T)).lam)(2.0)
    assert slope == pytest.approx(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: svm.classifier(C=0), "C must be positive"),
        (lambda: svm.classifier(C=[1, 2]), "C must be a number.*sweep"),
        (lambda: svm.classifier(kernel="rbf"), "kernel must be a scalar kernel"),
        (lambda: svm.to_rhos(-1, 1, T), "mu must be positive"),
        (lambda: svm.from_rhos(1, -1, T), "rho2 must be"),
        (lambda: svm.from_lambdas(1, 1, 0), "n_tasks must be"),
        (lambda: linear_weights(svm.classifier()), "needs a fit"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    "kernel",
    [
        (kernels.Linear(np.diag([4.0, 0.1, 2.0]) + 0.05) + kernels.Constant(3.0)) * structures.Common(0.5)
        + 2.0 * kernels.Polynomial(1, 0.7).on([2, 0]) * structures.Independent(),
        kernels.Hashed(kernels.Linear(2.0) + kernels.Constant(), 16) * structures.SharedMean(0.5),
    ],
    ids=["two terms", "hashed"],
)
def test_weights_are_in_the_units_of_x_whatever_the_kernels(kernel):
    fit = mtk.fit(mtk.Model(kernel), VALUES)
    found = linear_weights(fit)
    np.testing.assert_allclose(X @ found.weights.T + found.intercepts, mtk.predict(fit, X), atol=1e-12)
    np.testing.assert_allclose(X @ found.shared + found.shared_intercept, mtk.predict(fit, X, 99), atol=1e-12)


def test_weights_of_a_linear_kernel_without_features_are_ridge_regressions():
    class Dot(kernels.Kernel):
        degree_in_x = 1

        def matrix(self, X, Z):
            return X @ Z.T

    found = linear_weights(mtk.fit(mtk.Model(Dot() * structures.Independent()), VALUES))
    ridge = [
        np.linalg.solve(X[rows].T @ X[rows] + np.eye(D), X[rows].T @ Y[rows]) for rows in np.eye(T, dtype=bool)[:, TASK]
    ]
    np.testing.assert_allclose(found.weights, ridge, atol=1e-10)
    assert found.shared is None
