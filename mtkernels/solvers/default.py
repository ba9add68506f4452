"""The solver a model gets when the caller names none."""

from mtkernels.model import Model
from mtkernels.solvers.admm import ADMM
from mtkernels.solvers.driver import Solver
from mtkernels.solvers.given import solver_for_given


def default_solver(model: Model) -> Solver:
    return ADMM() if model.learns_structure else solver_for_given(model.loss)
