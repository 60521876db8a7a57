"""Which entry of an old space is which of a new one: by key, by bounds where those tell, and otherwise by place."""

import difflib
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._specs import structure, text
from sounder._specs.pick import Pick
from sounder._specs.structure import Path

Element = tuple[int, ...]
_NESTS = spaces.Dict, spaces.Tuple
_OF_ANY_SIZE = spaces.Sequence, spaces.Graph, Pick


def align(old: Sequence[Hashable], new: Sequence[Hashable]) -> tuple[dict[int, int], bool]:
    """Return the new place of each old item that has one, and whether the items leave no doubt of it."""
    if len(old) > len(new):
        places, sure = align(new, old)
        return {before: after for after, before in places.items()}, sure
    starts = (k for k in range(len(new) - len(old) + 1) if new[k : k + len(old)] == old)
    if found := list(itertools.islice(starts, 2)):
        return {n: found[0] + n for n in range(len(old))}, len(found) == 1
    counts, new_counts = Counter(old), Counter(new)
    if counts <= new_counts:
        return _in_order(old, new) or _by_kind(old, new), all(counts[x] == new_counts[x] for x in counts)
    blocks = difflib.SequenceMatcher(None, old, new).get_matching_blocks()
    places = {before + n: after + n for before, after, size in blocks for n in range(size)}
    if len(places) <= max(1, len(old) / 2, sum(a == b for a, b in zip(old, new, strict=False))):
        return {n: n for n in range(len(old))}, len(old) == len(new)
    ends = [(0, 0), *((before + size, after + size) for before, after, size in blocks)]
    for (old_end, new_end), (before, after, _) in zip(ends, blocks, strict=False):
        if before - old_end == after - new_end:  # Only their bounds changed.
            places |= dict(zip(range(old_end, before), range(new_end, after), strict=True))
    return places, False


def _in_order(old: Sequence[Hashable], new: Sequence[Hashable]) -> dict[int, int] | None:
    remaining = iter(enumerate(new))
    places = {n: next((place for place, x in remaining if x == item), -1) for n, item in enumerate(old)}
    return None if -1 in places.values() else places


def _by_kind(old: Sequence[Hashable], new: Sequence[Hashable]) -> dict[int, int]:
    places = defaultdict(list)
    for place, item in reversed(list(enumerate(new))):
        places[item].append(place)
    return {n: places[item].pop() for n, item in enumerate(old)}


