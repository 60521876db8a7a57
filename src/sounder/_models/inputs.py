"""What a network reads from a batch: normalised observations, episode starts, masks and its own memory."""

import math
from dataclasses import dataclass

from sounder._compiler.operations.lists import indices, item_count, items, size_for
from sounder._compiler.operations.movement import columns, join
from sounder._compiler.operations.rows import load, observe, recall
from sounder._compiler.operations.sources import NOTHING, argument, constant
from sounder._compiler.values import Value
from sounder._specs.interface import Interface
from sounder._specs.leaf import Leaf
from sounder._specs.lists import ItemList


def masks(interface: Interface) -> Value:
    return load("masks", interface.actions.logits if interface.masks else 0, of_bytes=True)


@dataclass(frozen=True)
class ListInput:
    """A list, padded with zeros to its `size`. `values` has each item's columns in turn.

    Edges have `links` too: the places of their sources among the nodes, and of their targets.
    """

    values: Value
    present: Value
    count: Value
    size: int
    links: tuple[Value, ...]


class Inputs:
    """`features` counts the columns of that table, feedback included, and `state` those of the memory."""

    def __init__(self, interface: Interface, features: int, state: int) -> None:
        self._features, self._pixels = features, interface.observations.pixels
        self.starts = load("starts", of_bytes=True)
        self._states, self._recalled = argument("states", state), 0
        self._next_states: list[Value] = []

    def read(self, span: slice, in_pixels: bool = False, planes: int = 1) -> Value:
        if not (width := span.stop - span.start):
            return NOTHING
        table = argument("pixels", self._pixels, True) if in_pixels else argument("features", self._features)
        scaling = self._scaling(span.start + self._features * in_pixels, width)
        return observe(table, *scaling, span.start, planes, in_pixels)

    def items(self, of: ItemList) -> ListInput:
        count = item_count(argument("features", self._features), of.count, of.number, of.capacity)
        size, width = size_for(count), of.width - (0 if of.nodes is None else 2)
        values = items(*self._scaling(of.start, width), count, of.start, of.width) if width else NOTHING
        unscaled = constant(0), constant(1), constant(math.inf)
        links = tuple(
            items(*unscaled, count, of.start + column, of.width) for column in range(width, of.width)
        )
        return ListInput(values, indices(0, (size, 1)) < count, count, size, links)

    def _scaling(self, first: int, width: int) -> tuple[Value, Value, Value]:
        mean, scale = (
            columns(argument(name, self._features + self._pixels), first, width) for name in ("mean", "scale")
        )
        return mean, scale, argument("limit", 1)

    def leaf(self, leaf: Leaf) -> Value:
        """An image has its channels last."""
        planes = leaf.image[0] if leaf.image and not leaf.channels_last else 1
        return self.read(leaf.columns, leaf.in_pixels, planes)

    def recall(self, width: int) -> Value:
        """The next columns of the memory, as they were before this step. Give their new value to `remember`."""
        self._recalled += width
        return recall(self._states, self._recalled - width, width, 1)

    def remember(self, recalled: Value, value: Value) -> None:
        """Call it in the order of `recall`."""
        recall.feed(recalled, value)
        self._next_states.append(value)

    def next_states(self) -> Value:
        return join(*self._next_states)
