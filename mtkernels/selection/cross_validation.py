"""`cross_validate`: choosing among the points of a grid by held-out predictions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mtkernels._memory import refuse_if_too_large
from mtkernels._precision import precise
from mtkernels._progress import progress
from mtkernels._pytree import form, is_concrete
from mtkernels._warnings import ConvergenceWarning, warn
from mtkernels.data import Data
from mtkernels.fitting.fit import Job, warn_unless_converged
from mtkernels.fitting.predict import predict
from mtkernels.fitting.result import Fit
from mtkernels.fitting.targets import for_loss
from mtkernels.model import Model
from mtkernels.selection.folds import Folds, indexable_inputs
from mtkernels.selection.grid import Grid, Point, fit_each, sharing_work
from mtkernels.selection.leave_one_out import require_closed_form, residuals_of_each
from mtkernels.selection.scores import CrossValidation, Scorer, best_point
from mtkernels.solvers import Solver


def cross_validate(
    model: Callable[..., Model] | Model,
    data: Data,
    /,
    folds: Any = 5,
    *,
    metric: Any = "loss",
    hold_out: str = "rows",
    seed: int = 0,
    tol: Any = None,
    solver: Solver | None = None,
    max_steps: Any = None,
    **parameters: Any,
) -> CrossValidation:
    """Score `model(**point)` at every point of a grid on held-out data, and refit the best on all of it.

    λ is not rescaled for the smaller training sets, and on wide data a fold holds out whole input rows.

    Args:
        model: a function from named parameters to a `Model`, whose form may vary too; or one `Model`.
        folds: a number of folds, drawn within each task and class; a fold id for each row; or "loo",
            exact leave-one-out for the squared loss with a given A.
        metric: "loss" (the model's own, as Σw·loss/Σw), a name from `metrics`, a loss, a function
            `(y, prediction)` to minimise, or a `metrics.Metric`.
        hold_out: with "tasks", `folds` divides tasks in place of rows, and each is predicted as an
            unseen task, from the shared part of the structure.
        seed: decides the folds that are drawn.
        tol, solver, max_steps: as for `fit`. A point that does not converge is never best.
        **parameters: a sequence of values makes an axis, in keyword order; one value is held fixed.

    Returns:
        `scores` shaped like the grid, the `best` parameters, their `fit`, and more.
    """
    options = {"tol": tol, "solver": solver, "max_steps": max_steps}
    grid, models = read_grid(model, data, parameters, ("folds", "metric", "hold_out", "seed", *options))
    return Trial(models, data, folds, metric, hold_out, seed, options).run(models, grid.axes, "cross-validation")


def read_grid(model: Any, data: Data, parameters: dict[str, Any], options: tuple) -> tuple[Grid, dict[Point, Model]]:
    grid = Grid.of((lambda: model) if isinstance(model, Model) and not parameters else model, parameters, options)
    if not (is_concrete(data, parameters) and is_concrete(models := precise(grid.models)(data))):
        raise TypeError(
            "cross-validation runs on the host, and cannot be traced by jit, vmap or grad; "
            "`leave_one_out_error` and `log_evidence` can"
        )
    return grid, models


class Trial:
    """Data, folds and a metric, on which any number of grids can be run and compared."""

    @precise
    def __init__(
        self, models: dict[Point, Model], data: Data, folds: Any, metric: Any, hold_out: str, seed: int, options: dict
    ) -> None:
        loss = next(iter(models.values())).loss
        if any(model.loss.targets != loss.targets for model in models.values()):
            raise ValueError("the grid mixes losses for different kinds of target; cross-validate each kind apart")
        own_loss = isinstance(metric, str) and metric == "loss"
        if own_loss and len({fingerprint(model.loss) for model in models.values()}) > 1:
            raise ValueError(
                "the loss varies over the grid, so its values cannot be compared; "
                'name one metric for all points, such as metric="mse" or metric=losses.Hinge()'
            )
        # Classes are coded once, since a fold may hold only one of them.
        self.data, self.coded, self.options = data, for_loss(data, loss)[0], options
        self.folds = Folds.of(folds, self.coded, hold_out=hold_out, stratify=loss.targets == "classes", seed=seed)
        self.scorer = Scorer(loss if own_loss else metric, self.coded, loss.targets)
        for model in models.values():
            if self.folds.closed_form:
                require_closed_form(model)
            if self.folds.of_tasks and all(A.common is None for A in model.given(data.n_tasks)):
                raise ValueError(
                    'hold_out="tasks" predicts unseen tasks, so the structure needs a shared part, '
                    f"such as Common or SharedMean; got {model.kernel!r}"
                )

    def run(self, models: dict[Point, Model], axes: dict[str, Any], description: str) -> CrossValidation:
        shape, y = tuple(map(len, axes.values())), self.data.y
        refuse_if_too_large(len(models) * y.nbytes, "keeping the held-out predictions", "use a smaller grid")
        predictions = np.full(shape + y.shape, np.nan, y.dtype)
        with progress(len(models) * (1 if self.folds.closed_form else len(self.folds)), description) as advance:
            scores, fit = self._evaluate(models, predictions, advance)
        if (failed := np.isnan(scores)).any():
            warn(
                f"{failed.sum()} of {failed.size} points of the {description} failed and cannot be chosen: a fit did "
                "not converge, or the score is not defined. Raise max_steps, tol or lam, or scale X.",
                ConvergenceWarning,
            )
        return CrossValidation(axes, scores, predictions, self.folds, self.scorer, fit)

    @precise
    def _evaluate(
        self, models: dict[Point, Model], predictions: np.ndarray, advance: Callable
    ) -> tuple[np.ndarray, Fit | None]:
        """Fill in the predictions, and return their scores and the best point's fit."""
        scores, job = np.full(predictions.shape[: -self.data.y.ndim], np.nan), None
        if self.folds.closed_form:
            job = self._leave_one_out(models, predictions, scores, advance)
        else:
            for fold in range(len(self.folds)):
                self._hold_out(fold, models, predictions, advance)
            for point in models:
                scores[point] = self.scorer(predictions[point])
        if np.isnan(scores).all():
            return scores, None
        best = models[best_point(scores, self.scorer.metric)]
        job = job or Job.of(best, self.data, **self.options)
        fit = job.run(best)
        warn_unless_converged(fit, job.stop)
        return scores, fit

    def _hold_out(self, fold: int, models: dict[Point, Model], predictions: np.ndarray, advance: Callable) -> None:
        data, entries = self.coded, self.folds.of_entries(self.coded)
        held = (entries == fold) & self.scorer.observed
        rows = np.flatnonzero(held.reshape(len(held), -1).any(axis=1))
        # Every fold predicts as many rows as the largest, so that all share one compilation.
        padded = np.resize(rows, self.folds.most_rows(data))
        index = data.n_tasks if self.folds.of_tasks else None if data.task is None else data.task[padded]
        X = indexable_inputs(data)[padded]
        for point, fit, job in fit_each(models, data.with_weight(entries != fold), **self.options):
            del job  # or its kernel matrices would live while the next are built
            if fit.converged:
                values = np.asarray(predict(fit, X, index=index))[: len(rows)]
                if data.task is None:
                    values = np.broadcast_to(values.reshape(len(rows), -1), held[rows].shape)[held[rows]]
                predictions[point][held] = values
            advance()

    def _leave_one_out(
        self, models: dict[Point, Model], predictions: np.ndarray, scores: np.ndarray, advance: Callable
    ) -> Job | None:
        """Returns the work done for the best point, which its refit reuses."""
        kept = None
        for points in sharing_work(models):
            job = Job.of(models[points[0]], self.data, **self.options)
            for point, residuals in zip(points, residuals_of_each([models[p] for p in points], job), strict=True):
                predictions[point] = np.where(self.scorer.observed, self.data.y - residuals, np.nan)
                scores[point] = self.scorer(predictions[point])
                advance()
            if not np.isnan(scores).all() and best_point(scores, self.scorer.metric) in points:
                kept = job
            del job
        return kept


def fingerprint(part: Any) -> tuple:
    """Equal for parts of the same form with the same numbers."""
    return form(part), *(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(part))
