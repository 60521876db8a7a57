"""The spaces that a log's observations and actions fit, where the user gives none."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._data.trajectories import Leaves, rows_where
from sounder._specs.columns import Column

_MOST_OPTIONS = 32
"""A column of whole numbers that spans more than this is an amount, and not a choice."""


def of_arrays(leaves: Leaves, finals: Leaves | None = None) -> spaces.Space:
    """Return a space for observations, which have `finals`, or for actions. Actions keep to the range seen."""
    if () not in leaves:

        def under(key: Any, arrays: Leaves) -> Leaves:
            return {path[1:]: array for path, array in arrays.items() if path[0] == key}

        keys = dict.fromkeys(path[0] for path in leaves)
        return spaces.Dict(
            {key: of_arrays(under(key, leaves), finals and under(key, finals)) for key in keys}
        )
    steps, shape = leaves[()], leaves[()].shape[1:]
    if finals and (shape or steps.dtype.kind == "f"):
        return spaces.Box(0, 255, shape, np.uint8) if steps.dtype == np.uint8 else _unbounded(shape)
    low, high = steps.min(0), steps.max(0)
    if steps.dtype.kind == "f":
        return spaces.Box(np.asarray(low, np.float32), np.asarray(high, np.float32))
    if finals:
        low, high = min(low, finals[()].min()), max(high, finals[()].max())
    first = np.minimum(np.asarray(low, int), 0)
    return _choices(np.asarray(high, int) - first + 1, first)


def of_observed_columns(columns: Sequence[Column]) -> spaces.Space:
    """Return one Box of all the columns or, if any has categories, a Dict of them."""
    if not any(column["categories"] for column in columns):
        return _unbounded((sum(column["width"] for column in columns),))
    parts = [
        spaces.Discrete(len(column["categories"])) if column["categories"] else _unbounded(_shape(column))
        for column in columns
    ]
    return parts[0] if len(parts) == 1 else _by_name(columns, parts)


def of_action_columns(columns: Sequence[Column], values: Leaves) -> spaces.Space:
    """Return choices, or one Box of amounts, or a Dict if the columns are of both kinds."""
    parts: list[Any] = [_of_action_column(column, values[column["name"]]) for column in columns]
    if all(isinstance(part, spaces.Discrete) for part in parts):
        sizes, first = np.array([(part.n, part.start) for part in parts]).T
        return parts[0] if len(parts) == 1 else _choices(sizes, first)
    if all(isinstance(part, spaces.Box) for part in parts):
        low, high = (np.concatenate([np.ravel(getattr(x, end)) for x in parts]) for end in ("low", "high"))
        dtype = np.int64 if low.dtype.kind == "i" else np.float32
        return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)
    return _by_name(columns, parts)


def with_all_options(space: spaces.Space, options: int) -> spaces.Space:
    """Return a choice among as many options as a mask has, although the log may never have taken some."""
    if not isinstance(space, spaces.Discrete) or space.n >= options:
        return space
    return spaces.Discrete(options, start=0 if 0 <= space.start <= options - space.n else space.start)


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or not rows_where(lambda x: x != np.floor(x), values).any()


def _of_action_column(column: Column, values: np.ndarray) -> spaces.Space:
    if column["categories"]:
        return spaces.Discrete(len(column["categories"]))
    values = values.reshape(len(values), *_shape(column))
    dtype: Any = np.int64 if _is_whole(values) else np.float32
    low, high = np.asarray(values.min(0), dtype), np.asarray(values.max(0), dtype)
    is_few = dtype is np.int64 and column["width"] == 1 and high - low < _MOST_OPTIONS
    if is_few and 2 * len(np.unique(values)) > high - low:
        return spaces.Discrete(int(high - low + 1), start=int(low))
    return spaces.Box(low, high, dtype=dtype)


def _shape(column: Column) -> tuple[int, ...]:
    return () if column["width"] == 1 else (column["width"],)


def _unbounded(shape: tuple[int, ...]) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape)


def _choices(sizes: np.ndarray, first: np.ndarray) -> spaces.Space:
    if sizes.ndim:
        return spaces.MultiDiscrete(sizes, start=first)
    return spaces.Discrete(int(sizes), start=int(first))


def _by_name(columns: Sequence[Column], parts: Sequence[spaces.Space]) -> spaces.Dict:
    return spaces.Dict([(column["name"], part) for column, part in zip(columns, parts, strict=True)])
