"""The named columns of a table, and where their values go in a space."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from gymnasium import spaces

from sounder._specs import structure
from sounder._specs.structure import Malformed, Path
from sounder._specs.values import as_array

EXACT_ENOUGH = 2.0**20
"""Larger numbers stay in float64, so that an offset can be subtracted before they lose their small changes."""


class Column(TypedDict):
    """Each cell holds `width` numbers, or one of the `categories`, which stands for its place among them."""

    name: str
    width: int
    categories: list[Any] | None


def plain(text: Any) -> str:
    """Return a name or a category without what people vary: its case, its spacing, and a full stop after it."""
    if isinstance(text, float) and text.is_integer():
        text = int(text)
    words = unicodedata.normalize("NFKC", str(text)).replace("\ufeff", "").strip().casefold()
    return re.sub(r"[\s_]+", "_", words.removesuffix("."))


def find(name: Any, labels: Iterable[Any]) -> Any:
    """Return the label that is this name, or else the one that differs from it only in case and spacing, or None."""
    labels = list(labels)
    found = [label for label in labels if label == name] or [x for x in labels if plain(x) == plain(name)]
    if len(found) > 1:
        raise Malformed(f"{len(found)} columns are named {name!r}. Give each a name of its own")
    return found[0] if found else None


def places(space: spaces.Space, columns: Sequence[Column]) -> list[tuple[Path, Any, list[Column]]]:
    """Return each leaf with its columns. Those of a Dict are found by name, and all others are filled in order."""
    by_name, left, result = {column["name"]: column for column in columns}, list(columns), []
    for path, leaf in structure.leaves(space):
        own: list[Column] = []
        if not isinstance(space, spaces.Dict):
            while left and _width(own) < math.prod(leaf.shape or ()):
                own.append(left.pop(0))
        elif (name := find(path[-1], by_name)) is not None:
            own = [by_name[name]]
        result.append((path, leaf, own))
    fit = all(_width(own) == math.prod(leaf.shape or ()) for _, leaf, own in result)
    fit = fit and not any(structure.is_collection(leaf) for _, leaf, _ in result)
    if not fit or (left and not isinstance(space, spaces.Dict)):
        raise Malformed(f"the columns {', '.join(by_name)} do not fit {space}")
    return result


def can_name(space: spaces.Space, columns: Sequence[Column]) -> bool:
    """Return whether the columns fill the space, and a column of categories has one for each of its options."""
    try:
        filled = places(space, columns)
    except Malformed:
        return False
    return all(
        not column["categories"] or len(column["categories"]) == options
        for _, leaf, own in filled
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        for column, options in zip(
            own, np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec), strict=False
        )
    )


def to_leaves(
    space: spaces.Space, columns: Sequence[Column], values: Mapping[str, np.ndarray]
) -> dict[Path, np.ndarray]:
    """Return a `[row, ...]` array for each leaf of the space, from one for each column."""
    result = {}
    for path, leaf, own in places(space, columns):
        parts = [values[column["name"]].reshape(-1, column["width"]) for column in own]
        dtype = np.result_type(*parts)
        is_small = all(max(-float(x.min(initial=0)), float(x.max(initial=0))) < EXACT_ENOUGH for x in parts)
        if leaf.dtype == np.float32:
            dtype = np.dtype(np.float32 if is_small else np.float64)
        joined = np.concatenate(parts, axis=1, dtype=dtype)
        if (first := _first_options(leaf, own)).any():
            joined = joined + first
        result[path] = joined.reshape(len(joined), *leaf.shape or ())
    return result


def to_columns(
    space: spaces.Space, columns: Sequence[Column], leaves: Mapping[Path, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return a `[row, width]` array for each column. This undoes `to_leaves`."""
    result: dict[str, np.ndarray] = {}
    for path, leaf, own in places(space, columns):
        joined = leaves[path].reshape(-1, _width(own))
        if (first := _first_options(leaf, own)).any():
            joined = joined - first
        cuts = np.cumsum([column["width"] for column in own])[:-1]
        result |= dict(zip((column["name"] for column in own), np.split(joined, cuts, axis=1), strict=True))
    return result


def code_of(cell: Any, column: Column) -> int:
    """Return a category's place in its column."""
    known = column["categories"] or []
    for code, category in enumerate(known):
        if plain(category) == plain(cell):
            return code
    raise Malformed(f"{column['name']} is {cell!r}, which is not among {', '.join(map(repr, known))}")


