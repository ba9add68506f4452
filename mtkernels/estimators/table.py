"""From an array or a data frame to a matrix of numbers and a column of task labels."""

from __future__ import annotations

import numbers
from collections import Counter
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
from sklearn.utils import check_array

from mtkernels.data.labels import is_missing, show

# A column's rarer categories are read as one that was not seen.
_MOST_CATEGORIES = 256


@dataclass(frozen=True)
class Table:
    """Columns as arrays, with the positions of those that a data frame declares to be categories."""

    names: list[Any]
    columns: list[np.ndarray]
    categorical: set[int]

    @staticmethod
    def read(X: Any) -> Table:
        if not nw.dependencies.is_into_dataframe(X):
            X = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
            return Table(list(range(X.shape[1])), list(X.T), set())
        frame = nw.from_native(X, eager_only=True)
        if 0 in frame.shape:
            raise ValueError(f"X must have rows and columns; got shape {frame.shape}")
        series = list(frame.iter_columns())
        declared = {i for i, column in enumerate(series) if column.dtype in (nw.String, nw.Categorical, nw.Enum)}
        return Table(frame.columns, [column.to_numpy() for column in series], declared)

    def position(self, column: Any) -> int:
        if column in self.names:
            return self.names.index(column)
        if isinstance(column, numbers.Integral) and -len(self.names) <= int(column) < len(self.names):
            return int(column) % len(self.names)
        raise ValueError(f"task must be the name or position of one of X's columns {show(self.names)}; got {column!r}")


def in_training_order(X: Any, names: list[Any] | None) -> Any:
    """A data frame that has the training columns, with them in that order; anything else as it is."""
    if names is None or not nw.dependencies.is_into_dataframe(X):
        return X
    frame = nw.from_native(X, eager_only=True)
    return (
        frame[:, [frame.columns.index(name) for name in names]].to_native() if set(frame.columns) == set(names) else X
    )


@dataclass(frozen=True)
class Encoding:
    """Numbers stay, times become numbers, and other columns get an indicator for each category."""

    task: int | None
    categories: dict[int, dict[Any, int]]  # by column, the place of each category's indicator

    @staticmethod
    def of(table: Table, task: Any) -> Encoding:
        task, categories = None if task is None else table.position(task), {}
        for i, column in enumerate(table.columns):
            if i != task and (i in table.categorical or _as_numbers(column) is None):
                counts = Counter(_as_categories(column))
                kept = sorted(counts, key=lambda category: (-counts[category], str(category)))[:_MOST_CATEGORIES]
                categories[i] = {category: place for place, category in enumerate(sorted(kept, key=str))}
        return Encoding(task, categories)

    def inputs(self, table: Table) -> np.ndarray:
        blocks = [self._encode(table, i) for i in range(len(table.columns)) if i != self.task]
        return np.column_stack(blocks) if blocks else np.zeros((len(table.columns[0]), 1))

    def _encode(self, table: Table, i: int) -> np.ndarray:
        if places := self.categories.get(i):
            found = np.array([places.get(category, -1) for category in _as_categories(table.columns[i])])
            return (found[:, None] == np.arange(len(places))).astype(float)
        if (values := _as_numbers(table.columns[i])) is None:
            raise ValueError(f"X's column {table.names[i]!r} held numbers in training, and now holds text")
        if not np.isfinite(values).all():
            raise ValueError(f"X has NaN or infinite values in column {table.names[i]!r}; fill or drop them")
        return values


def _as_numbers(column: np.ndarray) -> np.ndarray | None:
    """None if the column holds text that is not numbers."""
    if column.dtype.kind in "mM":
        return (column - np.zeros((), column.dtype)) / np.timedelta64(1, "s")
    try:
        return (np.array(_as_categories(column), object) if column.dtype == object else column).astype(float)
    except ValueError:
        return None


def _as_categories(column: np.ndarray) -> list[Any]:
    return [None if is_missing(value) else value for value in column.tolist()]
