"""The command line and the outputs that every experiment shares."""

import argparse
import importlib
import json
import os
import platform
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

Item = TypeVar("Item")


@dataclass
class Run:
    """One run of an experiment. What it could not do is named in its JSON, under "skipped"."""

    name: str
    out: Path
    quick: bool
    seed: int
    skipped: dict[str, str] = field(default_factory=dict)

    def peer(self, name: str) -> ModuleType | None:
        """A module of `experiments.peers`, or None if a package it needs is missing."""
        try:
            return importlib.import_module(f"experiments.peers.{name}")
        except ModuleNotFoundError as error:
            self.skipped[name] = f'{error.name} is not installed: pip install ".[peers]"'
            return None

    def each(self, items: Iterable[Item], label: str) -> Iterable[Item]:
        return tqdm(list(items), desc=label)

    def save(self, figure: Figure, suffix: str = "") -> None:
        figure.savefig(self.out / f"{self.name}{'-' * bool(suffix)}{suffix}.png", dpi=110)


def command_line(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m experiments.{name}", description=description)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the JSON and PNG files")
    parser.add_argument("--quick", action="store_true", help="fewer repeats and smaller sizes")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def main(name: str, experiment: Callable[..., dict[str, Any]], parser: argparse.ArgumentParser | None = None) -> None:
    """Run `experiment(run)` and write what it returns to NAME.json. A parser's own options are passed on."""
    options = vars((parser or command_line(name, experiment.__doc__)).parse_args())
    run = Run(name, options.pop("out"), options.pop("quick"), options.pop("seed"))
    run.out.mkdir(parents=True, exist_ok=True)
    began = time.perf_counter()
    results = experiment(run, **options)
    _write(run, {"seconds": time.perf_counter() - began, **results})


def _write(run: Run, results: dict[str, Any]) -> None:
    machine = {"cores": os.cpu_count(), "python": platform.python_version(), "jax": metadata.version("jax")}
    report = {"quick": run.quick, "seed": run.seed, "machine": machine, "skipped": run.skipped, **results}
    path = run.out / f"{run.name}.json"
    path.write_text(json.dumps(report, indent=1, default=lambda value: np.asarray(value).tolist()) + "\n")
    print(f"Wrote {path}")
