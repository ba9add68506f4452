"""The single loop that fits every loss with every convex structure, given or learned.

It is ADMM in Douglas–Rachford form. One side is a regularised least-squares solve that holds the
given structures. The other is the loss's prox at `v`, with stiffness ρ, and for each learned part
the shifted A-step at its `point`, with stiffness σ. Both stiffnesses adapt to the data.
"""

from __future__ import annotations

from typing import ClassVar

import jax
import jax.numpy as jnp

from mtkernels._linalg import safe_sqrt
from mtkernels._pytree import Array, Node, choose
from mtkernels.gram.base import Gram, System, Theta
from mtkernels.solvers.blocks import shrink
from mtkernels.solvers.certificate import certify
from mtkernels.solvers.driver import Progress, Solver, Stop
from mtkernels.solvers.problem import Block, Iterate, Problem
from mtkernels.task_matrix import TaskMatrix

_RELAXATION = 1.8
_ROUND = 10  # steps between certificates
_PATIENCE = 50  # rounds
# A stiffness changes by at most the first factor, and by less than the second is not worth a new factorisation.
_LARGEST_CHANGE, _SMALLEST_CHANGE = 5.0, 1.5


class Splitting(Node):
    """The loop's state: each prox's input (`v`, `points`) and output (`z`, `blocks`)."""

    v: Array
    z: Array
    rho: Array
    points: dict[int, Array]
    blocks: dict[int, Block]

    @property
    def force(self) -> Array:
        """The multiplier of the constraint z = f."""
        return self.rho * (self.z - self.v)

    @property
    def multipliers(self) -> dict[int, Array]:
        return {q: block.stiffness * (self.points[q] - block.functions) for q, block in self.blocks.items()}

    def with_stiffness(self, rho: Array, sigmas: dict[int, Array]) -> Splitting:
        """The same primal and dual point under other stiffnesses."""
        blocks = {q: block.replace(stiffness=sigmas[q]) for q, block in self.blocks.items()}
        points = {q: blocks[q].functions + multiplier / sigmas[q] for q, multiplier in self.multipliers.items()}
        return Splitting(self.z - self.force / rho, self.z, rho, points, blocks)


class Solved(Node):
    """The least-squares side's answer: theta under the shifted structures, and each learned part's functions."""

    theta: Theta
    functions: dict[int, Array]


class Epoch(Node):
    """The two halves of a step, for as long as the stiffnesses stay the same."""

    problem: Problem
    shifted: Gram
    system: System
    shifts: dict[int, Array]

    @staticmethod
    def of(problem: Problem, state: Splitting) -> Epoch:
        shifts = {q: 2 * problem.lam / block.stiffness for q, block in state.blocks.items()}
        T = problem.n_tasks
        shifted = problem.with_added({q: TaskMatrix(T, jnp.full(T, shift)) for q, shift in shifts.items()}).gram
        return Epoch(problem, shifted, shifted.factor(state.rho / (2 * problem.lam), repeated=True), shifts)

    def step(self, state: Splitting, constant_load: object) -> tuple[Splitting, Solved]:
        problem, gram = self.problem, self.shifted
        centres = {q: 2 * block.functions - state.points[q] for q, block in state.blocks.items()}
        load = constant_load if _is_least_squares(problem) else gram.load(2 * state.z - state.v)
        theta, values = gram.regress(self.system, load, tuple(map(centres.get, range(len(gram.tasks)))))
        parts = gram.parts(theta)
        functions = {q: centres[q] + self.shifts[q] / gram.tasks[q].own_scale * parts[q].own for q in centres}

        points = {q: state.points[q] + _RELAXATION * (functions[q] - state.blocks[q].functions) for q in centres}
        v = state.v if _is_least_squares(problem) else state.v + _RELAXATION * (values - state.z)
        return proximal(problem, state.replace(v=v, points=points)), Solved(theta, functions)

    def iterate(self, state: Splitting, solved: Solved) -> Iterate:
        """The solution is the blocks' shrunken functions: those rebuilt from the dual point are worse."""
        problem, gram = self.problem, self.problem.gram
        parts = list(self.shifted.parts(solved.theta))
        for q in state.blocks:
            A, own = gram.tasks[q], parts[q].own
            parts[q] = parts[q]._replace(
                own=None if A.diagonal is None else own * A.own_scale / self.shifted.tasks[q].own_scale
            )
        theta = gram.keeping(solved.theta, tuple(parts))
        values = problem.values(theta, {q: block.functions for q, block in state.blocks.items()})
        if _is_least_squares(problem):
            dual = problem.loss.pull(gram.y, problem.values(theta, solved.functions))
        else:
            dual = state.force / jnp.where(_share(gram) > 0, _share(gram), 1)
        return Iterate(theta, state.blocks, values, dual, state.rho)


class _Loop(Node):
    state: Splitting
    mark: Splitting  # the state when the stiffnesses were last considered
    due: Array  # the step at which they next are
    changed: Array
    progress: Progress


