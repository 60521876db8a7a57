"""The built-in layers over lists and graphs. All of a list's items go through the same weights.

Features of items are `[step, item * feature]`. What an absent item comes to never reaches a present one or a summary,
so neither padding nor the order of the items changes a result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sounder._compiler.operations.elementwise import clamp, exp, log1p, maximum, relu, where
from sounder._compiler.operations.lists import indices, size_for
from sounder._compiler.operations.movement import put, take, transpose
from sounder._compiler.operations.products import matmul
from sounder._compiler.operations.reductions import largest, spread
from sounder._compiler.values import Value
from sounder._models.built_in import Builder
from sounder._models.initialisers import Normal
from sounder._models.inputs import ListInput
from sounder._specs.leaf import Leaf
from sounder._specs.lists import ItemList

_RELU_GAIN, _RESIDUAL_GAIN = 2**0.5, 0.5
_FIRST_BIAS = Normal(0.5)
"""It spreads the kinks of the first layer over the range of the items, which have few features to tell them apart."""
_SCORE_RANGE = -80, 30
"""Attention takes the exponential of a score as it is, which this keeps finite."""
_SHARPNESS = 4
"""The factor on an item's score. Choosing among many items that are much alike takes large logits."""


@dataclass(frozen=True)
class ItemFeatures:
    """The features of each item of a list, and that list's `item_count`."""

    values: Value
    count: Value

    @property
    def width(self) -> int:
        return self.values.width // size_for(self.count)


class Encoding(NamedTuple):
    """A summary of fixed width, and the features of the items by the number of their list. Edges have none."""

    summary: list[Value]
    items: dict[int, ItemFeatures]


def encode(
    builder: Builder, name: str, leaves: Sequence[Leaf], lists: Sequence[ItemList], more: Sequence[Value]
) -> Encoding:
    """Add the layers over some of an observation. Its lists see each other, its `leaves`, and some `more` values."""
    fixed = builder.encode(name, leaves)
    if not lists:
        return Encoding(fixed, {})
    summary, items = _Encoder(builder, name, lists, [*fixed, *more]).encode()
    return Encoding([*fixed, *summary], items)


def scores(
    builder: Builder, name: str, items: ItemFeatures, context: Sequence[Value], width: int, gain: float
) -> Value:
    """Add a head that gives `width` numbers for each item, from its features and the `context`."""
    size = size_for(items.count)
    hidden = relu(_item_layer(builder, f"{name}.hidden", [items.values], context, size, items.width))
    return _SHARPNESS * builder.linear(f"{name}.output", [hidden], width, gain / _SHARPNESS, vectors=size)


def _item_layer(
    builder: Builder, name: str, parts: Sequence[Value], context: Sequence[Value], size: int, width: int
) -> Value:
    """Add a linear layer on each item's `parts` and on the `context`, whose share is computed once for all items."""
    if not sum(part.width for part in context):
        return builder.linear(name, parts, width, _RELU_GAIN, _FIRST_BIAS, vectors=size)
    shared = builder.linear(f"{name}_context", context, width, 0.5, _FIRST_BIAS)
    start = take(shared, indices(0, (size, 0)), width)
    return builder.linear(name, parts, width, _RELU_GAIN, start=start, vectors=size)


class _Edges(NamedTuple):
    """A graph's edges in one direction. A `share` is one over the number of edges that have the same target."""

    values: Value
    sources: Value
    targets: Value
    shares: Value
    degrees: Value


def _both_directions(edges: ListInput, nodes: ListInput) -> list[_Edges]:
    found = []
    for sources, targets in (edges.links, edges.links[::-1]):
        degrees = put(edges.present, targets, 1, nodes.size)
        shares = edges.present / take(maximum(degrees, 1), targets, 1)
        found.append(_Edges(edges.values, sources, targets, shares, degrees))
    return found


