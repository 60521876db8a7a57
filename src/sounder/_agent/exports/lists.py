"""Lists in an export: a count and an array for each part of an item, in place of a row's room for them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sounder._agent.exports.plain import filled, scaled_within
from sounder._agent.exports.ports import Port, input_port, leaf_port, port_name
from sounder._agent.policy import Policy
from sounder._compiler.operations.elementwise import equal, where
from sounder._compiler.operations.lists import indices, item_count, items, padded
from sounder._compiler.operations.movement import columns, join, take, transpose
from sounder._compiler.operations.reductions import spread
from sounder._compiler.operations.sources import constant
from sounder._compiler.sizes import size_of
from sounder._compiler.values import Operation, Value
from sounder._config import schema
from sounder._kernels.sampling import GREEDY
from sounder._models.examples import with_counts
from sounder._specs.leaf import Leaf
from sounder._specs.lists import ItemList
from sounder.errors import ConfigError

_A_FEW = 3
_CAPACITY, _EDGES_A_NODE = 128, 8
"""The room that C has unless it is told, or unless the agent has met more."""


@dataclass(frozen=True, eq=False)
class ListPorts:
    """The inputs of one list: its `count`, a port for each of an item's `leaves` and, for edges, their `links`."""

    layout: ItemList
    key: str
    """What the user calls the list. It is empty for an observation that is one sequence."""
    count: Port
    leaves: tuple[Port, ...]
    links: Port | None
    refused: tuple[int, ...]
    """The counts at which the user's module gives no action, such as 0."""

    @property
    def size(self) -> Any:
        return size_of(self.layout.number)

    @property
    def arrays(self) -> tuple[Port, ...]:
        return (*self.leaves, self.links) if self.links else self.leaves

    def planes(self) -> Value:
        """Return the items as a row stores them, but as `[column, item]`."""
        planes = [transpose(port.value, self.size, port.elements) for port in self.arrays if port.elements]
        leaves = [pair for pair in zip(self.layout.leaves, self.leaves, strict=True) if pair[1].elements]
        for place, (leaf, port) in enumerate(leaves):
            if leaf.one_hot:
                planes[place] = self._one_hot(leaf, port, planes[place])
        return join(*planes)

    def _one_hot(self, leaf: Leaf, port: Port, planes: Value) -> Value:
        sizes, first = leaf.options
        options = np.concatenate([*map(np.arange, sizes)]) + (0 if port.conversion else first.repeat(sizes))
        choices = take(planes, constant(np.arange(len(sizes)).repeat(sizes)), self.size)
        return equal(choices, spread(constant(options), self.size))


def present(count: Port, size: Any) -> Value:
    """Return 1 for each item of a padded list that is there, and 0 for the rest."""
    return indices(0, (size, 1)) < count.value


def _refused_counts(policy: Policy, items: ItemList) -> tuple[int, ...]:
    """Return which of the counts 0 and 1 leave the user's module without an action, as a mean or a deviation may."""
    architecture, refused = policy.architecture, []
    layout = architecture.interface.observations
    for count in (0, 1) if architecture.own else ():
        counts = np.minimum(layout.capacities, _A_FEW)
        counts[items.number] = count
        batch = policy.network.blank_batch(1, 1)
        (row,) = with_counts(layout, architecture.example_rows(1), counts[None])
        batch.features[0, 0, : layout.features], batch.pixels[0, 0] = np.split(row, [layout.features])
        batch.starts[0] = batch.valid[:] = True
        if architecture.interface.masks:
            batch.masks[0] = architecture.interface.actions.present(batch.features[0])
        env_actions = np.empty((1, architecture.interface.actions.continuous), np.float32)
        if policy.runner().act(batch, 0, np.zeros(1, np.uint64), GREEDY, env_actions) >= 0:
            refused.append(count)
    return tuple(refused)


def list_ports(policy: Policy) -> dict[int, ListPorts]:
    """Return the inputs of the lists that the policy sees, by their numbers."""
    found: dict[int, ListPorts] = {}
    graphs = {each.nodes for each in policy.architecture.interface.observations.lists}
    for each in policy.architecture.visible_lists:
        number, size, links = each.number, size_of(each.number), None
        path = each.path + (("nodes",) if number in graphs else () if each.nodes is None else ("edges",))
        count = input_port(port_name("count", path), np.int64, (), f"count {number}")
        leaves = (
            leaf_port(port_name("observation", path), leaf, f"{number}/{place}", size, count)
            for place, leaf in enumerate(each.leaves)
        )
        if each.nodes is not None:
            name, nodes = port_name("observation", (*each.path, "edge_links")), found[each.nodes].count
            links = input_port(name, np.int64, (2,), f"links {number}", size, count=count, nodes=nodes)
        refused = _refused_counts(policy, each)
        found[number] = ListPorts(each, ".".join(map(str, path)), count, tuple(leaves), links, refused)
    return found


def readers(lists: Mapping[int, ListPorts]) -> dict[Operation, Callable[..., Value]]:
    """Return the rules by which a graph reads lists from these inputs. Any other list is empty.

    A `Pick` chooses by its scores before they are padded, so the padded ones are left out.
    """

    def read_count(table: Value, column: int, number: int, capacity: int) -> Value:
        return lists[number].count.value if number in lists else filled(1)

    def read_items(
        table: Value,
        mean: Value,
        scale: Value,
        limit: Value,
        count: Value,
        offset: int,
        stride: int,
        size: Any,
    ) -> Value:
        ports, width = next((each for each in lists.values() if each.count.value is count), None), mean.width
        if ports is None:
            return filled(width)
        planes = columns(ports.planes(), (offset - ports.layout.start) * size, width * size)
        mean, scale = (take(row, indices(0, (size, 0)), width) for row in (mean, scale))
        x = scaled_within(transpose(planes, width, size), mean, scale, limit)
        return where(spread(present(ports.count, size), width), x, 0)

    return {item_count: read_count, items: read_items, padded: lambda x, count, run, runs: filled(run * runs)}


def capacities_for(lists: Sequence[ListPorts], given: Any) -> dict[int, int]:
    """Return C's room for each list, by its number, from None, a number of items or nodes, or a dict by key."""
    by_key = dict(given) if isinstance(given, Mapping) else {}
    if given is not None and not lists:
        raise ConfigError("capacity is for an agent that observes lists or graphs, and this one does not.")
    if unknown := by_key.keys() - {each.key for each in lists}:
        keys = ", ".join(repr(each.key) for each in lists)
        cure = f"The agent's are {keys}" if lists[0].key else "The agent has one list, so give one number"
        raise ConfigError(f"capacity names no list {unknown.pop()!r}. {cure}.")
    capacities: dict[int, int] = {}
    for each in lists:
        layout = each.layout
        if layout.nodes is None:
            wanted = max(_CAPACITY, layout.capacity) if given is None or isinstance(given, Mapping) else given
        else:
            wanted = min(layout.most, max(_EDGES_A_NODE * capacities[layout.nodes], layout.capacity))
        capacities[layout.number] = schema.read("capacity", schema.integer(), by_key.get(each.key, wanted))
        if capacities[layout.number] > layout.most:
            raise ConfigError(f"capacity may be at most {layout.most:,} for {layout.name}, not {given}.")
    return capacities
