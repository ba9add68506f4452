"""From an array or a data frame to a matrix of numbers and a column of task labels."""

from __future__ import annotations

import datetime
import numbers
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
from sklearn.utils import check_array

from mtkernels.data.labels import is_missing, show

# A column's rarer categories are read as one that was not seen.
_MOST_CATEGORIES = 256
# More categories than this with one row each are names or free text, and are read the same way.
_MOST_SINGLES = 16
_EPOCH = datetime.datetime(1970, 1, 1)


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
    """The training columns of a data frame, in their order; anything else as it is."""
    if names is None or not nw.dependencies.is_into_dataframe(X):
        return X
    frame = nw.from_native(X, eager_only=True)
    if missing := [name for name in names if name not in frame.columns]:
        raise ValueError(f"X lacks the columns {show(missing)}, which it had in training")
    return frame[:, [frame.columns.index(name) for name in names]].to_native()


@dataclass(frozen=True)
class Encoding:
    """Numbers stay, times become numbers, and other columns get an indicator for each category."""

    task: int | None
    categories: dict[int, dict[Any, int]]  # by column, the place of each category's indicator

    @staticmethod
    def of(table: Table, task: Any) -> Encoding:
        task, categories = None if task is None else table.position(task), {}
        for i, column in enumerate(table.columns):
            if i != task and (i in table.categorical or _is_yes_no_unknown(column) or _as_numbers(column) is None):
                categories[i] = {category: place for place, category in enumerate(_common(_as_categories(column)))}
        return Encoding(task, categories)

    def inputs(self, table: Table) -> np.ndarray:
        blocks = [self._encode(table, i) for i in range(len(table.columns)) if i != self.task]
        return np.column_stack(blocks) if any(block.size for block in blocks) else np.zeros((len(table.columns[0]), 1))

    def _encode(self, table: Table, i: int) -> np.ndarray:
        if (places := self.categories.get(i)) is not None:
            found = np.array([places.get(category, -1) for category in _as_categories(table.columns[i])])
            return (found[:, None] == np.arange(len(places))).astype(float)
        if (values := _as_numbers(table.columns[i])) is None:
            raise ValueError(f"X's column {table.names[i]!r} held numbers in training, and now holds text")
        if not np.isfinite(values).all():
            raise ValueError(f"X has NaN or infinite values in column {table.names[i]!r}; fill or drop them")
        return values


def _common(values: list[Any]) -> list[Any]:
    """The categories that get an indicator."""
    counts = Counter(values)
    least = 2 if list(counts.values()).count(1) > _MOST_SINGLES else 1
    ranked = sorted(counts, key=lambda category: (-counts[category], str(category)))[:_MOST_CATEGORIES]
    return sorted((category for category in ranked if counts[category] >= least), key=str)


def _is_yes_no_unknown(column: np.ndarray) -> bool:
    return column.dtype == object and set(map(type, _as_categories(column))) == {bool, type(None)}


def _as_numbers(column: np.ndarray) -> np.ndarray | None:
    """None if the column holds text that is not numbers, or other labels."""
    if column.dtype.kind in "mM":
        return (column - np.zeros((), column.dtype)) / np.timedelta64(1, "s")
    if column.dtype.kind == "c":
        raise ValueError("Complex data not supported in X")
    if column.dtype == object:
        column = np.fromiter(map(_in_seconds, _as_categories(column)), object)
    try:
        return column.astype(float)
    except ValueError:
        return None
    except TypeError:
        if all(isinstance(value, Hashable) for value in column):
            return None
        raise


def _in_seconds(value: Any) -> Any:
    """A time as the number that NumPy's times get; anything else as it is."""
    value = getattr(value, "start_time", value)  # of a pandas period
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(_EPOCH, value)
    if isinstance(value, datetime.datetime):
        return value.timestamp() if value.tzinfo else (value - _EPOCH).total_seconds()
    if isinstance(value, datetime.date):
        value -= _EPOCH.date()
    return value.total_seconds() if isinstance(value, datetime.timedelta) else value


def _as_categories(column: np.ndarray) -> list[Any]:
    return [None if is_missing(value) else value for value in column.tolist()]
