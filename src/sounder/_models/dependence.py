"""The layers by which each part of an action depends on the parts that were chosen before it.

They read those from the table of actions. So learning is one pass over what was done, and acting is a pass for each
part. One hidden layer serves all parts: it begins as a function of the observation, and each choice adds its embedding
(Larochelle and Murray 2011). What it adds to a later part's outputs starts at zero.
"""

from collections.abc import Callable, Mapping, Sequence

from sounder._compiler.graph import substitute
from sounder._compiler.operations.elementwise import relu, where
from sounder._compiler.operations.lists import padded, size_for
from sounder._compiler.operations.movement import columns, join, take
from sounder._compiler.operations.products import matmul
from sounder._compiler.operations.rows import load
from sounder._compiler.values import Value
from sounder._models import item_layers
from sounder._models.architecture import Architecture
from sounder._models.built_in import Builder
from sounder._models.initialisers import Normal
from sounder._models.item_layers import ItemFeatures
from sounder._specs.actions import ActionLayout
from sounder._specs.interface import Interface
from sounder._specs.leaf import Leaf

LAYERS = "actor.parts"
"""The prefix of these layers' names."""
CONTEXT = f"{LAYERS}.context"
_WIDTH, _RELU_GAIN, _SPREAD = 64, 2**0.5, Normal(0.5)


def taken(layout: ActionLayout) -> Value:
    return load("actions", layout.width)


def choice(layout: ActionLayout, part: int) -> Value:
    return columns(taken(layout), part, 1)


def by_part(interface: Interface, outputs: Value) -> list[Value]:
    """Return the logits of each discrete part, and then the rest of the outputs if there is any."""
    found = [columns(outputs, span.start, span.stop - span.start) for span in interface.parts.spans]
    logits = interface.actions.logits
    return [*found, columns(outputs, logits, outputs.width - logits)] if outputs.width > logits else found


def plain_leaves(architecture: Architecture) -> list[Leaf]:
    """Return what these layers read of the observation beside the user's whole network, which gives no features."""
    return [leaf for leaf in architecture.visible if not leaf.image]


class Dependence:
    """`features` are the policy's last, and `items` those of each list's items. Either may be missing."""

    def __init__(
        self,
        builder: Builder,
        architecture: Architecture,
        features: Sequence[Value],
        items: Mapping[int, ItemFeatures],
    ) -> None:
        self._builder, self._architecture, self._features = builder, architecture, list(features)
        self._layout, self._items = architecture.interface.actions, dict(items)
        self.scores: dict[int, Value] = {}
        """What is added to the score of each item of a later `Pick`, by its place among the parts."""

    def add(self, outputs: Value) -> Value:
        """Return the outputs with each later part's logits, and the means, depending on the earlier choices."""
        parts = by_part(self._architecture.interface, outputs)
        hidden = self._context(parts)
        for part in range(1, len(parts)):
            hidden = self._with_choice(hidden, part - 1)
            parts[part] = self._corrected(parts[part], part, relu(hidden))
        return join(*parts)

    def _context(self, parts: list[Value]) -> Value:
        builder, read = self._builder, self._features
        if not self._architecture.model:
            read = [
                x for part, x in enumerate(parts[: len(self._layout.sizes)]) if part not in self._layout.picks
            ]
            read += map(builder.inputs.leaf, plain_leaves(self._architecture))
        if not sum(x.width for x in read):
            return builder.parameter(f"{LAYERS}_bias", (_WIDTH,))
        return builder.linear(CONTEXT, read, _WIDTH)

    def _with_choice(self, hidden: Value, part: int) -> Value:
        builder, name, chosen = self._builder, f"{LAYERS}.choice{part}", choice(self._layout, part)
        if part not in self._layout.picks:
            shape = _WIDTH, int(self._layout.sizes[part])
            return hidden + take(builder.parameter(f"{name}.weight", shape, _SPREAD, (1, 0)), chosen, _WIDTH)
        items = self._items_of(part)
        exists = chosen < items.count  # The list may be empty, or the row one in which nothing was chosen.
        item = exists * take(items.values, where(exists, chosen, 0), items.width)
        return builder.linear(name, [item], _WIDTH, _RELU_GAIN, start=hidden)

    def _corrected(self, outputs: Value, part: int, hidden: Value) -> Value:
        name = f"{LAYERS}.output{part}"
        if part in self._layout.picks:
            items = self._items_of(part)
            # A product learns which items suit each other much sooner than a layer on their sum does.
            query = self._builder.linear(f"{name}.query", [hidden], items.width, gain=0)
            matches = matmul(items.values, query, size_for(items.count), items.width, 1)
            self.scores[part] = matches + item_layers.scores(self._builder, name, items, [hidden], 1, gain=0)
            return outputs + padded(self.scores[part], items.count)
        width = outputs.width if part < len(self._layout.sizes) else self._layout.continuous
        corrected = self._builder.linear(name, [hidden], width, gain=0, start=columns(outputs, 0, width))
        return join(corrected, columns(outputs, width, outputs.width - width))

    def _items_of(self, part: int) -> ItemFeatures:
        if (number := self._layout.picks[part]) not in self._items:
            builder, name = self._builder, f"{LAYERS}.items{number}"
            raw = builder.inputs.items(self._architecture.interface.observations.lists[number])
            embedded = builder.linear(name, [raw.values], _WIDTH, _RELU_GAIN, _SPREAD, vectors=raw.size)
            self._items[number] = ItemFeatures(relu(embedded), raw.count)
        return self._items[number]


def unrolled(
    layout: ActionLayout, parts: Sequence[Value], choose: Callable[[int, Value], Value]
) -> tuple[list[Value], Value]:
    """Return the choices and the rest of the outputs, from `parts` as `by_part` gives them.

    `choose` makes each choice from its part's number and logits.
    """
    made: dict[Value, Value] = {}

    def knowing_those(part: Value) -> Value:
        return substitute(part, lambda value, _: made.get(value))

    for number in range(len(layout.sizes)):
        made[choice(layout, number)] = choose(number, knowing_those(parts[number]))
    return list(made.values()), knowing_those(join(*parts[len(layout.sizes) :]))
