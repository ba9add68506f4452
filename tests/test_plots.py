import io

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import mtkernels as mtk
from mtkernels import kernels, losses, plots, structures

matplotlib.use("agg")

NAMES = ["$x_{", "$a$", "<b>", "d"]
rng = np.random.default_rng(0)
X = rng.normal(size=(20, 3))
DATA = mtk.Data.from_wide(X, X @ rng.normal(1, 0.5, (3, 4)) + rng.normal(size=(20, 4)), tasks=NAMES)


def model(mu=1.0, lam=1.0):
    return mtk.Model(kernels.Linear() * structures.SharedMean(mu), lam=lam)


@pytest.fixture(scope="module")
def comparison():
    return mtk.compare_sharing(model, DATA, 4, mu=[10, 0.1, 1], lam=[0.1, 3])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def drawn_ticks(ax):
    """The names on the x axis, once they are known to reach the picture as they are written."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(picture := io.StringIO(), format="svg")
    names = [label.get_text() for label in ax.get_xticklabels()]
    assert all(f">{name.replace('<', '&lt;').replace('>', '&gt;')}<" in picture.getvalue() for name in names)
    return names


def test_task_matrix_keeps_the_labels_of_a_data_frame():
    frame = pd.DataFrame(np.eye(4), index=NAMES, columns=NAMES)
    assert drawn_ticks(plots.task_matrix(frame, reorder=False)) == NAMES


def test_task_matrix_shows_blocks_and_names_as_text():
    group = np.array([0, 1, 0, 1])
    A = 2 * (group[:, None] == group) + np.eye(4)
    ax = plt.subplots()[1]
    fit = mtk.fit(mtk.Model(kernels.Linear() * structures.Fixed(A)), DATA)
    assert plots.task_matrix(fit, normalize=False, ax=ax) is ax
    np.testing.assert_allclose(ax.images[0].get_array(), np.kron(np.eye(2), np.full((2, 2), 2)) + np.eye(4), atol=1e-9)
    assert set(drawn_ticks(ax)[:2]) in ({"$x_{", "<b>"}, {"$a$", "d"})


def test_many_tasks_get_few_names():
    assert len(drawn_ticks(plots.task_matrix(np.eye(139) + 1))) <= 24


def test_score_curve_takes_the_best_of_other_axes_and_shows_baselines(comparison):
    ax = plots.score_curve(comparison, "mu")
    lines = {line.get_label(): line for line in ax.lines}
    assert ax.get_xscale() == "log" and list(lines["multi-task"].get_xdata()) == [0.1, 1, 10]
    np.testing.assert_array_equal(lines["multi-task"].get_ydata(), comparison.grid.scores.min(axis=1)[[1, 2, 0]])
    assert all(lines[name].get_ydata()[0] == comparison.scores[name] for name in ("independent", "pooled"))


def test_an_infinite_value_keeps_its_place():
    assert drawn_ticks(plots.score_curve(mtk.cross_validate(model, DATA, 4, mu=[1.0, np.inf]))) == ["1", "inf"]


def test_score_grid_follows_the_axes_asked_for(comparison):
    cv = comparison.grid
    ax = plots.score_grid(cv, x="lam")
    np.testing.assert_array_equal(ax.images[0].get_array(), cv.scores)
    assert (ax.get_xlabel(), ax.get_ylabel(), drawn_ticks(ax)) == ("lam", "mu", ["0.1", "3"])
    assert tuple(ax.lines[0].get_xydata()[0]) == cv.best_index[::-1]
    with pytest.raises(ValueError, match="needs 2 of the grid's parameters"):
        plots.score_grid(comparison.pooled)


def test_task_gains_are_sorted_and_named(comparison):
    ax, gains = plots.task_gains(comparison, "pooled"), comparison.gains["pooled"].by_task
    shown = list(zip((bar.get_height() for bar in ax.patches), drawn_ticks(ax), strict=True))
    assert shown == sorted(zip(gains, NAMES, strict=True), reverse=True)


def test_convergence_needs_and_shows_the_history():
    fit = mtk.fit(model().replace(loss=losses.Huber()), DATA, history=True)
    ax = plots.convergence(fit, label="$x_{")
    ax.figure.canvas.draw()
    assert ax.get_yscale() == "log"
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), fit.history.gap)
    with pytest.raises(ValueError, match="history=True"):
        plots.convergence(fit.replace(history=None))
    ax.set_xscale("log")
    assert len(plots.convergence(fit, ax=ax).lines) == 2


def test_task_matrix_can_keep_the_tasks_in_their_own_order():
    group = np.array([0, 1, 0, 1])
    A = 2.0 * (group[:, None] == group) + np.eye(4)
    np.testing.assert_allclose(plots.task_matrix(A, normalize=False, reorder=False).images[0].get_array(), A)
