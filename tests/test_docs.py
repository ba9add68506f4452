"""The code in the README, the docs and the notebooks runs, and their links lead somewhere."""

import json
import re
import runpy
import sys
import warnings
from pathlib import Path
from types import ModuleType

import jax
import matplotlib.pyplot as plt
import pytest

import mtkernels as mtk

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "experiments" / "notebooks").glob("*.ipynb"))
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name(path):
    return path.relative_to(ROOT).as_posix()


def cells(notebook):
    return json.loads(notebook.read_text("utf-8"))["cells"]


def as_markdown(path):
    if path.suffix == ".md":
        return path.read_text("utf-8")
    forms = {"code": "```python\n{}\n```", "markdown": "{}"}
    return "\n\n".join(forms[cell["cell_type"]].format("".join(cell["source"])) for cell in cells(path))


def code_blocks(path):
    """Each block, after enough blank lines for a traceback to give the page's line numbers."""
    text = as_markdown(path)
    return [
        "\n" * text.count("\n", 0, block.start(2)) + block[2] for block in FENCE.finditer(text) if block[1] == "python"
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", as_markdown(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def fresh_script(tmp_path, monkeypatch):
    """The namespace of a script run in an empty folder, without real data. What it sets is undone afterwards."""
    script = ModuleType("documentation")
    monkeypatch.setitem(sys.modules, script.__name__, script)  # dataclasses and pickle look classes up there
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MTKERNELS_DATA", raising=False)
    plt.switch_backend("agg")
    x64 = jax.config.jax_enable_x64
    with warnings.catch_warnings():
        yield vars(script)
    jax.config.update("jax_enable_x64", x64)
    plt.close("all")


@pytest.mark.parametrize("path", [path for path in PAGES + NOTEBOOKS if code_blocks(path)], ids=name)
def test_code_runs(path, fresh_script):
    for block in code_blocks(path):
        exec(compile(block, str(path), "exec"), fresh_script)


@pytest.mark.parametrize("path", PAGES + NOTEBOOKS, ids=name)
def test_relative_links_lead_somewhere(path):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", as_markdown(path)))
    broken = []
    for link in re.findall(r"\[[^\]]*\]\((?!\w+:)([^)\s]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_notebooks_store_no_output():
    assert len(NOTEBOOKS) >= 3
    assert not [name(path) for path in NOTEBOOKS for cell in cells(path) if cell.get("outputs")]


def test_the_reference_builds_and_covers_the_public_names():
    reference = runpy.run_path(str(ROOT / "docs" / "build_api.py"))["reference"]()
    for module in (mtk, mtk.kernels, mtk.structures, mtk.penalties, mtk.losses):
        for public in module.__all__:
            assert f"### `{public}`" in reference or f"## mtkernels.{public}\n" in reference
    assert "### `load`\n\n`load(path, *, custom=())`" in reference
