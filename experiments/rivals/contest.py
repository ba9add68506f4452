"""Run methods on the same splits, and score and time them."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.metrics import paired_test
from experiments.rivals import methods
from experiments.rivals.problems import PROBLEMS, Problem, Score, Split
from experiments.runner import Run
from experiments.timing import timed
from experiments.trials import OURS, RIVAL

_DEFAULT = "mtkernels"


def trial(method: methods.Method, splits: Iterable[Split], scores: Mapping[str, Score]) -> dict[str, Any]:
    """The method's scores and CPU seconds on each split, and whatever it warned of."""
    values, seconds = {name: [] for name in scores}, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for train, test in splits:
            prediction, spent = timed(method, train, test)
            seconds.append(round(spent, 3))
            for name, score in scores.items():
                values[name].extend(np.ravel(score.of(test, prediction)))
    return {"scores": values, "cpu_seconds": seconds, "warnings": sorted({str(each.message) for each in caught})}


def summarise(trials: Mapping[str, dict[str, Any]], by_split: bool) -> dict[str, Any]:
    """Each method's mean scores, with a paired test of the default minus it."""

    def describe(method: str, score: str) -> dict[str, Any]:
        ours, theirs = trials[_DEFAULT]["scores"][score], trials[method]["scores"][score]
        summary = {"mean": np.mean(theirs)} | ({"by_split": np.round(theirs, 5)} if by_split else {})
        paired = method != _DEFAULT and len(theirs) > 1
        return summary | ({"default_minus_this": paired_test(ours, theirs)._asdict()} if paired else {})

    return {
        method: {**each, "scores": {score: describe(method, score) for score in each["scores"]}}
        for method, each in trials.items()
    }


def shrunk(split: Split) -> Split:
    """The first 12 tasks, or of wide data 60 training rows."""
    train, test = split
    if train.layout == "wide":
        return train.take(np.linspace(0, len(train.y) - 1, 60).astype(int)), test
    return train.take(train.task < 12), test.take(test.task < 12)


def contest(run: Run, name: str, problem: Problem) -> dict[str, Any]:
    data = problem.load()
    splits = [problem.split(data, i) for i in range(len(data.splits))]
    splits = [shrunk(splits[0])] if run.quick else splits
    entrants = {_DEFAULT: methods.default, **problem.baselines}
    for rival, (module, method) in problem.rivals.items():
        if peer := run.peer(module):
            entrants[rival] = partial(method, peer)
    trials = {who: trial(how, run.each(splits, f"{name}, {who}"), problem.scores) for who, how in entrants.items()}
    results = summarise(trials, by_split=problem.paired_by == "split")
    return {
        "splits": len(splits),
        "split_source": data.split_source,
        "paired_by": problem.paired_by,
        "methods": results,
    }


def typical(seconds: Sequence[float]) -> float:
    """The median after the first split, which compiles; with one split, that one."""
    return float(np.median(seconds[1:] or seconds))


def picture(results: Mapping[str, Any]) -> Figure:
    figure = Figure(figsize=(13, 6), layout="constrained")
    for (name, result), ax in zip(results.items(), figure.subplots(2, len(results) // 2).flat, strict=True):
        metric, score = next(iter(PROBLEMS[name].scores.items()))
        for row, (method, each) in enumerate(result["methods"].items()):
            value = each["scores"][metric]
            color = OURS if method == _DEFAULT else RIVAL if method in PROBLEMS[name].rivals else "grey"
            error = value.get("default_minus_this", {}).get("standard_error")
            ax.errorbar(value["mean"], row, xerr=error, fmt="o", color=color)
            label = f"{value['mean']:#.4g}"
            ax.annotate(label, (value["mean"], row), (0, 6), textcoords="offset points", ha="center", color=color)
        labels = [f"{method}\n{typical(each['cpu_seconds']):.1f} s" for method, each in result["methods"].items()]
        ax.set_yticks(range(len(labels)), labels, fontsize=9)
        ax.axvline(result["methods"][_DEFAULT]["scores"][metric]["mean"], color=OURS, linewidth=0.8, alpha=0.4)
        ax.set(title=name, xlabel=metric, ylim=(len(labels) - 0.5, -0.8))
        ax.margins(x=0.12)
        ax.locator_params(axis="x", nbins=5)
        ax.xaxis.set_inverted(not score.higher_is_better)
    figure.suptitle(
        "Right is better. Bars: standard error of the difference from mtkernels. Times: CPU seconds a split"
    )
    return figure


def experiment(run: Run) -> dict[str, Any]:
    """The default estimators on six real data sets, beside independent and pooled baselines and the rivals."""
    if run.quick:
        run.skipped |= dict.fromkeys(["Computer", "Jura"], "left out by --quick, since each data set compiles anew")
    results = {name: contest(run, name, problem) for name, problem in PROBLEMS.items() if name not in run.skipped}
    run.save(picture(results))
    return results
