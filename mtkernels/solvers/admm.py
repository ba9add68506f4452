"""The single loop that fits every loss with every convex structure, given or learned.

Steps (see `splitting`) come in strides, each ending in an Anderson jump. Every second stride is
certified, and ever more rarely the stiffnesses adapt to the data, which costs a factorisation.
"""

from __future__ import annotations

from typing import ClassVar

import jax
import jax.numpy as jnp

from mtkernels._base.linalg import safe_sqrt
from mtkernels._base.pytree import Array, Node, add_scaled, choose
from mtkernels.gram import Gram
from mtkernels.model import Model
from mtkernels.penalties.nonconvex import is_not_convex
from mtkernels.solvers.anderson import Anderson
from mtkernels.solvers.certificate import certify
from mtkernels.solvers.driver import Progress, Solver, Stop
from mtkernels.solvers.problem import Iterate, Problem
from mtkernels.solvers.splitting import Pass, Sides, Splitting, covector, share
from mtkernels.task_matrix import TaskMatrix

_STRIDE, _ROUND = 5, 10
_PATIENCE = 100  # rounds, or half of those so far: the best point can stand for long on a slow problem
# A stiffness changes by at most the first factor; less than the second is not worth a factorisation.
_LARGEST_CHANGE, _SMALLEST_CHANGE = 5.0, 1.5


class Loop(Node):
    point: Sides
    found: Pass
    stiffness: Sides
    mark: tuple[Sides, Sides]  # the primal and the dual when the stiffnesses were last considered
    marked_objective: Array
    due: Array  # the step at which they next are
    changed: Array
    progress: Progress


