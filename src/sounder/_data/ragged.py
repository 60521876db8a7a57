"""A log's lists and graphs. Their leaf is an array of objects, with one sequence or graph for each row."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._data.trajectories import BadRow, Leaves, count
from sounder._specs import structure
from sounder._specs.interface import Interface
from sounder._specs.lists import Collection, Contents
from sounder._specs.structure import Malformed


def objects(members: Sequence[Any]) -> np.ndarray:
    return np.fromiter(members, object, len(members))


def leaves_of(space: spaces.Space, batch: Any) -> Leaves:
    """Return the leaves of a batch that `ObservationLayout.read` gave."""
    return {
        path: objects(part) if isinstance(part, tuple) else part
        for path, part in structure.flattened(space, batch).items()
    }


def checked(collection: Collection, given: Iterable[Any]) -> np.ndarray:
    """Return copies of the sequences or graphs that a user gave, each in the form of its space."""
    members = []
    for row, member in enumerate(given):
        try:
            contents = collection.contents_of(member)
        except Malformed as error:
            raise BadRow(row, str(error)) from None
        if not all(np.isfinite(array).all() for _, arrays in contents for array in arrays):
            raise BadRow(row, f"{collection.name} holds a number that is not finite")
        members.append(collection.assembled(contents))
    return objects(members)


def count_rows(leaves: Leaves, interface: Interface) -> np.ndarray:
    """Return how many items each of the interface's lists has in each row, as `[row, list]`."""
    counts = np.zeros((count(leaves), len(interface.observations.lists)), np.int64)
    by_name = {tuple(map(str, path)): members for path, members in leaves.items()}
    for collection in interface.observations.collections:
        numbers = [each.number for each in collection.lists]
        for row, member in enumerate(by_name[tuple(map(str, collection.path))]):
            counts[row, numbers] = [items for items, _ in collection.contents_of(member)]
    return counts


def with_room_for(interface: Interface, *tables: Leaves) -> Interface:
    """Return the interface with just enough room for the lists of these observations."""
    if not interface.observations.lists:
        return interface
    return interface.resized(
        np.max([count_rows(each, interface).max(0, initial=1) for each in tables], 0).tolist()
    )


def differ(one: Any, other: Any) -> bool:
    """Return whether two members that `checked` gave are not the same."""
    if isinstance(one, Mapping):
        return any(differ(one[key], other[key]) for key in one)
    if isinstance(one, tuple):
        return len(one) != len(other) or any(map(differ, one, other))
    return one is not None and (np.shape(one) != np.shape(other) or not np.allclose(one, other))


def _to_arrays(collection: Collection, members: np.ndarray) -> dict[str, np.ndarray]:
    """Return each list's counts, and each of its parts with the items of all rows end to end."""
    arrays = {}
    for k, rows in enumerate(zip(*map(collection.contents_of, members), strict=True)):
        arrays[f"{k}/counts"] = np.array([items for items, _ in rows])
        for part, values in enumerate(zip(*(values for items, values in rows if items), strict=True)):
            arrays[f"{k}/{part}"] = np.concatenate(values)
    return arrays


def _from_arrays(collection: Collection, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Undo `_to_arrays`."""
    lists: list[list[Contents]] = []
    for k, each in enumerate(collection.lists):
        counts = arrays[f"{k}/counts"]
        places = range(len(each.leaves) + (each.nodes is not None) if counts.any() else 0)
        parts = [np.split(arrays[f"{k}/{part}"], counts.cumsum()[:-1]) for part in places]
        lists.append([(items, [part[row] for part in parts]) for row, items in enumerate(counts.tolist())])
    return objects([collection.assembled(contents) for contents in zip(*lists, strict=True)])


def stored(space: spaces.Space, leaves: Leaves) -> dict[str, np.ndarray]:
    """Return leaves as arrays of numbers, named by their places."""
    arrays: dict[str, np.ndarray] = {}
    for n, ((path, part), array) in enumerate(zip(structure.leaves(space), leaves.values(), strict=True)):
        if structure.is_collection(part):
            arrays |= {f"{n}/{name}": x for name, x in _to_arrays(Collection(path, part), array).items()}
        else:
            arrays[str(n)] = array
    return arrays


def restored(space: spaces.Space, arrays: Mapping[str, np.ndarray]) -> Leaves:
    """Undo `stored`."""
    leaves = {}
    for n, (path, part) in enumerate(structure.leaves(space)):
        if structure.is_collection(part):
            own = {name.removeprefix(f"{n}/"): x for name, x in arrays.items() if name.startswith(f"{n}/")}
            leaves[path] = _from_arrays(Collection(path, part), own)
        else:
            leaves[path] = arrays[str(n)]
    return leaves