class _Encoder:
    """Each layer adds to an item's features what it learns from the others, by attention or along edges."""

    def __init__(
        self, builder: Builder, name: str, lists: Sequence[ItemList], context: Sequence[Value]
    ) -> None:
        self._builder, self._name, self._context = builder, name, list(context)
        self._width, self._heads = builder.model.item_size, builder.model.attention_heads
        inputs = {each.number: builder.inputs.items(each) for each in lists}
        self._counts = [each.count for each in inputs.values()]
        self._lists = {each.number: inputs[each.number] for each in lists if each.nodes is None}
        self._edges = {
            each.nodes: _both_directions(inputs[each.number], inputs[each.nodes])
            for each in lists
            if each.nodes is not None
        }

    def encode(self) -> Encoding:
        features = {number: self._embedding(number) for number in self._lists}
        for layer in range(self._builder.model.item_layers):
            context = [*self._context, *(self._mean(number, x) for number, x in features.items())]
            features = {
                n: x + self._update(f"{self._name}.list{n}.layer{layer}", n, features, context)
                for n, x in features.items()
            }
        pooled = [pool(number, x) for number, x in features.items() for pool in (self._mean, self._largest)]
        items = {number: ItemFeatures(x, self._lists[number].count) for number, x in features.items()}
        return Encoding([*pooled, *(log1p(count) - 2 for count in self._counts)], items)

    def _embedding(self, number: int) -> Value:
        items = self._lists[number]
        parts = [items.values, *(2 * log1p(edges.degrees) - 2 for edges in self._edges.get(number, ()))]
        name = f"{self._name}.list{number}.embedding"
        return relu(_item_layer(self._builder, name, parts, self._context, items.size, self._width))

    def _update(
        self, name: str, number: int, features: Mapping[int, Value], context: Sequence[Value]
    ) -> Value:
        builder, size, parts = self._builder, self._lists[number].size, [features[number]]
        for direction, edges in enumerate(self._edges.get(number, ())):
            parts.append(self._messages(f"{name}.messages{direction}", features[number], size, edges))
        if self._heads and number not in self._edges:
            parts += [
                self._attention(f"{name}.queries{other}", number, other, features) for other in features
            ]
        hidden = relu(_item_layer(builder, f"{name}.hidden", parts, context, size, self._width))
        return builder.linear(f"{name}.output", [hidden], self._width, _RESIDUAL_GAIN, vectors=size)

    def _attention(self, name: str, number: int, other: int, features: Mapping[int, Value]) -> Value:
        """Return, for each item and head, a weighted mean of the features of the `other` list's items but itself.

        Heads share their keys and values, which are those features. Attending to nothing has a weight of 1.
        """
        size, keys, width, heads = self._lists[number].size, self._lists[other], self._width, self._heads
        queries = self._builder.linear(name, [features[number]], heads * width, width**-0.5, vectors=size)
        rows, values = size * heads, self._present(other, features[other])
        weights = exp(
            clamp(matmul(queries, transpose(values, keys.size, width), rows, width, keys.size), *_SCORE_RANGE)
        )
        if other == number:
            weights = where(indices(0, (size, 1), (heads, 0), (size, -1)), weights, 0)
        totals = 1 + matmul(weights, keys.present, rows, keys.size, 1)
        return matmul(weights, values, rows, keys.size, width) * spread(1 / totals, width)

    def _messages(self, name: str, features: Value, size: int, edges: _Edges) -> Value:
        """Return, for each node, the mean of what the edges that lead to it make of their sources."""
        builder, width = self._builder, self._width
        sent = builder.linear(name, [features], width, _RELU_GAIN, vectors=size)
        if edges.values.width:
            start = take(sent, edges.sources, width)
            messages = relu(
                builder.linear(
                    f"{name}_edges", [edges.values], width, start=start, vectors=edges.sources.width
                )
            )
        else:
            messages = take(relu(sent), edges.sources, width)
        return put(messages * spread(edges.shares, width), edges.targets, width, size * width)

    def _present(self, number: int, features: Value) -> Value:
        return features * spread(self._lists[number].present, self._width)

    def _mean(self, number: int, features: Value) -> Value:
        items = self._lists[number]
        return matmul(items.present / maximum(items.count, 1), features, 1, items.size, self._width)

    def _largest(self, number: int, features: Value) -> Value:
        size = self._lists[number].size
        return largest(transpose(relu(self._present(number, features)), size, self._width), size)
