"""Observations and actions as a rule has them that was written with a table in view: by name, and with text."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._specs import columns
from sounder._specs.interface import Interface


class Category(str):
    """A cell of text. It also stands for its number, which is what a rule for the environment would look for."""

    code: int

    def __eq__(self, other: object) -> bool:
        return columns.plain(self) == columns.plain(other) if isinstance(other, str) else self.code == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __index__(self) -> int:
        return self.code

    def __bool__(self) -> bool:
        return bool(self.code)

    __int__, __hash__ = __index__, str.__hash__


class NamedArray(np.ndarray):
    """A row of numbers, which can also be indexed by the names of its columns."""

    cells: dict[str, Any]

    def __getitem__(self, key: Any) -> Any:
        return self.cells[key] if isinstance(key, str) else np.asarray(self)[key]


def as_row(observation: Any, interface: Interface) -> Any:
    """Return a member of the observation space in the terms of its columns, if it has any."""
    space = interface.observations.space
    if not (named := interface.columns.get("observation")):
        return observation
    cells = columns.row_of(observation, space, named)
    for column in (x for x in named if isinstance(cells.get(x["name"]), str)):
        cell = cells[column["name"]] = Category(cells[column["name"]])
        leaf: Any = space.spaces.get(column["name"]) if isinstance(space, spaces.Dict) else space
        cell.code = columns.code_of(cell, column) + int(np.ravel(getattr(leaf, "start", 0))[0])
    if isinstance(space, spaces.Dict):
        return observation | {
            x["name"]: cells[x["name"]] for x in named if x["categories"] and x["name"] in cells
        }
    if isinstance(space, spaces.Discrete):
        return cells[named[0]["name"]]
    if isinstance(observation, np.ndarray):
        observation = observation.view(NamedArray)
        observation.cells = cells
    return observation


def as_member(action: Any, interface: Interface) -> Any:
    """Return a member of the action space, from one or from cells. Categories that are numbers count as cells."""
    space, named = interface.actions.space, interface.columns.get("action", [])
    are_numbers = any(not isinstance(each, str) for column in named for each in column["categories"] or ())
    is_row = named and (are_numbers or columns.is_row(action, space))
    return columns.member_of(action, space, named) if is_row else action