class Alignment:
    """Maps the entries of old spaces to those of new ones. Leaves are known by their names.

    `moved` lists the leaves whose entries changed places, and `guessed` those whose bounds left that in doubt.
    """

    def __init__(self) -> None:
        self._leaves: dict[str, tuple[str, list[dict[int, int]]]] = {}
        self.moved: list[str] = []
        self.guessed: list[str] = []

    def add(
        self, root: str, old: spaces.Space, new: spaces.Space, paths: tuple[Path, Path] = ((), ())
    ) -> None:
        """Align two spaces, which lie at these `paths` under the root."""
        if paths[0] != paths[1]:
            self.moved.append(structure.label(root, paths[1]))
        for (old_path, before), (new_path, after) in self._pairs(root, (paths[0], old), (paths[1], new)):
            name, axes = structure.label(root, new_path), _axes(before, after)
            self._leaves[structure.label(root, old_path)] = name, [places for places, _ in axes]
            self._note(name, axes)

    def leaf(self, name: str) -> str | None:
        """Return the new name of an old leaf."""
        return self._leaves[name][0] if name in self._leaves else None

    def entry(self, name: str, element: Element) -> tuple[str, Element] | None:
        """Return the new leaf and index of an old entry."""
        if name not in self._leaves:
            return None
        leaf, axes = self._leaves[name]
        if not axes or any(index not in places for index, places in zip(element, axes, strict=True)):
            return None
        return leaf, tuple(places[index] for index, places in zip(element, axes, strict=True))

    def _note(self, name: str, axes: Sequence[tuple[dict[int, int], bool]]) -> None:
        if any(before != after for places, _ in axes for before, after in places.items()):
            self.moved.append(name)
        elif not all(sure for _, sure in axes):
            self.guessed.append(name)

    def _pairs(self, root: str, *sides: tuple[Path, Any]) -> Iterator[Sequence[tuple[Path, Any]]]:
        (old_path, old), (new_path, new) = sides
        keys: list[tuple[Any, Any]] = []
        if isinstance(old, spaces.Dict) and isinstance(new, spaces.Dict):
            by_name = {str(key): key for key in new}
            keys = [(key, by_name[str(key)]) for key in old if str(key) in by_name]
        elif isinstance(old, spaces.Tuple) and isinstance(new, spaces.Tuple):
            places, sure = align(
                *([str(structure.describe(part, root)) for part in side] for side in (old, new))
            )
            self._note(structure.label(root, new_path), [(places, sure)])
            keys = list(places.items())
        elif isinstance(old, _NESTS) and not isinstance(new, _NESTS):
            yield from ((twin, sides[1]) for twin in _twin(new, *sides[0]))
        elif isinstance(new, _NESTS) and not isinstance(old, _NESTS):
            yield from ((sides[0], twin) for twin in _twin(old, *sides[1]))
        elif structure.is_collection(old) and type(old) is type(new):
            for name in ("feature_space", "node_space", "edge_space"):
                if None not in (items := [getattr(side, name, None) for side in (old, new)]):
                    yield from self._pairs(root, ((*old_path, name), items[0]), ((*new_path, name), items[1]))
        elif not isinstance(old, _NESTS) and not any(isinstance(side, _OF_ANY_SIZE) for side in (old, new)):
            yield sides
        for before, after in keys:
            yield from self._pairs(root, ((*old_path, before), old[before]), ((*new_path, after), new[after]))


def _twin(leaf: spaces.Space, path: Path, nest: spaces.Space) -> list[tuple[Path, Any]]:
    """Return the leaf of the nest that has this very space, if there is one alone or one named "observation"."""
    alike = [(place, part) for place, part in structure.leaves(nest, path) if part == leaf]
    return alike if len(alike) == 1 else [each for each in alike if each[0][-1] == "observation"][:1]


def _limits(leaf: Any) -> np.ndarray:
    """Return `[2, ...]`: the bounds of each entry, or its number of options and the first of them."""
    if isinstance(leaf, spaces.Text):
        return np.zeros((2, text.COLUMNS))
    if isinstance(leaf, spaces.Box):
        return np.stack([leaf.low, leaf.high]).astype(float).reshape(2, *leaf.shape or (1,))
    return np.stack(structure.options(leaf)).reshape(2, *leaf.shape or (1,))


def _axes(old: Any, new: Any) -> list[tuple[dict[int, int], bool]]:
    before, after = _limits(old), _limits(new)
    if before.ndim != after.ndim:
        return []
    if before.shape == after.shape and (not isinstance(old, spaces.Box) or _is_multiple(before, after)):
        return [({n: n for n in range(size)}, True) for size in before.shape[1:]]
    return [align(_slices(before, axis), _slices(after, axis)) for axis in range(1, before.ndim)]


def _is_multiple(before: np.ndarray, after: np.ndarray) -> bool:
    """Return whether all bounds changed by one factor, which could make them look like their neighbours'."""
    telling = np.isfinite(before) & (before != 0)
    ratios = after[telling] / before[telling]
    return bool((before[~telling] == after[~telling]).all() and np.allclose(ratios, ratios[:1]))


def _slices(limits: np.ndarray, axis: int) -> list[Hashable]:
    """Return the limits that occur at each index of an axis."""
    return [
        frozenset(zip(*part.reshape(2, -1).tolist(), strict=True)) for part in np.moveaxis(limits, axis, 0)
    ]
