"""Convex penalties × losses × layouts × kernels, and the check that each case gets.

By default every pair of factors meets in some case. Set MTKERNELS_EXHAUSTIVE for the full product.
"""

import itertools
import os

import oracles
import pytest

import mtkernels as mtk
from mtkernels import kernels, losses, penalties, structures


def cubic(a, weight):
    return weight * a**3


PENALTIES = {
    "trace": penalties.Trace(0.7),
    "frobenius": penalties.Frobenius(0.8),
    "schatten": penalties.Schatten(1.5, 0.6),
    "bound": penalties.TraceBound(2.0),
    "clustered": penalties.Clustered(2, 0.5, 0.8, 6.0),
    "sparse": penalties.Trace(0.5) + penalties.OffDiagonalL1(0.1),
    "sum": 0.5 * penalties.SquaredFrobenius(0.6) + penalties.Spectral(cubic, 0.1),
}
LOSSES = {
    "squared": losses.Squared(),
    "huber": losses.Huber(0.3),
    "epsilon": losses.EpsilonInsensitive(0.2),
    "quantile": losses.Quantile(0.7),
    "hinge": losses.Hinge(),
    "logistic": losses.Logistic(),
    "choice": losses.Choice(),
}
LAYOUTS = ("long", "wide", "gaps")
# With five tasks, two features leave A implicit and five make it a dense matrix.
KERNELS = {"thin": (kernels.Linear(), 2), "linear": (kernels.Linear(), 5), "rbf": (kernels.RBF(1.5), 2)}


def design(exhaustive):
    for (i, penalty), (j, loss) in itertools.product(enumerate(PENALTIES), enumerate(LOSSES)):
        # Two orthogonal Latin squares.
        covering = [(LAYOUTS[(i + j) % 3], list(KERNELS)[(i + 2 * j) % 3])]
        pairs = itertools.product(LAYOUTS, KERNELS) if exhaustive else covering
        for layout, kernel in dict.fromkeys(("choices" if loss == "choice" else a, b) for a, b in pairs):
            yield penalty, loss, layout, kernel


def each_case(*loss_names):
    cases = [case for case in design(os.environ.get("MTKERNELS_EXHAUSTIVE")) if case[1] in loss_names]
    return pytest.mark.parametrize("case", cases, ids="-".join)


def check(case):
    """The fit reaches cvxpy's optimum, and its gap bounds the true error wherever it is stopped."""
    penalty, loss, layout, kernel = case
    kernel, d = KERNELS[kernel]
    model = mtk.Model(kernel * structures.Learned(PENALTIES[penalty]), LOSSES[loss], lam=0.3)
    data = oracles.problem(layout, model.loss, d=d)
    optimum = oracles.assert_optimal(mtk.fit(model, data), data, rtol=2e-6).objective
    for max_steps in (1, 2, 5, 12):
        with pytest.warns(mtk.ConvergenceWarning):
            early = mtk.fit(model, data, tol=0, max_steps=max_steps)
        oracles.assert_gap_is_honest(early, optimum)
