"""Task clustering after Bakker and Heskes (2003): a mixture-of-Gaussians prior over task weights, by EM.

Their network first maps the inputs to a few shared hidden units. Here the prior is on the linear weights
themselves, and shrinking the covariances takes that bottleneck's place.
"""

from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.special import logsumexp

from experiments.peers._arrays import Moments


class Prior(NamedTuple):
    proportions: np.ndarray  # (K,)
    means: np.ndarray  # (K, d)
    covariances: np.ndarray  # (K, d, d)
    noise_variance: float


class ClusteringFit(NamedTuple):
    weights: np.ndarray  # (T, d), posterior means
    memberships: np.ndarray  # (T, K), posterior probabilities
    prior: Prior
    log_evidence: float
    converged: bool


class _Posterior(NamedTuple):
    memberships: np.ndarray  # (K, T)
    means: np.ndarray  # (K, T, d), given the cluster
    covariances: np.ndarray  # (K, T, d, d)
    log_evidence: float


def fit(
    X: np.ndarray,
    y: np.ndarray,
    task: np.ndarray,
    *,
    n_clusters: int = 2,
    shrinkage: float | None = None,
    restarts: int = 3,
    tol: float = 1e-5,
    max_steps: int = 500,
    seed: int = 0,
) -> ClusteringFit:
    """The fit of highest evidence over `restarts` k-means starts. No intercept is added.

    Each cluster's covariance is pulled towards the clusters' pooled diagonal with the weight of `shrinkage`
    tasks, d by default. EM stops once a step changes the log evidence by less than `tol` a row.
    """
    moments, d = Moments.of(X, y, task), X.shape[1]
    pull = d if shrinkage is None else shrinkage
    mean_squares = np.mean(X**2, axis=0)
    variances = y.var() / (d * np.where(mean_squares > 0, mean_squares, 1))
    start = Prior(np.ones(1), np.linalg.lstsq(X, y)[0][None], np.diag(variances)[None], y.var())
    single = _run_em(moments, start, pull, tol, max_steps)
    if n_clusters == 1:
        return single

    def restart(rng: np.random.Generator) -> ClusteringFit:
        # Cluster in units of the output, so that a feature's own unit does not matter.
        centres, _ = kmeans2(single.weights / np.sqrt(variances), n_clusters, minit="++", seed=rng)
        prior = single.prior._replace(
            proportions=np.full(n_clusters, 1 / n_clusters),
            means=centres * np.sqrt(variances),
            covariances=np.repeat(single.prior.covariances, n_clusters, axis=0),
        )
        return _run_em(moments, prior, pull, tol, max_steps)

    return max(map(restart, np.random.default_rng(seed).spawn(restarts)), key=lambda fit: fit.log_evidence)


def _run_em(moments: Moments, prior: Prior, pull: float, tol: float, max_steps: int) -> ClusteringFit:
    posterior, converged = _expect(moments, prior), False
    for _ in range(max_steps):
        prior = _maximize(moments, posterior, pull)
        previous, posterior = posterior, _expect(moments, prior)
        if converged := bool(abs(posterior.log_evidence - previous.log_evidence) < tol * moments.rows.sum()):
            break
    weights = np.einsum("kt,ktd->td", posterior.memberships, posterior.means)
    return ClusteringFit(weights, posterior.memberships.T, prior, posterior.log_evidence, converged)


def _expect(moments: Moments, prior: Prior) -> _Posterior:
    noise, centres = prior.noise_variance, prior.means[:, None]
    # (I + ΣX'X/σ²)⁻¹Σ is the posterior covariance, and needs no inverse of Σ.
    system = np.eye(centres.shape[-1]) + prior.covariances[:, None] @ moments.xx / noise
    covariances = np.linalg.solve(system, prior.covariances[:, None])
    score = (moments.xy - moments.times(centres)) / noise
    shifts = (covariances @ score[..., None])[..., 0]
    misfit = moments.squared_errors(centres) / noise - np.sum(score * shifts, axis=-1)
    log_determinant = moments.rows * np.log(2 * np.pi * noise) + np.linalg.slogdet(system)[1]
    joint = np.log(prior.proportions)[:, None] - (misfit + log_determinant) / 2
    evidence = logsumexp(joint, axis=0)
    return _Posterior(np.exp(joint - evidence), centres + shifts, covariances, float(evidence.sum()))


def _maximize(moments: Moments, posterior: _Posterior, pull: float) -> Prior:
    memberships = posterior.memberships + 1e-12  # an emptied cluster stays defined
    sizes = memberships.sum(axis=1)
    means = np.einsum("kt,ktd->kd", memberships, posterior.means) / sizes[:, None]
    offsets = posterior.means - means[:, None]
    second_moments = posterior.covariances + offsets[..., None] * offsets[..., None, :]
    scatter = np.einsum("kt,ktij->kij", memberships, second_moments)
    diagonal = np.diag(np.diag(scatter.sum(axis=0))) / sizes.sum()
    covariances = (scatter + pull * diagonal) / (sizes + pull)[:, None, None]
    uncertainty = np.einsum("tij,ktij->kt", moments.xx, posterior.covariances)
    noise = np.sum(memberships * (moments.squared_errors(posterior.means) + uncertainty)) / moments.rows.sum()
    return Prior(sizes / sizes.sum(), means, covariances, float(noise))
