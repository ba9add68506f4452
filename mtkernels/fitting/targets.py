"""Matching the data's targets to what the loss expects."""

from __future__ import annotations

import numpy as np

from mtkernels._base.pytree import Array, is_concrete
from mtkernels.data import Data
from mtkernels.data.inputs import namespace
from mtkernels.data.labels import show
from mtkernels.losses import Loss


def for_loss(data: Data, loss: Loss) -> tuple[Data, Array | None]:
    """The data with two classes as ±1, and the values they had. Traced classes that are not two become NaN."""
    if loss.targets == "choices" and data.layout != "choice":
        raise ValueError(f"{loss!r} needs data built by Data.from_choices")
    if loss.targets != "choices" and data.layout == "choice":
        raise ValueError(f"{loss!r} cannot fit choices: use losses.Choice(), or a classifier on `data.pairwise()`")
    if loss.targets != "classes":
        if data.names.classes is not None:
            raise ValueError(f"y holds text, {data.names.classes!r}, but {loss!r} needs numbers")
        return data, None

    xp = namespace(data.y, data.weight)
    y, observed = (xp.asarray(array) for array in (data.y, data.weight > 0))
    low, high = xp.where(observed, y, np.inf).min(), xp.where(observed, y, -np.inf).max()
    # One class alone is understood only in the usual codings, where its side is known.
    known = (low < high) | (high == 1) | (high == 0) | (high == -1)
    two = (~observed | (y == low) | (y == high)).all() & known
    if is_concrete(two) and (not two or (data.names.classes is not None and len(data.names.classes) == 1)):
        found = np.unique(y[observed])
        labels = found if data.names.classes is None else data.names.classes.array[found.astype(int)]
        raise ValueError(f"{loss!r} needs y to hold two classes; it has {len(found)}: {show(labels.tolist())}")
    pair = xp.where(low < high, xp.stack([low, high]), xp.stack([xp.minimum(low, 0), xp.ones_like(low)]))
    signs = xp.where(two, xp.where(y == pair[1], 1, -1), np.nan)
    return data.replace(y=signs.astype(y.dtype)), pair.astype(y.dtype)
