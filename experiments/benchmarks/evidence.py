"""Contests on models whose numbers are learned from the evidence. Both sides fit the same model."""

import dataclasses

import numpy as np

import mtkernels as mtk
from experiments import metrics
from experiments.benchmarks.harness import Contest
from experiments.benchmarks.sweeps import Split, first_tasks, wide_error
from mtkernels import datasets, kernels, priors, recipes, structures
from mtkernels.datasets import Dataset

# In log evidence. Like the peer, with its 60 steps, we stop short of the peak: the test error is no better there.
_TOL = 1.0


def _coregionalised(lengthscale: np.ndarray, L: np.ndarray, v: np.ndarray) -> mtk.Model:
    return mtk.Model(kernels.RBF(lengthscale) * (structures.OutputMap(L) + structures.Diagonal(v)))


def _tuned_outputs(train: Dataset, X_new: np.ndarray, lengthscale: float, rank: int) -> np.ndarray:
    shift, scale = train.X.mean(axis=0), train.X.std(axis=0)
    level, spread = np.nanmean(train.y, axis=0), np.nanstd(train.y, axis=0)
    data, T = mtk.Data.from_wide((train.X - shift) / scale, (train.y - level) / spread), train.y.shape[1]
    # One length scale first: freed from the start, they can settle on a lower peak of the evidence.
    start = {"L": mtk.free(np.eye(T, rank) + 0.5), "v": np.ones(T), "noise": np.full(T, 0.1)}
    best = mtk.tune(_coregionalised, data, lengthscale=lengthscale, tol=_TOL, **start).best
    start = best | {"L": mtk.free(best["L"]), "lengthscale": np.full(len(scale), best["lengthscale"])}
    tuned = mtk.tune(_coregionalised, data, tol=_TOL, **start)
    return level + spread * mtk.predict(tuned.fit, (X_new - shift) / scale)


def sarcos(size: float, seed: int) -> Split:
    train, test = datasets.sarcos().split(seed % 5)
    return train.take(np.arange(int(min(size, 1) * len(train.y)))), test


def our_sarcos(split: Split) -> np.ndarray:
    return _tuned_outputs(split[0], split[1].X, lengthscale=21**0.5, rank=7)


def peer_sarcos(split: Split) -> np.ndarray:
    from experiments.peers import gpytorch_gp

    return gpytorch_gp.fit_predict_shared_inputs(split[0].X, split[0].y, split[1].X)


def jura(size: float, seed: int) -> Split:
    """Logs of Cd, Ni and Zn, with Cd hidden at the test sites. It has one size and one split."""
    sites = datasets.jura(["Cd", "Ni", "Zn"])
    return dataclasses.replace(sites, y=np.log(sites.y)).hide("Cd"), sites.split(0)[1]


def our_jura(split: Split) -> np.ndarray:
    return _tuned_outputs(split[0], split[1].X, lengthscale=0.1, rank=2)


def peer_jura(split: Split) -> np.ndarray:
    from experiments.peers import gpytorch_gp

    return gpytorch_gp.fit_predict_coregionalized(split[0].X, split[0].y, split[1].X)


def cadmium_error(split: Split, logs: np.ndarray) -> float:
    return float(np.mean(np.abs(np.exp(logs[:, 0]) - split[1].y[:, 0])))


def camera(size: float, seed: int) -> Split:
    return first_tasks(datasets.camera().split(0)[0], size), first_tasks(datasets.camera().split(0)[1], size)


def our_chances(split: Split) -> np.ndarray:
    data = split[0].data()
    return recipes.hierarchical_choice(data).posterior(data).probabilities(split[1].X, split[1].task)


def peer_chances(split: Split) -> np.ndarray:
    import jax

    from experiments.peers import numpyro_logit

    train, test = split
    with jax.enable_x64(True):
        return numpyro_logit.probabilities(numpyro_logit.fit(train.X, train.y, train.task), test.X, test.task)


def misses(split: Split, chances: np.ndarray) -> float:
    return 100 - metrics.hit_rate(split[1].y, chances)


def random_slopes(size: float, seed: int) -> Dataset:
    random, T = np.random.default_rng(seed), int(20_000 * size)
    task = random.permutation(np.r_[np.arange(T), random.integers(T, size=4 * T)])
    X = np.column_stack([np.ones(len(task)), random.normal(size=len(task))])
    weights = random.multivariate_normal([1, -0.5], [[1, 0.3], [0.3, 0.5]], size=T)
    y = np.sum(X * weights[task], axis=1) + random.normal(size=len(task))
    return Dataset(X, y, task, ("constant", "x"), truth=datasets.Truth(weights))


def _mixed(S: np.ndarray) -> mtk.Model:
    return mtk.Model(kernels.Linear(1e4) * structures.Common() + kernels.Linear(S) * structures.Independent())


def our_slopes(data: Dataset) -> np.ndarray:
    tuned = mtk.tune(_mixed, data.data(), S=priors.Covariance(2, shrinkage=0, spread=np.inf))
    return mtk.linear_weights(tuned.fit).weights


def peer_slopes(data: Dataset) -> np.ndarray:
    from experiments.peers import mixedlm

    return mixedlm.fit(data.X, data.y, data.task, random_columns=[0, 1]).weights


def weight_error(data: Dataset, weights: np.ndarray) -> float:
    assert data.truth is not None
    return float(np.sqrt(np.mean((weights - data.truth.weights) ** 2)))


CONTESTS = {
    "sarcos": Contest(
        "SARCOS, 200 rows, RBF tuned on the evidence", "GPyTorch", 5,
        sarcos, our_sarcos, peer_sarcos, wide_error, "test nMSE", 0.02,
    ),
    "jura": Contest(
        "Jura, RBF tuned on the evidence", "GPyTorch", 5, jura, our_jura, peer_jura, cadmium_error, "test MAE", 0.02
    ),
    "camera": Contest(
        "Camera, hierarchical choice model", "NumPyro", 20, camera, our_chances, peer_chances, misses, "misses, %", 0.02
    ),
    "mixed": Contest(
        "100,000 rows in 20,000 tasks, random intercept and slope", "mixedlm-rs", 2,
        random_slopes, our_slopes, peer_slopes, weight_error, "RMSE of the weights", 1e-4,
    ),
}  # fmt: skip
