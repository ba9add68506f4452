"""Results as pandas data frames, for their `to_frame` methods."""

from typing import Any

import numpy as np

from mtkernels._base.optional import require


def grid_frame(shape: tuple[int, ...], parameters: dict[str, Any], results: dict[str, Any]) -> Any:
    """A row per point of a grid, from arrays whose leading axes have its shape.

    A result named like a parameter gets a trailing underscore.
    """
    columns = parameters | {name + "_" * (name in parameters): values for name, values in results.items()}
    flat = {name: np.reshape(values, (-1, *np.shape(values)[len(shape) :])) for name, values in columns.items()}
    table = {name: values if values.ndim == 1 else list(values) for name, values in flat.items()}
    return require("pandas", "frames").DataFrame(table).infer_objects()
