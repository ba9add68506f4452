"""The multi-task SVM of Evgeniou and Pontil (2004), and the ways to state its two constants.

With f_t = f₀ + g_t over T tasks, and f̄ the mean of the f_t, these regularisers are the same:

    (λ₁/T) Σ‖g_t‖² + λ₂‖f₀‖²
    ρ₁ Σ‖f_t‖² + ρ₂ Σ‖f_t − f̄‖²
    lam · (μ‖f₀‖² + Σ‖g_t‖²),   lam = 1/(2C)

The conversions take numbers or arrays, traced or not.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mtkernels._base import rules
from mtkernels._base.pytree import Array, Condition, as_number, is_concrete
from mtkernels.kernels import Kernel, Linear
from mtkernels.losses import EpsilonInsensitive, Hinge, Loss
from mtkernels.model import Model
from mtkernels.structures import Common, Independent, SharedMean

__all__ = ["classifier", "from_lam", "from_lambdas", "from_rhos", "regressor", "to_lam", "to_lambdas", "to_rhos"]


def classifier(
    mu: Any = 1.0, C: Any = 1.0, *, kernel: Kernel | None = None, shared_kernel: Kernel | None = None
) -> Model:
    """The model that minimises Σ hinge + (μ‖f₀‖² + Σ‖g_t‖²)/2C, for two classes.

    As in the paper there is no bias; `kernel=Linear() + Constant()` gives a regularised one.

    Args:
        mu: a small value makes the tasks alike, and infinity makes them independent SVMs.
        C: the usual SVM constant.
        kernel: `Linear()` by default.
        shared_kernel: another kernel for f₀; by default `kernel`.
    """
    return _model(Hinge(), mu, C, kernel, shared_kernel)


def regressor(
    mu: Any = 1.0,
    C: Any = 1.0,
    epsilon: Any = 0.0,
    *,
    kernel: Kernel | None = None,
    shared_kernel: Kernel | None = None,
) -> Model:
    """As `classifier`, with the loss max(0, |y − f| − `epsilon`)."""
    return _model(EpsilonInsensitive(epsilon), mu, C, kernel, shared_kernel)


def to_lam(C: Any) -> Array:
    """A `Model`'s lam, 1/(2C)."""
    return 0.5 / _checked("C", C)


def from_lam(lam: Any) -> Array:
    """The SVM constant C, 1/(2·lam)."""
    return 0.5 / _checked("lam", lam)


def to_lambdas(mu: Any, C: Any, n_tasks: int) -> tuple[Array, Array]:
    """(λ₁, λ₂) = (T·lam, μ·lam)."""
    lam = to_lam(C)
    return _checked("n_tasks", n_tasks, rules.at_least_one) * lam, _checked_mu(mu) * lam


def from_lambdas(lambda1: Any, lambda2: Any, n_tasks: int) -> tuple[Array, Array]:
    """(μ, C) = (Tλ₂/λ₁, T/2λ₁)."""
    lam = _checked("lambda1", lambda1) / _checked("n_tasks", n_tasks, rules.at_least_one)
    return _checked("lambda2", lambda2, rules.positive_or_infinite) / lam, from_lam(lam)


def to_rhos(mu: Any, C: Any, n_tasks: int) -> tuple[Array, Array]:
    """(ρ₁, ρ₂) = lam·(μ, T)/(T + μ): the `ridge` and `strength` of `structures.Variance`, at lam = 1."""
    lam, ratio = to_lam(C), _checked("n_tasks", n_tasks, rules.at_least_one) / _checked_mu(mu)
    return lam / (1 + ratio), lam * ratio / (1 + ratio)


def from_rhos(rho1: Any, rho2: Any, n_tasks: int) -> tuple[Array, Array]:
    """(μ, C) = (Tρ₁/ρ₂, 1/2(ρ₁ + ρ₂)). With ρ₂ = 0, μ is infinite."""
    rho1, rho2 = _checked("rho1", rho1), _checked("rho2", rho2, rules.non_negative)
    with np.errstate(divide="ignore"):
        return _checked("n_tasks", n_tasks, rules.at_least_one) * rho1 / rho2, from_lam(rho1 + rho2)


def _model(loss: Loss, mu: Any, C: Any, kernel: Kernel | None, shared_kernel: Kernel | None) -> Model:
    for name, given in (("kernel", kernel), ("shared_kernel", shared_kernel)):
        if not isinstance(given, Kernel | None):
            raise TypeError(f"{name} must be a scalar kernel such as `kernels.RBF(1.0)`; got {given!r}")
    own, lam = kernel or Linear(), to_lam(as_number(C, "C", (0,)))
    if shared_kernel is None:
        return Model(own * SharedMean(mu), loss, lam)
    return Model(shared_kernel * Common(mu) + own * Independent(), loss, lam)


def _checked(name: str, value: Any, rule: Callable[[Array], Condition] = rules.positive) -> Array:
    value = as_number(value, name, (0, 1, 2))
    if is_concrete(value):
        holds, requirement = rule(value)
        if not holds:
            raise ValueError(f"{name} must be {requirement}; got {value}")
    return value


def _checked_mu(mu: Any) -> Array:
    return _checked("mu", mu, rules.positive_or_infinite)
