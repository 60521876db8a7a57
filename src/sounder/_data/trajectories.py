"""Logged steps in the environment's own terms and in order, as a `Dataset` keeps them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._specs import structure, text
from sounder._specs.lists import MOST_ITEMS
from sounder._specs.pick import Pick
from sounder._specs.structure import Malformed

Leaves = dict[Any, np.ndarray]
"""A `[row, ...]` array for each leaf of a space, by its path; or for each column of a table, by its name.

That of a list or a graph holds objects, as `ragged` makes them.
"""

AT_ONCE = 2**16
"""So many rows are worked on at a time, so that a long log needs little more memory than its own size."""
_OF_STEPS = ("observations", "actions", "rewards", "masks")


class BadRow(Malformed):
    """A problem with one row of an array. The catcher knows how the user counts rows."""

    def __init__(self, row: Any, problem: str) -> None:
        super().__init__(problem)
        self.row = int(row)


@dataclass(frozen=True)
class Trajectories:
    """Pieces of episodes, end to end. A piece is an unbroken run of steps, so a gap cuts an episode into two."""

    observations: Leaves
    """`[step, ...]`, as are the next three."""
    actions: Leaves
    rewards: np.ndarray | None
    masks: np.ndarray | None
    lengths: np.ndarray
    """`[piece, ...]`, as are the rest."""
    finals: Leaves
    """What the last step led to. Where that is not known, the observation before stands in for it."""
    final_masks: np.ndarray | None
    final_known: np.ndarray
    terminated: np.ndarray
    opens: np.ndarray
    """The piece is the first of its episode that the log holds."""
    begins: np.ndarray
    """The piece's first observation is its episode's first."""
    times: np.ndarray
    """How many steps of its episode came before it, in the log or not; or -1 if that is unknown."""
    spans: np.ndarray
    """How many steps its episode had, with those that are missing from the log."""

    @property
    def steps(self) -> int:
        return int(self.lengths.sum())

    @property
    def firsts(self) -> np.ndarray:
        """The first step of each piece."""
        return self.lengths.cumsum() - self.lengths

    def chunks(self) -> Iterator[tuple[int, "Trajectories"]]:
        """Yield views of a few whole pieces at a time, each after its first step."""
        firsts = np.append(self.firsts, self.steps)
        cuts = [0, *(np.flatnonzero(np.diff(firsts[:-1] // AT_ONCE)) + 1).tolist(), len(self.lengths)]
        for first, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
            steps, pieces = slice(firsts[first], firsts[stop]), slice(first, stop)
            parts = {name: take(x, steps if name in _OF_STEPS else pieces) for name, x in vars(self).items()}
            yield int(firsts[first]), Trajectories(**parts)


def take(part: Any, rows: np.ndarray | slice | None) -> Any:
    """Return these rows of an array or of each leaf. With None for either, the part stays as it is."""
    if part is None or rows is None:
        return part
    return {key: array[rows] for key, array in part.items()} if isinstance(part, dict) else part[rows]


def count(leaves: Leaves) -> int:
    return len(next(iter(leaves.values())))


def joined(parts: list[Trajectories]) -> Trajectories:
    """Return the parts end to end. The list is emptied, so that the memory of each is freed once it is copied."""
    if len(parts) == 1:
        return parts.pop()
    fields = {field.name: [getattr(x, field.name) for x in parts] for field in dataclasses.fields(parts[0])}
    parts.clear()
    whole: dict[str, Any] = {}
    for name, each in fields.items():
        if isinstance(each[0], dict):
            by_key = {key: [leaves[key] for leaves in each] for key in each[0]}
            each.clear()
            whole[name] = {key: _concatenated(arrays) for key, arrays in by_key.items()}
        else:
            whole[name] = None if each[0] is None else _concatenated(each)
    return Trajectories(**whole)


def _concatenated(arrays: list[np.ndarray]) -> np.ndarray:
    stop, dtype = sum(map(len, arrays)), np.result_type(*{array.dtype for array in arrays})
    whole = np.empty((stop, *arrays[0].shape[1:]), dtype)
    while arrays:
        array = arrays.pop()
        whole[stop - len(array) : stop] = array.reshape(len(array), *whole.shape[1:])
        stop -= len(array)
    return whole


def rows_where(test: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Return for each row whether the test holds for any of its elements."""
    found = np.zeros(len(arrays[0]), bool)
    at_once = max(1, 16 * AT_ONCE // max(1, math.prod(arrays[0].shape[1:])))
    for first in range(0, len(found), at_once):
        rows = slice(first, first + at_once)
        if (holds := test(*(array[rows] for array in arrays))).any():
            found[rows] = holds.reshape(len(holds), -1).any(1)
    return found


def not_finite(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return for each row whether it holds NaN or infinity in any of the arrays."""
    found = np.zeros(len(arrays[0]), bool)
    for array in arrays:
        if array.dtype.kind == "f":
            found |= rows_where(lambda x: ~np.isfinite(x), array)
    return found


def fitted(leaves: Leaves, space: spaces.Space, role: str) -> Leaves:
    """Return finite numbers in the shapes of the space's leaves. They may be beyond the bounds of a Box."""
    by_name, result = {tuple(map(str, path)): array for path, array in leaves.items()}, {}
    for path, leaf in structure.leaves(space):
        name = structure.label(role, path)
        if (array := by_name.get(tuple(map(str, path)))) is None:
            held = ", ".join(structure.label(role, each) for each in leaves)
            raise Malformed(f"{name} of {space} is missing: the log has {held}")
        if structure.is_collection(leaf) != (array.dtype == object):
            raise Malformed(f"{name} is a list or a graph only in one of the log and {space}")
        if structure.is_collection(leaf):
            result[path] = array
            continue
        shape = (text.COLUMNS,) if isinstance(leaf, spaces.Text) else leaf.shape
        may_reshape = role == "action" or math.prod(shape) == 1
        if array.shape[1:] != shape and not (may_reshape and math.prod(array.shape[1:]) == math.prod(shape)):
            raise Malformed(f"{name} has shape {array.shape[1:]}, but its space says {shape}")
        array = array.reshape(len(array), *shape)
        is_choice = isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        if isinstance(leaf, Pick):
            array = _as_choices(array, spaces.Discrete(MOST_ITEMS), name)
        elif is_choice or (role == "action" and isinstance(leaf, spaces.MultiBinary)):
            array = _as_choices(array, leaf, name)
        result[path] = array
    return result


def _as_choices(array: np.ndarray, leaf: Any, name: str) -> np.ndarray:
    sizes, first = (each.reshape(leaf.shape) for each in structure.options(leaf))
    outside = rows_where(lambda x: (x < first) | (x >= first + sizes), array)
    if array.dtype.kind == "f":
        outside |= rows_where(lambda x: x != np.floor(x), array)
    for row in np.flatnonzero(outside):
        raise BadRow(row, f"{name} is {array[row].tolist()}, which is not in {leaf}")
    return array if array.dtype.kind in "iu" else array.astype(leaf.dtype)
