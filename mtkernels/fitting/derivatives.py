"""Solving a problem, with derivatives of the solution."""

from mtkernels.solvers.driver import Progress, Solver, Stop
from mtkernels.solvers.problem import Iterate, Problem


def solve(solver: Solver, problem: Problem, start: Iterate, stop: Stop) -> Progress:
    return solver.solve(problem, start, stop)