class ADMM(Solver):
    """Alternates a C-step with a shifted A-step, and reaches the optimum even where the best A is singular."""

    default_steps: ClassVar[int] = 20_000
    steps_per_check: ClassVar[int] = _ROUND

    def check(self, model: Model) -> None:
        for penalty in filter(None, model.penalties):
            if is_not_convex(penalty):
                raise ValueError(f"ADMM cycles under {penalty!r}, which is not convex; leave `solver` out")

    def solve(self, problem: Problem, start: Iterate, stop: Stop) -> Progress:
        return self.resume(problem, Progress.begin(problem, start, stop), stop)

    def resume(self, problem: Problem, progress: Progress, stop: Stop) -> Progress:
        """Go on from the best point so far, if it is not good enough."""
        load = problem.gram.load(problem.gram.y)

        def running(loop: Loop) -> Array:
            return loop.progress.running(stop, jnp.maximum(_PATIENCE, loop.progress.checks // 2))

        def run_until_adapted(loop: Loop) -> Loop:
            splitting = Splitting.of(problem, loop.stiffness, load)
            return jax.lax.while_loop(
                lambda state: running(state[0]) & ~state[0].changed,
                lambda state: _round(splitting, stop, *state),
                (loop.replace(changed=jnp.asarray(False)), Anderson.empty(loop.point, problem.lam.dtype)),
            )[0]

        return jax.lax.while_loop(running, run_until_adapted, self.begin(problem, progress)).progress

    def begin(self, problem: Problem, progress: Progress) -> Loop:
        """The state whose primal and dual point are those of the best so far."""
        gram, start, blocks = problem.gram, progress.best, progress.best.blocks
        size = safe_sqrt(jnp.sum(gram.weight * gram.y**2) / jnp.sum(gram.weight))
        stiffness = Sides(
            jnp.where(start.stiffness > 0, start.stiffness, 1 / jnp.where(size > 0, size, 1)),
            {q: jnp.where(block.stiffness > 0, block.stiffness, 2 * problem.lam) for q, block in blocks.items()},
        )
        # The start may come from another kernel, under which the same coefficients have other values.
        functions = {q: gram.from_coefficients(q, gram.coefficients(block.functions)) for q, block in blocks.items()}
        primal = Sides(start.values, functions)
        dual = Sides(-share(gram) * start.dual, {q: gram.adjoint(q, gram.weight * start.dual) for q in blocks})
        if problem.loss.quadratic and gram.metric_is_weight:
            stiffness, primal, dual = (sides.replace(loss=None) for sides in (stiffness, primal, dual))
        shifted = problem.with_added(
            {q: TaskMatrix(problem.n_tasks, jnp.ones(problem.n_tasks, size.dtype)) for q in blocks}
        )
        found = Pass(primal, dual, blocks, self.blank(shifted).theta, functions)
        due = progress.steps + _ROUND
        return Loop(
            prox_input(found, stiffness),
            found,
            stiffness,
            (primal, dual),
            progress.certificate.objective,
            due,
            jnp.asarray(False),
            progress,
        )


def prox_input(found: Pass, stiffness: Sides) -> Sides:
    """The input at which the proxes give this primal and dual point."""
    return jax.tree.map(lambda primal, dual, scale: primal + dual / scale, found.primal, found.dual, stiffness)


def _round(splitting: Splitting, stop: Stop, loop: Loop, memory: Anderson) -> tuple[Loop, Anderson]:
    steps = jnp.minimum(_ROUND, stop.max_steps - loop.progress.steps)

    def stride(index: Array, state: tuple) -> tuple:
        point, found, memory, _ = state
        length = jnp.minimum(_STRIDE, steps - index * _STRIDE)
        image, found = jax.lax.fori_loop(0, length, lambda _, last: splitting.step(*last), (point, found))
        memory, following = memory.extrapolate(point, image, splitting.covector)
        return following, found, memory, splitting.residual(point, image) if found.blocks else state[3]

    first = loop.point, loop.found, memory, jnp.full_like(splitting.problem.lam, jnp.nan)
    point, found, memory, residual = jax.lax.fori_loop(0, -(-steps // _STRIDE), stride, first)
    iterate = splitting.iterate(found)
    progress = loop.progress.record(iterate, certify(splitting.problem, iterate), steps, residual)
    return adapted(splitting.problem.gram, loop.replace(point=point, found=found, progress=progress)), memory


def adapted(gram: Gram, loop: Loop) -> Loop:
    """Move each stiffness halfway, in logarithms, to the ratio of its dual's travel to its primal's."""
    now, steps = (loop.found.primal, loop.found.dual), loop.progress.steps
    primal, dual = (jax.tree.map(jnp.vdot, moved, covector(gram, moved)) for moved in add_scaled(now, -1, loop.mark))

    def change(stiffness: Array, primal_travel: Array, dual_travel: Array) -> Array:
        ratio = (dual_travel / primal_travel) ** 0.25 / jnp.sqrt(stiffness)
        return jnp.where(jnp.isnan(ratio), 1, jnp.clip(ratio, 1 / _LARGEST_CHANGE, _LARGEST_CHANGE))

    changes, due = jax.tree.map(change, loop.stiffness, primal, dual), steps >= loop.due
    known = loop.progress.certificate
    if changes.loss is not None:
        # A stiffer loss favours the primal. Once that has settled, its stillness would raise ρ without end.
        settled = (steps > 100) & (known.objective - known.bound > 30 * (loop.marked_objective - known.objective))
        changes = changes.replace(loss=jnp.where(settled, jnp.minimum(changes.loss, 1), changes.loss))
    changed = due & jnp.any(jnp.abs(jnp.log(jnp.array(jax.tree.leaves(changes)))) > jnp.log(_SMALLEST_CHANGE))
    stiffness = choose(changed, jax.tree.map(jnp.multiply, loop.stiffness, changes), loop.stiffness)
    return loop.replace(
        point=choose(changed, prox_input(loop.found, stiffness), loop.point),
        stiffness=stiffness,
        mark=choose(due, now, loop.mark),
        marked_objective=jnp.where(due, known.objective, loop.marked_objective),
        due=jnp.where(due, steps + jnp.maximum(_ROUND, steps // 5), loop.due),
        changed=changed,
    )
