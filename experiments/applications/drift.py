"""Drifting tasks learned online, one row at a time. The stream is simulated."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy import signal

import mtkernels as mtk
from experiments.applications.summary import Scores, draw, summarise
from experiments.runner import Run
from mtkernels import kernels, streams, structures

_TASKS, _FEATURES, _NOISE = 10, 5, 0.5
_PERIODS, _TUNING_PERIODS = 12, 3


class Rows(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    task: np.ndarray


def simulate(n_rows: int, seed: int) -> Rows:
    """Rows of random tasks in time order. A task's weights are a shared part plus its own, of 0.6 times the size.

    Both parts wander, keeping a correlation of 1/e over 2,000 rows. Two thirds of the way in, the shared part
    changes sign.
    """
    random, keep = np.random.default_rng(seed), np.exp(-1 / 2000)
    shocks = random.normal(size=(n_rows, 1 + _TASKS, _FEATURES)) / _FEATURES**0.5
    shocks[1:] *= (1 - keep**2) ** 0.5
    parts = signal.lfilter([1], [1, -keep], shocks, axis=0)
    parts[2 * n_rows // 3 :, 0] *= -1
    X, task = random.normal(size=(n_rows, _FEATURES)), random.integers(_TASKS, size=n_rows)
    weights = parts[:, 0] + 0.6 * parts[np.arange(n_rows), 1 + task]
    return Rows(X, np.sum(X * weights, axis=1) + _NOISE * random.normal(size=n_rows), task)


@jax.jit
def _forecasts(start: streams.Stream, rows: Rows) -> jax.Array:
    def step(stream: streams.Stream, row: Rows) -> tuple[streams.Stream, jax.Array]:
        return streams.update(stream, row.X, row.y, index=row.task), streams.predict(stream, row.X, index=row.task)

    return jax.lax.scan(step, start, rows)[1]


def period_errors(rows: Rows, tasks: structures.Structure, lam: float, forgetting: float) -> np.ndarray:
    """The mean squared error in each period, with every row forecast from those before it."""
    model = mtk.Model(kernels.Linear() * tasks, lam=lam)
    with jax.enable_x64(True):
        start = streams.init(model, tasks=range(_TASKS), n_columns=_FEATURES, forgetting=forgetting)
        return np.mean((np.asarray(_forecasts(start, rows)) - rows.y).reshape(_PERIODS, -1) ** 2, axis=1)


def compare(rows: Rows) -> Scores:
    """Each method's errors by period, under the settings that did best in the first periods."""
    shared, rates = [structures.SharedMean(mu) for mu in (0.1, 0.3, 1)], (0.8, 0.9, 0.95, 0.98)
    methods = {
        "shared mean, forgetting": (shared, rates),
        "pooled, forgetting": ([structures.Common()], (0.5, 0.65, *rates)),
        "independent, forgetting": ([structures.Independent()], rates),
        "shared mean, no forgetting": (shared, (1.0,)),
    }
    scores = {}
    for name, (choices, forgetting) in methods.items():
        tried = [period_errors(rows, *point) for point in itertools.product(choices, (0.3, 1, 3, 10), forgetting)]
        scores[name] = min(tried, key=lambda errors: errors[:_TUNING_PERIODS].mean())
    return scores


def experiment(run: Run) -> dict[str, Any]:
    n_rows = 1200 if run.quick else 3600
    seeds = run.each(range(run.seed, run.seed + (2 if run.quick else 5)), "drift")
    repeats = [compare(simulate(n_rows, seed)) for seed in seeds]
    summary = summarise([{name: errors[_TUNING_PERIODS:] for name, errors in each.items()} for each in repeats])
    overall = summarise([{name: errors[_TUNING_PERIODS:].mean() for name, errors in each.items()} for each in repeats])
    ends = np.arange(_TUNING_PERIODS + 1, _PERIODS + 1) * n_rows // _PERIODS

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    ax = figure.subplots()
    ax.axhline(_NOISE**2, color="grey", linestyle=":", label="noise")
    ax.axvline(2 * _PERIODS / 3 - _TUNING_PERIODS - 0.5, color="grey", linestyle="--", label="the shared part flips")
    draw(ax, ends, summary)
    ax.set(title="Simulated drifting tasks", xlabel="rows seen", ylabel="mean squared error of the next row")
    ax.set_ylim(bottom=0)
    run.save(figure, "drift")
    return {"noise_variance": _NOISE**2, "mse": overall, "period_ends": ends, "mse_by_period": summary}