def is_row(given: Any, space: spaces.Space) -> bool:
    """Return whether an observation is in a table's terms: it has names that the space lacks, or it has text."""
    if hasattr(given, "keys"):
        if not (
            isinstance(given, Mapping) and isinstance(space, spaces.Dict) and space.keys() <= given.keys()
        ):
            return True
        return any(isinstance(given[key], str) for key in space.spaces)
    if not isinstance(given, list | tuple | np.ndarray):
        return isinstance(given, str)
    return isinstance(space, spaces.Dict) or any(
        isinstance(cell, str) for cell in np.array(given, object).flat
    )


def is_table(given: Any, space: spaces.Space) -> bool:
    """Return whether a batch of observations is in a table's terms, as `is_row` does for one."""
    if isinstance(given, Mapping) and isinstance(space, spaces.Dict) and space.keys() <= given.keys():
        return any(as_array(given[key]) is None for key in space.spaces)
    return hasattr(given, "keys")


def member_of(row: Any, space: spaces.Space, columns: Sequence[Column]) -> Any:
    """Return a member of the space, from a row that has its cells by name or in the order of the columns."""
    if hasattr(row, "keys"):
        cells = _by_name(row, columns)
    elif len(cells := list(row) if np.iterable(row) and not isinstance(row, str) else [row]) != len(columns):
        raise Malformed(
            f"the row has {len(cells)} cells, and it needs {', '.join(x['name'] for x in columns)}"
        )
    values = {column["name"]: _numbers(cell, column) for cell, column in zip(cells, columns, strict=True)}
    return structure.assemble(space, (leaf[0] for leaf in to_leaves(space, columns, values).values()))


def members_of(table: Any, space: spaces.Space, columns: Sequence[Column]) -> Any:
    """Return a batch of members of the space, from a data frame or a dict of columns."""
    values = {}
    for cells, column in zip(_by_name(table, columns), columns, strict=True):
        array = None if column["categories"] else as_array(cells)
        values[column["name"]] = np.array([_numbers(x, column) for x in cells]) if array is None else array
    return structure.assemble(space, iter(to_leaves(space, columns, values).values()))


def _by_name(given: Any, columns: Sequence[Column]) -> list[Any]:
    names = [column["name"] for column in columns]
    labels = [find(name, given.keys()) for name in names]
    if None in labels:
        raise Malformed(
            f"there is no column {names[labels.index(None)]!r}. The agent needs {', '.join(names)}"
        )
    return [given[label] for label in labels]


def row_of(member: Any, space: spaces.Space, columns: Sequence[Column]) -> dict[str, Any]:
    """Return a member of the space as a cell for each column. This undoes `member_of`."""
    leaves = {path: np.asarray(structure.at(member, path)) for path, _ in structure.leaves(space)}
    values, row = to_columns(space, columns, leaves), {}
    for column in (column for column in columns if column["name"] in values):
        cell = values[column["name"]][0].tolist()
        if column["categories"]:
            cell = [column["categories"][round(cell[0])]]
        row[column["name"]] = cell if column["width"] > 1 else cell[0]
    return row


def legend(column: Column, first: int = 0) -> str:
    """Return a column's name, with the number that stands for each of its categories."""
    numbered = ", ".join(f"{code} {each}" for code, each in enumerate(column["categories"] or (), first))
    return f"{column['name']} ({numbered})" if numbered else column["name"]


def legends(space: spaces.Space, columns: Sequence[Column]) -> str:
    """Return the `legend` of each column, in the order of the space."""
    return ", ".join(
        legend(column, int(_first_options(leaf, own)[_width(own[:n])]))
        for _, leaf, own in places(space, columns)
        for n, column in enumerate(own)
    )


def _numbers(cell: Any, column: Column) -> np.ndarray:
    if column["categories"]:
        return np.array([code_of(cell, column)])
    if (numbers := as_array(cell)) is None or numbers.size != column["width"]:
        wanted = "a number" if column["width"] == 1 else f"{column['width']} numbers"
        raise Malformed(f"{column['name']} is {cell!r:.80}, not {wanted}")
    return numbers


def _width(columns: Sequence[Column]) -> int:
    return sum(column["width"] for column in columns)


def _first_options(leaf: Any, columns: Sequence[Column]) -> np.ndarray:
    """Return what is added to each element: categories count from their space's `start`."""
    is_category = np.repeat([bool(x["categories"]) for x in columns], [x["width"] for x in columns])
    return is_category * np.ravel(getattr(leaf, "start", 0))
