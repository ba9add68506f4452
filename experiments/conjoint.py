"""Evgeniou and Pontil's (2004) conjoint simulation, and the methods and conditions that it left out."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.linalg import helmert

import mtkernels as mtk
from experiments import metrics
from experiments.runner import Run, main
from experiments.timing import timed
from experiments.trials import OURS, PUBLISHED, RIVAL, dot_plot, summarize
from mtkernels import kernels, losses, penalties, recipes, structures, svm
from mtkernels.datasets import Dataset

C, MU, MUS, TOL = 0.1, 0.1, [0.1, 0.5, 1, 2, 10, 1000], 1e-4
CONDITIONS = list(product(["high", "low"], ["low", "high"]))  # noise, similarity
MAX_R_HAT = 1.05
QUESTIONS = [2, 4, 8, 16]  # in the survey of unequal sizes, a quarter of the people answer each number
MULTI_TASK, INDEPENDENT, BAYES = "multi-task SVM", "independent SVMs", "hierarchical Bayes"
POOLED, TUNED, LIBLINEAR = "pooled SVM", "tuned choice model", "multi-task SVM, LIBLINEAR"

# Tables 1 and 2 of the paper: the RMSE and then the hit error, each of MULTI_TASK, INDEPENDENT and BAYES.
PAPER = {
    (30, "high", "low"): ([0.81, 0.84, 0.85], [25.86, 26.22, 26.14]),
    (30, "high", "high"): ([0.86, 0.97, 0.90], [30.58, 31.60, 31.03]),
    (30, "low", "low"): ([0.58, 0.65, 0.60], [14.12, 16.00, 14.34]),
    (30, "low", "high"): ([0.46, 0.68, 0.48], [13.19, 17.11, 13.42]),
    (100, "high", "low"): ([0.79, 0.82, 0.81], [24.24, 24.98, 24.65]),
    (100, "high", "high"): ([0.90, 1.01, 0.90], [31.48, 33.13, 31.49]),
    (100, "low", "low"): ([0.58, 0.66, 0.59], [14.02, 15.57, 13.97]),
    (100, "low", "high"): ([0.46, 0.66, 0.47], [13.28, 16.98, 13.05]),
}

# Choices see only differences within an attribute, so both choice models work in an orthonormal basis of those.
CONTRASTS = np.kron(np.eye(4), helmert(4))

# From a training survey to each person's partworths, and notes on the fit.
Method = Callable[[Dataset], tuple[np.ndarray, dict[str, Any]]]


def partworths(fit: mtk.Fit) -> np.ndarray:
    return np.asarray(mtk.linear_weights(fit).weights)


def fixed_svm(model: mtk.Model, train: Dataset) -> tuple[np.ndarray, dict[str, Any]]:
    fit = mtk.fit(model, train.data().pairwise(), tol=TOL)
    return partworths(fit), {"converged": bool(fit.converged)}


def cross_validated_svm(model: Callable[..., mtk.Model], train: Dataset) -> tuple[np.ndarray, dict[str, Any]]:
    # A question's six rows share a fold, or each held-out row's mirror image would be trained on.
    folds = np.repeat(np.arange(len(train.y)) % 4, 6)
    search = mtk.cross_validate(model, train.data().pairwise(), folds, mu=MUS, tol=TOL)
    return partworths(search.fit), {"mu": search.best["mu"], "converged": not np.any(search.failed)}


def clustered_svm(mu: float, n_people: int) -> mtk.Model:
    """The multi-task SVM with two clusters, whose means are as cheap as `SharedMean(mu)` makes its one mean."""
    cheap = 1 / (1 + n_people / mu)
    tasks = structures.Learned(penalties.Clustered(2, eps_mean=cheap, eps_between=cheap, eps_within=1.0))
    return mtk.Model(kernels.Linear() * tasks, losses.Hinge(), svm.to_lam(C))


def tuned_choice(train: Dataset) -> tuple[np.ndarray, dict[str, Any]]:
    tuned = recipes.hierarchical_choice(mtk.Data.from_choices(train.X @ CONTRASTS.T, train.y, train.task))
    return partworths(tuned.fit) @ CONTRASTS, {"converged": bool(tuned.converged)}


def sampled_choice(peer: ModuleType, train: Dataset) -> tuple[np.ndarray, dict[str, Any]]:
    for draws in (400, 1600):
        posterior = peer.fit(train.X @ CONTRASTS.T, train.y, train.task, warmup=200, draws=draws, target_accept=0.85)
        if converged := posterior.r_hat < MAX_R_HAT:
            break
    notes = {"draws": draws, "r_hat": round(posterior.r_hat, 3), "divergences": posterior.divergences}
    return posterior.weights @ CONTRASTS, {"converged": converged, **notes}


def liblinear_svm(peer: ModuleType, train: Dataset) -> tuple[np.ndarray, dict[str, Any]]:
    pairs = train.data().pairwise()
    fit = peer.fit_classification(*map(np.asarray, (pairs.X, pairs.y, pairs.task)), mu=MU, C=C)
    return fit.weights, {"converged": fit.converged}


def methods_for(run: Run) -> dict[str, Method]:
    pooled = mtk.Model(kernels.Linear() * structures.Common(), losses.Hinge(), svm.to_lam(C))
    methods: dict[str, Method] = {
        MULTI_TASK: partial(fixed_svm, svm.classifier(MU, C)),
        INDEPENDENT: partial(fixed_svm, svm.classifier(np.inf, C)),
        POOLED: partial(fixed_svm, pooled),
        "cross-validated μ": partial(cross_validated_svm, partial(svm.classifier, C=C)),
        TUNED: tuned_choice,
    }
    for name, module, method in [(BAYES, "numpyro_logit", sampled_choice), (LIBLINEAR, "liblinear", liblinear_svm)]:
        if peer := run.peer(module):
            methods[name] = partial(method, peer)
    return methods


def score(method: Method, survey: Dataset) -> dict[str, Any]:
    train, test = survey.split()
    (weights, notes), seconds = timed(method, train)
    truth, asked = survey.truth.weights, np.bincount(train.task)
    measures = {
        "rmse": metrics.conjoint_rmse(truth, weights),
        "hit_error": metrics.hit_error(test.y, np.einsum("qod,qd->qo", test.X, weights[test.task])),
        "cpu_seconds": seconds,
    }
    if np.ptp(asked):
        by_size = [metrics.conjoint_rmse(truth[asked == n], weights[asked == n]) for n in np.unique(asked)]
        measures["rmse_by_questions"] = np.round(by_size, 4)
    return measures | notes


def compare(methods: Mapping[str, Method], surveys: list[Dataset]) -> dict[str, Any]:
    repeats = [{name: score(method, survey) for name, method in methods.items()} for survey in surveys]
    return summarize(repeats, ["rmse", "hit_error"], against=[MULTI_TASK, BAYES])


def rmse_by_mu(surveys: list[Dataset]) -> np.ndarray:
    curves = []
    for survey in surveys:
        fits = mtk.sweep(svm.classifier, survey.split()[0].data().pairwise(), mu=MUS, C=C, tol=TOL)
        curves.append([metrics.conjoint_rmse(survey.truth.weights, weights) for weights in partworths(fits)])
    return np.mean(curves, axis=0)


def plot_mu(cells: list[dict[str, Any]]) -> Figure:
    figure = Figure((9, 6.2), layout="constrained")
    lines = [(INDEPENDENT, "gray", "--"), (TUNED, "#009e73", "-."), (BAYES, RIVAL, ":")]
    for ax, cell in zip(figure.subplots(2, 2).flat, cells, strict=True):
        ax.semilogx(MUS, cell["rmse_by_mu"], "o-", color=OURS, label=MULTI_TASK)
        for name, color, style in lines:
            if name in cell["methods"]:
                ax.axhline(cell["methods"][name]["rmse"]["mean"], color=color, linestyle=style, label=name)
        ax.plot(MU, cell["paper"]["rmse"][MULTI_TASK], "*", color=PUBLISHED, ms=10, label="paper: multi-task SVM")
        ax.plot(MUS[-1], cell["paper"]["rmse"][INDEPENDENT], "x", color=PUBLISHED, label="paper: independent SVMs")
        ax.set(title=f"{cell['noise'].title()} noise, {cell['similarity']} similarity", xlabel="μ", ylabel="RMSE")
        ax.set_xticks(MUS, map(str, MUS))
        ax.minorticks_off()
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Error in the partworths of {cells[0]['people']} people")
    return figure


def plot_additions(unequal: dict[str, Any], clusters: dict[str, Any], largest: list[dict[str, Any]]) -> Figure:
    figure = Figure((13, 4), layout="constrained")
    sizes, groups, times = figure.subplots(1, 3)
    colors = {MULTI_TASK: OURS, INDEPENDENT: "gray", POOLED: "#cc79a7", TUNED: "#009e73", BAYES: RIVAL}
    for name in filter(unequal.__contains__, colors):
        sizes.plot(QUESTIONS, np.mean(unequal[name]["rmse_by_questions"], axis=0), "o-", c=colors[name], label=name)
    sizes.set(title="Unequal task sizes", xscale="log", xlabel="questions that a person answered", ylabel="RMSE")
    sizes.set_xticks(QUESTIONS, map(str, QUESTIONS))
    sizes.minorticks_off()
    sizes.legend(frameon=False, fontsize=8)
    errors = {name: result["rmse"]["mean"] for name, result in clusters.items() if name != LIBLINEAR}
    dot_plot(groups, errors, [BAYES], ".3f")
    groups.set(title="People in two opposite clusters", xlabel="RMSE")
    seconds = {name: np.median([c["methods"][name]["cpu_seconds"] for c in largest]) for name in largest[0]["methods"]}
    times.set(title=f"Time for {largest[0]['people']} people", xscale="log", xlabel="CPU seconds, once compiled")
    dot_plot(times, seconds, [BAYES, LIBLINEAR], ".2g")
    return figure


def experiment(run: Run) -> dict[str, Any]:
    """Multi-task SVMs against independent SVMs and hierarchical Bayes, on simulated conjoint surveys."""
    sizes, n_repeats = ([30], 2) if run.quick else ([30, 100], 10)
    methods, seeds = methods_for(run), np.random.default_rng(run.seed)

    def surveys(people: int, **design: Any) -> list[Dataset]:
        return [mtk.datasets.conjoint(people, seed=int(s), **design) for s in seeds.integers(2**31, size=n_repeats)]

    cells = []
    for people, (noise, similarity) in run.each(product(sizes, CONDITIONS), "conditions"):
        drawn = surveys(people, noise=noise, similarity=similarity)
        paper = {
            measure: dict(zip([MULTI_TASK, INDEPENDENT, BAYES], figures, strict=True))
            for measure, figures in zip(["rmse", "hit_error"], PAPER[people, noise, similarity], strict=True)
        }
        condition = {"people": people, "noise": noise, "similarity": similarity, "paper": paper}
        cells.append({**condition, "rmse_by_mu": rmse_by_mu(drawn), "methods": compare(methods, drawn)})
    for people in sizes:
        run.save(plot_mu([cell for cell in cells if cell["people"] == people]), f"mu-{people}")

    people = sizes[0]
    clustered = {"clustered SVM": partial(cross_validated_svm, partial(clustered_svm, n_people=people))}
    designs = [
        ("unequal_sizes", methods, {"n_questions": np.resize(QUESTIONS, people)}),
        ("two_clusters", clustered | methods, {"n_clusters": 2}),
    ]
    added = {name: compare(used, surveys(people, **design)) for name, used, design in run.each(designs, "additions")}
    run.save(plot_additions(*added.values(), cells[-len(CONDITIONS) :]), "additions")
    return {"repeats": n_repeats, "mus": MUS, "questions": QUESTIONS, "conditions": cells, **added}


if __name__ == "__main__":
    main("conjoint", experiment)
