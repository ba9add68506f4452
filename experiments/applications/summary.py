"""Scores over repeats, as numbers and as curves."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

Scores = dict[str, np.ndarray]
Summary = dict[str, Scores]


def summarise(repeats: Sequence[Scores]) -> Summary:
    """Each method's mean over two or more repeats, and the standard error of its paired difference from the first's."""
    stacked = {method: np.array([scores[method] for scores in repeats]) for method in repeats[0]}
    first = next(iter(stacked.values()))
    return {method: {"mean": s.mean(axis=0), "paired_error": stats.sem(s - first)} for method, s in stacked.items()}


def draw(ax: Axes, labels: Sequence[object], summary: Summary) -> None:
    """A curve for each method over evenly spaced `labels`, in a band of one paired standard error."""
    x = np.arange(len(labels))
    for method, scores in summary.items():
        mean, error = scores["mean"], scores["paired_error"]
        (line,) = ax.plot(x, mean, "o-", markersize=4, label=method)
        ax.fill_between(x, mean - error, mean + error, color=line.get_color(), alpha=0.15, linewidth=0)
    ax.set_xticks(x, [str(label) for label in labels])
    ax.grid(alpha=0.3)
    ax.legend()
