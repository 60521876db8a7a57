"""Any observation as two flat rows: float32 `features`, and `pixels` for images that stay uint8."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._specs import structure
from sounder._specs.leaf import Leaf
from sounder._specs.lists import Collection, ItemList
from sounder.errors import ConfigError

_STATE, _IDENTITY = "for the critic", "which agent"
"""What the paths of extra leaves begin with."""


class ObservationLayout:
    """`offsets` has, by a leaf's place among the leaves, what is subtracted from it.

    An empty one is for a part of an item of which none has been seen.

    A policy of a game may have `extras` after its `own` leaves: the `state` for its critic, and then its `identity`,
    which says which of so many `agents` it is playing.

    Sequences and graphs are no leaves, but `collections`. Their `lists` have room for so many `capacities` of items,
    and lie after all leaves but the identity. `parts` has the own leaves and the collections in the space's order.
    """

    def __init__(
        self,
        space: spaces.Space,
        image_axes: int = 3,
        offsets: Mapping[str, list[float]] | None = None,
        state: spaces.Space | None = None,
        agents: int = 0,
        capacities: Sequence[int] = (),
        either_layout: bool = False,
    ) -> None:
        self.space = space
        self.leaves: list[Leaf] = []
        self.features = self.pixels = 0
        self._image_axes, self._offsets, self._either_layout = image_axes, offsets or {}, either_layout
        parts = list(structure.leaves(space))
        central = list(structure.leaves(state, (_STATE,))) if state else []
        if any(structure.is_collection(part) for _, part in central):
            raise ConfigError(
                "A central critic cannot read lists or graphs of other agents. Give the game a state() of fixed "
                "size, or train without a central critic."
            )
        self.own = [self._add(path, part) for path, part in parts if not structure.is_collection(part)]
        self.state = [self._add(path, part) for path, part in central]
        self.collections: list[Collection] = []
        self.lists: list[ItemList] = []
        for path, part in parts:
            if structure.is_collection(part):
                collection = Collection(path, part, len(self.lists), self.features, capacities, self._offsets)
                self.collections.append(collection)
                self.lists += collection.lists
                self.features = self.lists[-1].columns.stop
        self.identity = self._add((_IDENTITY,), spaces.Discrete(agents)) if agents else None
        self.extras = self.leaves[len(self.own) :]
        self.images = [leaf for leaf in self.leaves if leaf.image]
        fixed, collections = iter(self.own), iter(self.collections)
        self.parts: list[Leaf | Collection] = [
            next(collections) if structure.is_collection(part) else next(fixed) for _, part in parts
        ]

    def _add(self, path: structure.Path, space: Any) -> Leaf:
        leaf = Leaf.of(path, space, self.features, self._image_axes, self._offsets.get(str(len(self.leaves))))
        if leaf.in_pixels:
            leaf = replace(leaf, start=self.pixels, either_layout=self._either_layout)
            self.pixels = leaf.columns.stop
        else:
            self.features = leaf.columns.stop
        self.leaves.append(leaf)
        return leaf

    @property
    def capacities(self) -> list[int]:
        return [each.capacity for each in self.lists]

    @property
    def fixed_features(self) -> int:
        """The number of features before the first list."""
        return self.lists[0].count if self.lists else self.features

    @property
    def distinct_features(self) -> int:
        """The number of features, with one item standing for each list."""
        return self.features - sum((each.capacity - 1) * each.width for each in self.lists)

    def distinct_columns(self, width: int) -> np.ndarray:
        """Return, for each column of a row so wide, its place in a row that has room for one item in each list."""
        places = np.arange(width)
        for each in self.lists:
            each.slots(places)[:] = each.slots(places)[0].copy()
            places[each.columns.stop :] -= (each.capacity - 1) * each.width
        return places

    def summary(self, rows: np.ndarray) -> np.ndarray:
        """Return rows with the mean item in place of each list, so that neither capacity nor order shows in them."""
        parts, done = [], 0
        for each in self.lists:
            counts = np.maximum(rows[..., each.count, None], 1)
            items = each.slots(rows)[
                ..., : int(counts.max(initial=1)), : each.leaves[-1].columns.stop if each.leaves else 0
            ]
            parts += [rows[..., done : each.start], items.sum(-2) / counts]
            done = each.columns.stop
        return np.concatenate([*parts, rows[..., done:]], axis=-1) if parts else rows

    def packed(self, row: np.ndarray) -> np.ndarray:
        """Return a row without the room that its lists leave empty, so that it is the same under any capacities."""
        parts, done = [], 0
        for each in self.lists:
            parts += [row[done : each.start], each.items(row).ravel()]
            done = each.columns.stop
        return np.concatenate([*parts, row[done:]]) if parts else row

    def largest(self, rows: np.ndarray) -> list[int]:
        """Return the most items that each list has in any of these rows."""
        return [int(rows[..., each.count].max(initial=0)) for each in self.lists]

    def narrowed_to(self, space: spaces.Dict) -> "ObservationLayout":
        """Return a layout that writes only the keys of that space, into the same columns."""
        narrow = copy.copy(self)
        narrow.space, narrow.parts = space, [part for part in self.parts if part.path[0] in space.spaces]
        narrow.own = [leaf for leaf in self.own if leaf in narrow.parts]
        narrow.collections = [each for each in self.collections if each in narrow.parts]
        narrow.leaves = narrow.own + self.extras
        return narrow

    def offsets_for(self, examples: Sequence[Any]) -> dict[str, list[float]]:
        """Return the first values that are so large that float32 would lose small changes in them.

        They are those of the first observation or, for a list, of the first in which it has items.
        """
        found = {
            str(place): leaf.offset_for(leaf.numbers(examples[0], ())) for place, leaf in enumerate(self.own)
        }
        for collection in self.collections:
            for observation in reversed(examples):
                found |= collection.offsets_for(observation)
        unknown = (key for each in self.collections for key in each.offset_keys() if key not in found)
        return {key: offset for key, offset in found.items() if offset} | {key: [] for key in unknown}

    def write(self, observation: Any, features: np.ndarray, pixels: np.ndarray) -> None:
        """Store one observation in two rows, or a batch of them in two matrices.

        A list that has more items than room raises `Outgrown`.
        """
        for leaf in self.own:
            leaf.write(observation, pixels if leaf.in_pixels else features)
        for collection in self.collections:
            collection.write(observation, features)

    def write_state(self, state: Mapping[str, Any], features: np.ndarray, pixels: np.ndarray) -> None:
        """Among the observations of all agents, that of an absent one is None, and is stored as zeros."""
        for leaf in self.state:
            rows, (_, key, *place) = pixels if leaf.in_pixels else features, leaf.path
            if isinstance(state[key], list) and place and state[key][place[0]] is None:
                rows[leaf.columns] = 0
            else:
                leaf.write({_STATE: state}, rows)

    def read(self, features: np.ndarray, pixels: np.ndarray) -> Any:
        """A copy of stored observations, nested as the space is. A batch has a tuple for each list or graph."""
        return structure.assemble(
            self.space, (part.read(pixels if part.in_pixels else features) for part in self.parts)
        )

    def moved(self, rows: np.ndarray, to: "ObservationLayout") -> np.ndarray:
        """Return `[..., column]` rows as a layout with other capacities has them. Later columns are kept at the end.

        New room is filled with zeros, and items beyond a smaller capacity are dropped.
        """
        new = np.zeros((*rows.shape[:-1], rows.shape[-1] + to.features - self.features), rows.dtype)
        source = target = 0
        for before, after in zip(self.lists, to.lists, strict=True):
            kept = before.start - source + min(before.capacity, after.capacity) * before.width
            new[..., target : target + kept] = rows[..., source : source + kept]
            source, target = before.columns.stop, after.columns.stop
        new[..., target:] = rows[..., source:]
        return new

    def first_non_finite(self, features: np.ndarray) -> str | None:
        for leaf in self.leaves:
            if not leaf.in_pixels and len(bad := np.flatnonzero(~np.isfinite(features[leaf.columns]))):
                return f"{leaf.name} holds {features[leaf.columns][bad[0]]} at index {bad[0]}"
        return next(filter(None, (each.first_non_finite(features) for each in self.lists)), None)
