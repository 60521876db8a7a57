"""What `observe` fills, in Python and in compiled code: its memory's dtype, and the observation that it holds.

An array has at least one axis, and a `Dict` is a record. A list is a record of its `COUNT` and its `ROWS`, in which
each array of an item has one more axis, as long as the capacity.
"""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._config import schema
from sounder._specs.lists import MOST_ITEMS
from sounder._specs.pick import Pick
from sounder.errors import ConfigError

ARRAYS = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
COUNT, ROWS = "(count)", "(rows)"

Path = tuple[str, ...]


def capacities_of(name: str, space: Any, max_items: Any) -> dict[Path, int]:
    """Return the capacity of each list of a class's observation, in the space's order."""
    parts: dict[Path, Any] = (
        {(key,): part for key, part in space.items()} if isinstance(space, spaces.Dict) else {(): space}
    )
    paths = [path for path, part in parts.items() if isinstance(part, spaces.Sequence)]
    if not paths:
        return {}
    by_path: Any = {(key,): x for key, x in max_items.items()} if isinstance(max_items, Mapping) else None
    if max_items is None or (by_path is not None and by_path.keys() != set(paths)):
        raise ConfigError(
            f"{name} has lists, so its `max_items` must say how many items they may have: one number for all, or a "
            f"dict with one for each list's key. It is {max_items!r:.80}."
        )
    given = by_path or dict.fromkeys(paths, max_items)
    capacities = {path: schema.read("max_items", schema.integer(), given[path]) for path in paths}
    if max(capacities.values()) > MOST_ITEMS:
        raise ConfigError(
            f"{name}.max_items is {max_items}, and the most that Sounder takes is {MOST_ITEMS:,}."
        )
    return capacities


def picked_path(pick: Pick, capacities: Mapping[Path, int]) -> Path:
    """Return the path of the list from which a `Pick` chooses."""
    found = [path for path in capacities if pick.path in ((), path)]
    if len(found) != 1:
        cure = f" Write {' or '.join(repr(Pick(*path)) for path in capacities)}." if capacities else ""
        raise ConfigError(f"{pick} does not name one Sequence of the observation.{cure}")
    return found[0]


def out_dtype(space: Any, capacities: Mapping[Path, int]) -> np.dtype:
    """Return the dtype of what `observe` fills."""

    def dtype_of(part: Any, path: Path, lead: tuple[int, ...]) -> np.dtype:
        if isinstance(part, ARRAYS):
            return np.dtype((part.dtype, lead + (part.shape or ()) or (1,)))
        if isinstance(part, spaces.Sequence) and not lead:
            rows = dtype_of(part.feature_space, (), (capacities[path],))
            return np.dtype([(COUNT, np.int64), (ROWS, rows)], align=True)
        if isinstance(part, spaces.Dict) and not path and all(isinstance(key, str) for key in part):
            return np.dtype([(key, dtype_of(each, (key,), lead)) for key, each in part.items()], align=True)
        raise ConfigError(
            "A compiled observation space must be a Box, Discrete, MultiDiscrete or MultiBinary, or a Dict of those "
            f"with text for keys, not {space}. It may also be, or have in its Dict, a Sequence of such a space."
        )

    return dtype_of(space, (), ())


def is_list(dtype: np.dtype) -> bool:
    return dtype.names == (COUNT, ROWS)


def place_of(dtype: np.dtype, path: Path) -> tuple[np.dtype, int]:
    """Return the dtype and the offset in bytes of a part of a record."""
    offset = 0
    for key in path:
        fields: Any = dtype.fields
        dtype, start = fields[key]
        offset += start
    return dtype, offset


def count_in(out: np.ndarray, path: Path) -> int:
    """Return how many items `observe` has given the list at that path."""
    return int((out[path[0]] if path else out)[COUNT])


class _List:
    """A list, as `observe` gets it in Python."""

    def __init__(self, record: np.ndarray, name: str) -> None:
        self._record, self._name = record, name

    def rows(self, count: int) -> Any:
        """Say how many items the list has, and return an array with a row for each. For `Dict` items, one by key."""
        rows, count = self._record[ROWS], operator.index(count)
        arrays = {key: rows[key] for key in rows.dtype.names or ()}
        capacity = len(next(iter(arrays.values()), rows))
        if not 0 <= count <= capacity:
            raise ValueError(
                f"{self._name}.rows is asked for {count} items, but max_items allows 0 to {capacity}."
            )
        self._record[COUNT] = count
        return _Parts({key: array[:count] for key, array in arrays.items()}) if arrays else rows[:count]

    def __getitem__(self, index: Any) -> Any:
        raise TypeError(f"{self._name} is a list. Fill the array that `{self._name}.rows(count)` returns.")

    def __setitem__(self, index: Any, value: Any) -> None:
        self[index]


class _Parts:
    """Arrays and lists by key. As in a record, assigning to a key fills its array."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts = parts

    def __getitem__(self, key: str) -> Any:
        return self._parts[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._parts[key][...] = value


def for_observe(out: np.ndarray) -> Any:
    """Return what `observe` is given in Python to fill that memory."""
    if is_list(out.dtype):
        return _List(out, "out")
    lists = [key for key in out.dtype.names or () if is_list(out.dtype[key])]
    if not lists:
        return out
    parts = {key: out[key] for key in out.dtype.names or ()}
    return _Parts(parts | {key: _List(out[key], f"out[{key!r}]") for key in lists})


def observation_in(out: np.ndarray, space: Any) -> Any:
    """Return the observation that `observe` has written into an array or a record."""
    if isinstance(space, spaces.Sequence):
        rows, count = out[ROWS], int(out[COUNT])
        if not rows.dtype.names:
            items = rows[:count].copy()
            return items if space.stack else _unstacked(items, space.feature_space)
        arrays = {key: rows[key][:count].copy() for key in rows.dtype.names}
        if space.stack:
            return arrays
        parts: Any = space.feature_space
        columns = (_unstacked(array, parts[key]) for key, array in arrays.items())
        return tuple(dict(zip(arrays, item, strict=True)) for item in zip(*columns, strict=True))
    if out.dtype.names:
        return {key: observation_in(out[key].copy(), space[key]) for key in out.dtype.names}
    return out if space.shape else out[0] if isinstance(space, spaces.Discrete) else out.reshape(())


def _unstacked(items: np.ndarray, space: Any) -> tuple[Any, ...]:
    return (
        tuple(items)
        if isinstance(space, spaces.Discrete)
        else tuple(items[n, ...] for n in range(len(items)))
    )
