"""Optional dependencies, imported on use."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an `ImportError` that says how to install the extra that holds it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs the optional package {module.partition('.')[0]!r}, which could not be imported "
            f'({error}). Run `pip install ".[{extra}]"` in a clone of the mtkernels project.'
        ) from error