class ADMM(Solver):
    """Alternates a C-step with a shifted A-step, and reaches the optimum even where the best A is singular."""

    default_steps: ClassVar[int] = 20_000
    steps_per_check: ClassVar[int] = _ROUND

    def solve(self, problem: Problem, start: Iterate, stop: Stop) -> Progress:
        load = problem.gram.load(problem.gram.y)
        theta = jax.eval_shape(
            lambda state: Epoch.of(problem, state).shifted.represent(state.v), state := resume(problem, start)
        )
        unsolved = Solved(jax.tree.map(jnp.zeros_like, theta), state.points)

        def running(loop: _Loop) -> Array:
            return loop.progress.running(stop, _PATIENCE)

        def run_epoch(loop: _Loop) -> _Loop:
            epoch = Epoch.of(problem, loop.state)

            def run_round(loop: _Loop) -> _Loop:
                steps = jnp.minimum(_ROUND, stop.max_steps - loop.progress.steps)
                state, solved = jax.lax.fori_loop(
                    0, steps, lambda _, last: epoch.step(last[0], load), (loop.state, unsolved)
                )
                point = epoch.iterate(state, solved)
                progress = loop.progress.record(
                    point, certify(problem, point), steps, _residual(problem, state, solved, point)
                )
                return _adapted(problem, loop.replace(state=state, progress=progress))

            unchanged = loop.replace(changed=jnp.asarray(False))
            return jax.lax.while_loop(lambda loop: running(loop) & ~loop.changed, run_round, unchanged)

        first = _Loop(
            state,
            state,
            jnp.asarray(_ROUND, jnp.int32),
            jnp.asarray(False),
            Progress.begin(problem, start, stop),
        )
        return jax.lax.while_loop(running, run_epoch, first).progress


def resume(problem: Problem, start: Iterate) -> Splitting:
    """The state whose primal and dual point are those of `start`."""
    gram = problem.gram
    size = safe_sqrt(jnp.sum(gram.weight * gram.y**2) / jnp.sum(gram.weight))
    rho = jnp.where(start.stiffness > 0, start.stiffness, 1 / jnp.where(size > 0, size, 1))
    rho = jnp.full_like(rho, 2) if _is_least_squares(problem) else rho
    points, blocks = {}, {}
    for q, block in start.blocks.items():
        # The start may come from another kernel, under which the same coefficients have other values.
        functions = gram.from_coefficients(q, gram.coefficients(block.functions))
        sigma = jnp.where(block.stiffness > 0, block.stiffness, 2 * problem.lam)
        blocks[q] = block.replace(functions=functions, stiffness=sigma)
        points[q] = functions + gram.adjoint(q, gram.weight * start.dual) / sigma
    return Splitting(start.values - _share(gram) * start.dual / rho, start.values, rho, points, blocks)


def proximal(problem: Problem, state: Splitting) -> Splitting:
    """Bring `z` and `blocks` up to date with `v` and `points`."""
    gram = problem.gram
    blocks = {q: shrink(F, gram, state.points[q], problem.lam, state.blocks[q]) for q, F in problem.penalties.items()}
    z = state.z if _is_least_squares(problem) else problem.loss.prox(gram.y, state.v, _share(gram) / state.rho)
    return state.replace(z=z, blocks=blocks)


def _is_least_squares(problem: Problem) -> bool:
    """Then ρ = 2 makes the target y at every step, and the loss needs no prox."""
    return problem.loss.quadratic and problem.gram.metric_is_weight


def _share(gram: Gram) -> Array:
    """Each entry's weight over its metric: the part of the weighting that the prox must carry."""
    return 1.0 if gram.metric_is_weight else gram.weight / jnp.where(gram.metric > 0, gram.metric, 1)


def _residual(problem: Problem, state: Splitting, solved: Solved, point: Iterate) -> Array:
    """How far the two sides disagree, relative to the state. It is zero at any stationary point."""
    gram = problem.gram
    apart = sum(
        block.stiffness * gram.squared_norm(solved.functions[q] - block.functions) for q, block in state.blocks.items()
    )
    size = sum(block.stiffness * gram.squared_norm(state.points[q]) for q, block in state.blocks.items())
    if not _is_least_squares(problem):
        apart += state.rho * jnp.sum(gram.metric * (point.values - state.z) ** 2)
        size += state.rho * jnp.sum(gram.metric * state.v**2)
    return safe_sqrt(apart / jnp.where(size > 0, size, 1))


def _adapted(problem: Problem, loop: _Loop) -> _Loop:
    """Move each stiffness towards the ratio of its dual's travel to its primal's, ever more rarely."""
    gram, state, mark, steps = problem.gram, loop.state, loop.mark, loop.progress.steps

    def change(stiffness: Array, dual_travel: Array, primal_travel: Array) -> Array:
        ratio = (dual_travel / primal_travel) ** 0.25 / jnp.sqrt(stiffness)
        return jnp.where(jnp.isnan(ratio), 1, jnp.clip(ratio, 1 / _LARGEST_CHANGE, _LARGEST_CHANGE))

    of_rho = jnp.ones_like(state.rho)
    if not _is_least_squares(problem):
        travel = (jnp.sum(gram.metric * moved**2) for moved in (0.7 * (state.force - mark.force), state.z - mark.z))
        of_rho = change(state.rho, *travel)
    of_sigmas = {
        q: change(
            block.stiffness,
            gram.squared_norm(state.multipliers[q] - mark.multipliers[q]),
            gram.squared_norm(block.functions - mark.blocks[q].functions),
        )
        for q, block in state.blocks.items()
    }
    due = steps >= loop.due
    changed = due & jnp.any(jnp.abs(jnp.log(jnp.stack([of_rho, *of_sigmas.values()]))) > jnp.log(_SMALLEST_CHANGE))
    moved = state.with_stiffness(state.rho * of_rho, {q: state.blocks[q].stiffness * by for q, by in of_sigmas.items()})
    return loop.replace(
        state=choose(changed, moved, state),
        mark=choose(due, state, mark),
        due=jnp.where(due, steps + jnp.maximum(_ROUND, steps // 5), loop.due),
        changed=changed,
    )
