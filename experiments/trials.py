"""Methods scored on the same repeats: their means, CPU times and paired tests."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from experiments.metrics import paired_test

OURS, RIVAL, PUBLISHED = "#0072b2", "#d55e00", "black"


def summarize(
    repeats: Sequence[Mapping[str, Mapping[str, Any]]], scores: Sequence[str], against: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Turn each repeat's `{method: {measure: value}}` into `{method: {measure: values}}`.

    Each of `scores` gets its mean, its spread and a paired test of the method minus each one in `against`.
    "cpu_seconds" becomes a median, which leaves out the repeat that compiles.
    """
    table: dict[str, dict[str, Any]] = {method: defaultdict(list) for method in repeats[0]}
    for repeat in repeats:
        for method, measures in repeat.items():
            for measure, value in measures.items():
                table[method][measure].append(value)

    def describe(method: str, score: str) -> dict[str, Any]:
        values = table[method][score]
        others = [other for other in against if other in table and other != method]
        return {
            "mean": np.mean(values),
            "sd": np.std(values, ddof=1),
            "values": np.round(values, 5),
            "minus": {other: paired_test(values, table[other][score])._asdict() for other in others},
        }

    return {
        method: {
            **measures,
            **{score: describe(method, score) for score in scores},
            "cpu_seconds": np.median(measures["cpu_seconds"]),
        }
        for method, measures in table.items()
    }


def dot_plot(ax: Axes, values: Mapping[str, float], rivals: Sequence[str], digits: str) -> None:
    """A labelled dot for each method, from the top down, with the rivals in their own colour."""
    for row, (method, value) in enumerate(values.items()):
        color = RIVAL if method in rivals else OURS
        ax.plot(value, row, "o", color=color)
        label = format(value, digits)
        ax.annotate(label, (value, row), (7, 0), textcoords="offset points", va="center", fontsize=9, color=color)
    ax.set_yticks(range(len(values)), list(values))
    ax.set_ylim(len(values) - 0.5, -0.5)
    ax.margins(x=0.25)
    ax.grid(axis="y", alpha=0.2)
