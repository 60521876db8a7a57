"""Finding the parts of a log of steps, whether it is a dict, an object with attributes or a table."""

import ast
import contextlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._specs import structure
from sounder._specs.structure import Malformed
from sounder._specs.values import as_array

_NAMES = {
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


def is_table(given: Any) -> bool:
    """Return whether this is a data frame, which iterates over its columns and not over its rows."""
    return hasattr(given, "columns") and hasattr(given, "to_numpy")


def is_log(given: Any) -> bool:
    """Return whether this is one log, as opposed to a collection of them."""
    return isinstance(given, Mapping) or is_table(given) or Log(given).part("actions") is not None


class Log:
    """The steps of one or more episodes, in parts that each have an entry for every step."""

    def __init__(self, given: Any) -> None:
        self._given = given
        if is_table(given):
            self._keys = _by_plain_name(given.columns)
        elif isinstance(given, Mapping):
            self._keys = _by_plain_name(given)
        else:
            self._keys = _by_plain_name(getattr(getattr(given, "dtype", None), "names", None) or ())

    def part(self, part: str) -> Any:
        """Return a part as it was given, or None. It may be spread over columns such as `obs_0` and `obs_1`."""
        for name in _NAMES[part]:
            found = self._given[self._keys[name]] if name in self._keys else self._numbered(name)
            if found is None and not self._keys:
                found = getattr(self._given, name, None)
            if found is not None and not callable(found):
                return found
        return None

    def members(self, part: str, space: spaces.Space) -> list[Any] | None:
        """Return a member of the space for each step, from a sequence of them or from arrays nested as it is."""
        if (given := self.part(part)) is None:
            return None
        try:
            return members_of(given, space)
        except (TypeError, LookupError):
            raise Malformed(f"`{part}` does not hold a member of {space} for each step") from None

    def numbers(self, part: str) -> np.ndarray | None:
        """Return a part as a flat array of finite numbers."""
        if (given := self.part(part)) is None:
            return None
        if (array := as_array(by_position(given))) is None:
            raise Malformed(f"`{part}` is {given!r:.80}, not numbers")
        for step in np.flatnonzero(~np.isfinite(array)):
            raise Malformed(f"`{part}` is not finite at step {step}")
        return array.ravel()

    def _numbered(self, name: str) -> np.ndarray | None:
        matches = ((re.fullmatch(rf"{name}[_ .\[]?(\d+)]?", plain), key) for plain, key in self._keys.items())
        columns = {int(match[1]): by_position(self._given[key]) for match, key in matches if match}
        return np.column_stack([columns[n] for n in sorted(columns)]) if columns else None


def _by_plain_name(keys: Any) -> dict[str, Any]:
    return {str(key).strip().casefold(): key for key in keys}


def by_position(given: Any) -> Any:
    """Return a table or one of its columns as an array, since those are indexed by their labels."""
    if not hasattr(given, "to_numpy"):
        return given
    array = given.to_numpy()
    return array[:, 0] if is_table(given) and array.shape[1] == 1 else array


def members_of(given: Any, space: Any) -> list[Any]:
    """Return one entry for each step. The columns of a table are the keys of a Dict, or the parts of a Tuple."""
    if is_table(given) and isinstance(space, spaces.Dict) and set(space) <= set(given.columns):
        given = {key: given[key] for key in space}
    elif is_table(given) and isinstance(space, spaces.Tuple) and len(space) == len(given.columns):
        given = tuple(given[column] for column in given.columns)
    if not (isinstance(given, Mapping) or (isinstance(given, tuple) and isinstance(space, spaces.Tuple))):
        return [each if isinstance(space, spaces.Text) else _parsed(each) for each in by_position(given)]
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        raise TypeError
    parts = [list(by_position(structure.at(given, path))) for path, _ in structure.leaves(space)]
    return [structure.assemble(space, iter(leaves)) for leaves in zip(*parts, strict=False)]


def _parsed(cell: Any) -> Any:
    """Return the numbers of a list or an array that was written to a CSV file, and anything else as it is."""
    if isinstance(cell, str) and cell.startswith(("[", "(")):
        with contextlib.suppress(ValueError, SyntaxError):
            spaced = re.sub(r"(?<=[\w.\]])\s+(?=[-\w\[])", ",", cell)  # NumPy prints no commas.
            return ast.literal_eval(spaced)
    return cell
