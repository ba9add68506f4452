"""A progress bar for long calls, where someone is there to see it."""

import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Seconds before the bar appears, so that quick calls print nothing.
_DELAY = 2.0


@contextmanager
def progress(total: int | None, description: str, unit: str = "fit") -> Iterator[Callable[[], object]]:
    """Yields a function to call after each of `total` steps. `MTKERNELS_PROGRESS=0` turns the bar off."""
    watched = type(sys.stderr).__module__.startswith("ipykernel") or (sys.stderr and sys.stderr.isatty())
    if not watched or os.environ.get("MTKERNELS_PROGRESS") == "0" or not importlib.util.find_spec("tqdm"):
        yield lambda: None
        return
    # In a notebook without widgets tqdm warns, and then draws a good text bar.
    with warnings.catch_warnings(action="ignore"):
        from tqdm.auto import tqdm
    with tqdm(total=total, desc=description, unit=unit, delay=_DELAY, leave=False) as bar:
        yield bar.update
