"""Finding the parts of a log of steps, whether it is a dict, an object with attributes or a table."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sounder._specs import columns
from sounder._specs.structure import Malformed
from sounder.errors import _nearest

NAMES = {
    "observations": ("observations", "observation", "obs", "states", "state"),
    "next_observations": ("next_observations", "next_observation", "next_obs", "next_states", "next_state"),
    "actions": ("actions", "action", "acts"),
    "rewards": ("rewards", "reward", "rews"),
    "terminations": ("terminations", "termination", "terminated", "terminateds", "terminals", "terminal"),
    "truncations": ("truncations", "truncation", "truncated", "truncateds", "timeouts", "timeout"),
    "dones": ("dones", "done"),
    "episode_starts": ("episode_starts", "episode_start", "is_first"),
    "episodes": ("episodes", "episode", "episode_id", "episode_ids", "episode_index"),
    "masks": ("action_masks", "action_mask", "masks", "mask"),
    "infos": ("infos", "info"),
}
"""The names under which each part is commonly kept."""


class Table(dict[str, Any]):
    """Columns that make up one part, by name. If the user chose them, the agent will know them by those names."""

    is_chosen = False


def is_table(given: Any) -> bool:
    """Return whether this is a data frame, which iterates over its columns and not over its rows."""
    return hasattr(given, "columns") and hasattr(given, "to_numpy")


def is_log(given: Any) -> bool:
    """Return whether this is one log, as opposed to a collection of them."""
    is_record_array = getattr(getattr(given, "dtype", None), "names", None)
    return bool(isinstance(given, Mapping) or is_table(given) or is_record_array or Log(given).has("actions"))


def by_position(given: Any) -> Any:
    """Return a table or one of its columns as an array, since those are indexed by their labels."""
    if isinstance(given, Table):
        arrays = [np.asarray(by_position(column)) for column in given.values()]
        return arrays[0] if len(arrays) == 1 else np.column_stack(arrays)
    if not hasattr(given, "to_numpy"):
        return given
    array = given.to_numpy()
    return array[:, 0] if is_table(given) and array.shape[1] == 1 else array


def names_in(choice: Any) -> list[str] | None:
    """Return the column names that an argument gives, or None if it is something else, such as the values."""
    if isinstance(choice, str):
        return [choice]
    is_list = isinstance(choice, Sequence) or type(choice).__name__ == "Index"
    return list(choice) if is_list and len(choice) and all(isinstance(x, str) for x in choice) else None


class Log:
    """The steps of one or more episodes, in parts that each have an entry for every step.

    `chosen` has, for some parts, the names of their columns or their values.
    """

    def __init__(self, given: Any, chosen: Mapping[str, Any] = {}) -> None:
        self.given, self.chosen = given, chosen
        if is_table(given):
            self.labels = list(given.columns)
        elif isinstance(given, Mapping):
            self.labels = list(given)
        else:
            self.labels = list(getattr(getattr(given, "dtype", None), "names", None) or ())
        self._taken = {columns.plain(name) for each in chosen.values() for name in names_in(each) or ()}
        self._plain = {columns.plain(label): label for label in self.labels}

    def has(self, part: str) -> bool:
        return self.part(part) is not None

    def column(self, name: str) -> Any:
        """Return the column that the user has named."""
        if not self.labels and hasattr(self.given, name):
            return getattr(self.given, name)
        if (label := columns.find(name, self.labels)) is None:
            known = [str(each) for each in self.labels]
            hint = f"Did you mean {near!r}? " if (near := _nearest(name, known)) else ""
            raise Malformed(f"there is no column {name!r}. {hint}The columns are {', '.join(known):.400}")
        return self.given[label]

    def label(self, name: str) -> Any:
        """Return the label of the column that has this name, in any case, or None."""
        return self._plain.get(name)

    def name_of(self, part: str) -> str:
        """Return the name of a part that is one column."""
        if names := names_in(self.chosen.get(part)):
            return names[0]
        return next((str(self._plain[name]) for name in NAMES[part] if name in self._plain), part)

    def part(self, part: str) -> Any:
        """Return a part as it was given, or None. One that is spread over several columns is a `Table`."""
        if part not in self.chosen:
            return self._usual(part)
        if (names := names_in(choice := self.chosen[part])) is None:
            return None if isinstance(choice, bool) else _as_table(choice) if is_table(choice) else choice
        if isinstance(choice, str):
            numbered = None if columns.plain(choice) in self._plain else self._numbered(columns.plain(choice))
            return numbered or self.column(choice)
        if len(set(names)) < len(names):
            raise Malformed(f"{part}= names a column twice")
        table = Table({name: self.column(name) for name in names})
        table.is_chosen = True
        return table

    def _usual(self, part: str) -> Any:
        for name in NAMES[part]:
            if not self.labels:
                found = getattr(self.given, name, None)
            elif name in self._plain:
                found = None if name in self._taken else self.column(name)
            else:
                found = self._numbered(name)
            if found is not None and not callable(found):
                return _as_table(found) if is_table(found) else found
        return None

    def _numbered(self, name: str) -> Table | None:
        """Return columns such as `obs_0` and `obs_1`, in the order of their numbers."""
        free = ((plain, label) for plain, label in self._plain.items() if plain not in self._taken)
        matches = ((_pattern(name).fullmatch(plain), label) for plain, label in free)
        labels = {int(match[1]): label for match, label in matches if match}
        return Table({f"{name}_{n}": self.given[labels[n]] for n in sorted(labels)}) or None


@functools.cache
def _pattern(name: str) -> re.Pattern[str]:
    return re.compile(rf"{re.escape(name)}[_.\[]?(\d+)]?")


def _as_table(frame: Any) -> Table:
    return Table({str(label): frame[label] for label in frame.columns})
