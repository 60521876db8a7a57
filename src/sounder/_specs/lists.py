"""Sequences and graphs in a row of features: a count, and then room for so many items."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._specs import structure
from sounder._specs.leaf import Leaf
from sounder._specs.structure import Malformed, Path
from sounder._specs.values import as_array
from sounder.errors import ConfigError

MOST_ITEMS, MOST_EDGES = 4096, 65536
"""A list or a graph's nodes, and a graph's edges, may be at most so many."""
_LEAST_CAPACITY = 4
_HEADROOM = 1.5
_UNREADABLE = (LookupError, TypeError, ValueError, AttributeError)

Contents = tuple[int, list[np.ndarray]]
"""A list's number of items, and an `[item, element]` array for each leaf of an item. Edges end with their links."""


class Outgrown(Exception):
    """The list with this `key` has `count` items, which is more than its capacity."""

    def __init__(self, key: tuple[Any, ...], count: int) -> None:
        super().__init__(key, count)
        self.key, self.count = key, count


@dataclass(frozen=True, eq=False)
class ItemList:
    """A sequence, or a graph's nodes or edges. `number` is its place among the observation's lists.

    Column `count` holds the number of items. From `start` there is room for `capacity` items of `width` columns, which
    is zero beyond the count. `leaves` are an item's parts, with their paths and columns within one item. Edges have the
    number of their `nodes`, and end with two more columns: the places of their source and target.
    """

    path: Path
    number: int
    capacity: int
    count: int
    space: Any
    """The space of one item. It is None for edges that have only their links."""
    stacked: bool
    leaves: tuple[Leaf, ...]
    name: str
    nodes: int | None = None

    @cached_property
    def start(self) -> int:
        return self.count + 1

    @cached_property
    def width(self) -> int:
        return (self.leaves[-1].columns.stop if self.leaves else 0) + (0 if self.nodes is None else 2)

    @cached_property
    def columns(self) -> slice:
        """The columns of all the room for items."""
        return slice(self.start, self.start + self.capacity * self.width)

    @property
    def key(self) -> tuple[Any, ...]:
        """What the same list has in a space whose keys are in another order."""
        return *map(str, self.path), self.nodes is None

    @cached_property
    def most(self) -> int:
        return MOST_ITEMS if self.nodes is None else MOST_EDGES

    @cached_property
    def plain_shape(self) -> tuple[int, ...] | None:
        """The shape of an item, if it is one array that is stored as it is."""
        plain = isinstance(self.space, spaces.Box) and self.leaves[0].offset is None and self.nodes is None
        return self.space.shape if plain and self.space.shape and not self.leaves[0].lacks_offset else None

    def capacity_for(self, count: int) -> int:
        """Return a capacity that holds so many items with room to spare, so that growth is geometric."""
        return min(self.most, max(_LEAST_CAPACITY, int(count * _HEADROOM)))

    def slots(self, rows: np.ndarray) -> np.ndarray:
        """Return a `[..., slot, column]` view of the room for items."""
        return rows[..., self.columns].reshape(*rows.shape[:-1], self.capacity, self.width)

    def contents(self, given: Any) -> Contents:
        """Check the items as an environment gave them, and return their numbers."""
        try:
            count, columns = self._columns_of(given)
        except _UNREADABLE as error:
            raise Malformed(
                f"{self.name} is {given!r:.80}, not a list of items in {self.space} ({error!r})"
            ) from None
        if not count:
            return 0, []
        return count, [
            leaf.flattened(column, (count,)) for leaf, column in zip(self.leaves, columns, strict=True)
        ]

    def require_allowed(self, count: int) -> None:
        if count > self.most:
            raise Malformed(
                f"{self.name} has {count:,} items, and the most that Sounder takes is {self.most:,}"
            )

    def _columns_of(self, given: Any) -> tuple[int, list[Any]]:
        """Return the number of items, and each leaf's values in all of them."""
        if isinstance(given, str):
            raise TypeError("it is text")
        if not len(given):
            return 0, []
        if not isinstance(self.space, spaces.Dict | spaces.Tuple):
            self.require_allowed(len(given))
            return len(given), [given]
        is_tuple = isinstance(self.space, spaces.Tuple)
        named = hasattr(given, "keys") or getattr(getattr(given, "dtype", None), "names", None)
        stacked = self.stacked if is_tuple else named
        if is_tuple and any(len(each) != len(self.space) for each in ([given] if stacked else given)):
            whole = "with stack=True, the list" if stacked else "each item"
            raise ValueError(f"{whole} must be a tuple of {len(self.space)} parts")
        if is_tuple:
            self._require_own_form(given)
        if not stacked:
            self.require_allowed(len(given))
            return len(given), [[structure.at(item, leaf.path) for item in given] for leaf in self.leaves]
        columns = [structure.at(given, leaf.path) for leaf in self.leaves]
        if len(lengths := {len(column) for column in columns}) > 1:
            raise ValueError(f"its parts have different lengths, {sorted(lengths)}")
        self.require_allowed(len(columns[0]))
        return len(columns[0]), columns

    def _require_own_form(self, given: Any) -> None:
        """With as many items as a `Tuple` has parts, the other form would fit too, and be read transposed."""
        if not self.stacked:
            if isinstance(given, tuple) and all(isinstance(each, np.ndarray) for each in given):
                raise ValueError("without stack=True, each item must be a tuple, and not an array")
        elif not isinstance(given, tuple) or any(
            isinstance(each, tuple) and not isinstance(part, spaces.Tuple | spaces.Text)
            for each, part in zip(given, self.space, strict=True)
        ):
            raise ValueError("with stack=True, the list must be a tuple with an array for each part")

    def write(self, contents: Contents, row: np.ndarray) -> None:
        count, values = contents
        items = self.make_room(count, row).reshape(count, self.width)
        for leaf, value in zip(self.leaves, values, strict=False):
            leaf.store(value, items)
        if count and self.nodes is not None:
            items[:, -2:] = values[-1]

    def make_room(self, count: int, row: np.ndarray) -> np.ndarray:
        """Write the count and clear the slots beyond it. Return the columns that are left for the items."""
        if count > self.capacity:
            self.require_allowed(count)
            raise Outgrown(self.key, count)
        stop = self.start + count * self.width
        row[self.count] = count
        row[stop : self.columns.stop] = 0
        return row[self.start : stop]

    def items(self, row: np.ndarray) -> np.ndarray:
        """Return an `[item, column]` view of the items that one row has."""
        return self.slots(row)[: int(row[self.count])]

    def read(self, row: np.ndarray) -> Any:
        """Return a copy of one row's items, in the form that their space gives them."""
        items = self.items(row)
        return self.assembled(len(items), [leaf.read(items) for leaf in self.leaves])

    def assembled(self, count: int, arrays: list[np.ndarray]) -> Any:
        """Return the list whose leaves have these `[item, ...]` arrays."""
        if self.stacked:
            return structure.assemble(self.space, iter(arrays))
        parts = [
            (each, isinstance(leaf.space, spaces.Box)) for leaf, each in zip(self.leaves, arrays, strict=True)
        ]
        return tuple(
            structure.assemble(self.space, (each[n, ...] if is_box else each[n] for each, is_box in parts))
            for n in range(count)
        )

    def first_non_finite(self, row: np.ndarray) -> str | None:
        for leaf in self.leaves:
            values = self.slots(row)[:, leaf.columns]
            if len(bad := np.argwhere(~np.isfinite(values))):
                return f"{leaf.name} holds {values[tuple(bad[0])]} at index {bad[0, 1]} of item {bad[0, 0]}"
        return None


