import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mtkernels import __main__ as demo
from mtkernels import datasets

ROOT = Path(__file__).parents[1]
OPTIONAL = ["sklearn", "narwhals", "pandas", "polars", "matplotlib", "tqdm", "pooch", "rdata", "cvxpy", "IPython"]


def rows(output):
    """The numbers of each row of the tables, by its name."""
    cells = (re.split(r" {2,}", line.strip()) for line in output.splitlines())
    return {name: list(map(float, rest)) for name, *rest in cells if rest and rest[0][0] in "-0123456789"}


def python(code, folder, package=ROOT):
    environment = {**os.environ, "PYTHONPATH": str(package), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    environment.pop("MTKERNELS_DATA", None)
    command = [sys.executable, "-W", "error", "-c", code]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_the_package_imports_nothing_optional(tmp_path):
    assert (
        python(f"import sys, mtkernels; print([name for name in {OPTIONAL} if name in sys.modules])", tmp_path)
        == "[]\n"
    )


def test_the_demo_needs_no_checkout_and_nothing_optional_and_shows_a_gain(tmp_path):
    shutil.copytree(ROOT / "mtkernels", tmp_path / "site" / "mtkernels")
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({OPTIONAL}));"
        "runpy.run_module('mtkernels', run_name='__main__')"
    )
    table = rows(python(code, tmp_path, package=tmp_path / "site"))
    baseline = min(table["independent"][1], table["pooled"][1])
    assert sum(name.startswith("shared mean") for name in table) == 4
    assert table["shared mean, μ = 1"][1] < baseline
    for name in ("Frobenius", "trace", "clustered"):
        assert 0.25 < table[f"learned A, {name}"][1] < baseline  # 0.25 is the noise
    assert all(0 <= gap <= 1e-4 for _, _, gap in table.values())


def test_school_matches_the_exact_optima_of_the_papers_sweep(real_data, capsys):
    demo.sweep_school(datasets.school())
    table = rows(capsys.readouterr().out)
    np.testing.assert_allclose(table["C = 0.1"][:5], [36.89, 36.72, 36.36, 32.96, 14.88], atol=0.1)
    np.testing.assert_allclose(table["C = 1"][:5], [36.04, 36.05, 36.04, 35.88, 31.44], atol=0.1)


def test_school_learns_a_structure_that_beats_the_baselines(real_data, capsys, monkeypatch):
    pupils = datasets.school()
    monkeypatch.setattr(datasets, "school", lambda: replace(pupils, splits=pupils.splits[:1]))
    monkeypatch.setattr(demo, "LEARNED", {"learned A, trace": demo.LEARNED["learned A, trace"]})
    demo.main(["school"])
    table = rows(capsys.readouterr().out)
    assert table["learned A, trace"][0] > max(table["pooled"][0], table["independent"][0], *table["C = 0.1"])


@pytest.mark.parametrize(("contents", "message"), [(None, "download school_b.mat"), (b"damaged", "checksum")])
def test_missing_or_damaged_data_ends_with_advice(tmp_path, monkeypatch, contents, message):
    monkeypatch.setenv("MTKERNELS_DATA", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pooch", None)
    if contents:
        (tmp_path / "school_b.mat").write_bytes(contents)
    with pytest.raises(SystemExit, match=f"School data could not be loaded.*{message}.*MTKERNELS_DATA"):
        demo.main(["school"])


def test_an_unknown_argument_lists_the_choices(capsys):
    with pytest.raises(SystemExit):
        demo.main(["schol"])
    assert "simulated,school" in capsys.readouterr().err