class Collection:
    """A `Sequence` or a `Graph` in an observation. Its `lists` are the sequence, or the nodes and then the edges.

    The first of them has this `number`, and begins at this `column`.
    """

    in_pixels = False

    def __init__(
        self,
        path: Path,
        space: Any,
        number: int = 0,
        column: int = 0,
        capacities: Sequence[int] = (),
        offsets: Mapping[str, list[float]] = {},
    ) -> None:
        self.path, self.space, self.name = path, space, structure.label("observation", path)
        self.is_graph = isinstance(space, spaces.Graph)
        self.lists: list[ItemList] = []
        if self.is_graph:
            kinds = [(".nodes", space.node_space, True, None), (".edges", space.edge_space, True, number)]
        else:
            kinds = [("", space.feature_space, space.stack, None)]
        for own, (suffix, item, stacked, nodes) in enumerate(kinds, number):
            name, capacity = self.name + suffix, capacities[own] if capacities else _LEAST_CAPACITY
            leaves = _leaves_of(item, name, own, offsets)
            self.lists.append(ItemList(path, own, capacity, column, item, stacked, leaves, name, nodes))
            column = self.lists[-1].columns.stop
        self.columns = slice(self.lists[0].count, column)
        self._plain_shape = None if self.is_graph else self.lists[0].plain_shape

    def contents(self, observation: Any) -> list[Contents]:
        """Return what each of its lists has in one observation."""
        return self.contents_of(self._given(observation))

    def contents_of(self, given: Any) -> list[Contents]:
        """Return what each of its lists has in one sequence or graph."""
        if not self.is_graph:
            return [self.lists[0].contents(given)]
        try:
            fields = spaces.GraphInstance._fields
            nodes, edges, links = map(given.get, fields) if isinstance(given, Mapping) else given
            if isinstance(given, np.ndarray) or (isinstance(given, Mapping) and given.keys() - set(fields)):
                raise TypeError
        except (TypeError, ValueError):
            raise Malformed(
                f"{self.name} is {given!r:.80}, not a GraphInstance(nodes, edges, edge_links)"
            ) from None
        node_list, edge_list = self.lists
        found = node_list.contents(() if nodes is None else nodes)
        links = self._links(links, found[0])
        if edge_list.space is None:
            if edges is not None and np.size(edges):
                raise Malformed(f"{edge_list.name} has values, but the graph's edge_space is None")
            return [found, (len(links), [links] if len(links) else [])]
        count, values = edge_list.contents(() if edges is None else edges)
        if count != len(links):
            raise Malformed(f"{self.name} has {count} edges, but {len(links)} edge_links")
        return [found, (count, [*values, links] if count else [])]

    def _links(self, given: Any, nodes: int) -> np.ndarray:
        links = as_array(() if given is None else given)
        if links is not None and not links.size:
            return links.reshape(0, 2)
        if links is None or links.shape[1:] != (2,):
            found = f"is {given!r:.80}" if links is None else f"has shape {links.shape}"
            raise Malformed(f"{self.name}.edge_links {found}, not a row of source and target for each edge")
        self.lists[1].require_allowed(len(links))
        if not (links.min() >= 0 and links.max() < nodes) or (links.dtype.kind == "f" and (links % 1).any()):
            edge = np.flatnonzero(~np.isin(links, np.arange(nodes)).all(1))[0]
            raise Malformed(
                f"{self.name}.edge_links[{edge}] is {links[edge].tolist()}, but the graph has {nodes} nodes, "
                "which are numbered from 0"
            )
        return links

    def _given(self, observation: Any) -> Any:
        try:
            return structure.at(observation, self.path)
        except _UNREADABLE as error:
            raise Malformed(f"{self.name} is missing ({error!r})") from None

    def count(self, observations: Any) -> int:
        """Return how many observations a batch holds."""
        try:
            return len(self._given(observations))
        except TypeError:
            raise Malformed(f"{self.name} is not a batch") from None

    def write(self, observation: Any, rows: np.ndarray) -> None:
        """Store it from one observation, or from a batch that has a sequence or a graph for each row."""
        self._store(self._given(observation), rows)

    def _store(self, given: Any, rows: np.ndarray) -> None:
        if rows.ndim > 1:
            if not hasattr(given, "__len__") or isinstance(given, Mapping) or len(given) != len(rows):
                raise Malformed(f"{self.name} is {given!r:.80}, not one for each of {len(rows)} observations")
            for member, row in zip(given, rows, strict=True):
                self._store(member, row)
        elif (
            type(given) is np.ndarray and given.shape[1:] == self._plain_shape and given.dtype.kind in "biuf"
        ):
            self.lists[0].make_room(len(given), rows)[:] = given.ravel()
        else:
            for each, contents in zip(self.lists, self.contents_of(given), strict=True):
                each.write(contents, rows)

    def read(self, rows: np.ndarray) -> Any:
        """Return a copy of one row's sequence or graph, or a tuple of those of several rows."""
        if rows.ndim > 1:
            return tuple(self.read(row) for row in rows)
        if not self.is_graph:
            return self.lists[0].read(rows)
        nodes, edges = self.lists
        links = edges.items(rows)[:, -2:].astype(np.int64)
        return spaces.GraphInstance(nodes.read(rows), edges.read(rows) if edges.leaves else None, links)

    def copy(self, observation: Any, member: tuple[int, ...] = ()) -> Any:
        """Return its part of an observation, or of that member of a batch, as new arrays with all of their digits."""
        return self.assembled(self.contents_of(structure.at(self._given(observation), member)))

    def assembled(self, found: Sequence[Contents]) -> Any:
        """Return the sequence or the graph that has a copy of these contents."""
        copies = list[Any]()
        for each, (count, values) in zip(self.lists, found, strict=True):
            arrays = [
                np.array(values[k] if count else (), None if count else leaf.space.dtype).reshape(
                    count, *leaf.space.shape
                )
                for k, leaf in enumerate(each.leaves)
            ]
            copies.append(each.assembled(count, arrays) if arrays else None)
        if not self.is_graph:
            return copies[0]
        count, values = found[1]
        links = np.array(values[-1] if count else (), np.int64).reshape(-1, 2)
        return spaces.GraphInstance(copies[0], copies[1], links)

    def offset_keys(self) -> list[str]:
        """Return the key of each part of an item that may need an offset."""
        return [
            _offset_key(each.number, place)
            for each in self.lists
            for place, leaf in enumerate(each.leaves)
            if leaf.may_need_offset
        ]

    def offsets_for(self, observation: Any) -> dict[str, list[float] | None]:
        """Return the offset that the first item of each list suggests for each of its leaves."""
        return {
            _offset_key(each.number, place): leaf.offset_for(value[0])
            for each, (_, values) in zip(self.lists, self.contents(observation), strict=True)
            for place, (leaf, value) in enumerate(zip(each.leaves, values, strict=False))
        }


def _offset_key(number: int, place: int) -> str:
    return f"list {number}/{place}"


def _leaves_of(item: Any, name: str, number: int, offsets: Mapping[str, list[float]]) -> tuple[Leaf, ...]:
    if item is None:
        return ()
    leaves: list[Leaf] = []
    for place, (path, part) in enumerate(structure.leaves(item)):
        start = leaves[-1].columns.stop if leaves else 0
        leaf = Leaf.of(path, part, start, 3, offset := offsets.get(_offset_key(number, place)))
        leaves.append(dataclasses.replace(leaf, root=f"{name}[:]", in_list=True, lacks_offset=offset == []))
        if leaf.image:
            raise ConfigError(
                f"{leaves[-1].name} is shaped like an image, {part.shape}, and Sounder cannot train on lists of "
                "images. In a wrapper, flatten each one or reduce it to a vector."
            )
    if not leaves or not leaves[-1].columns.stop:
        raise ConfigError(f"The items of {name} hold nothing: their space is {item}.")
    return tuple(leaves)
