"""A network as plain data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sounder._compiler.layout import Layout
from sounder._compiler.operations.convolution import Window
from sounder._compiler.operations.foreign import call_module
from sounder._compiler.operations.rows import recall
from sounder._compiler.operations.sources import argument, parameter
from sounder._compiler.order import dependants, reachable, within_a_step
from sounder._compiler.values import OPERATIONS, Value, inputs_first
from sounder.errors import ConfigError

SHARED = "shared/"
"""The prefix of an argument that holds a `SharedValue`."""
STATISTICS = "statistics"
"""The argument that holds the running statistics of the user's module, side by side."""


@dataclass(frozen=True, eq=False)
class Graph:
    """Named `outputs`, computed from named arguments and from parameters that view one flat vector.

    `groups` lists the parameters that are stepped together. A frozen one is in none.
    """

    outputs: dict[str, Value]
    layout: Layout
    groups: dict[str, tuple[str, ...]]

    @property
    def compiles(self) -> bool:
        return all(value.operation is not call_module for value in reachable(self.outputs.values()))

    def group(self, name: str | None) -> tuple[str, ...]:
        """Return the parameters of a group. None names the empty one."""
        if name is not None and name not in self.groups:
            raise ConfigError(
                f"There is no group of parameters {name!r}. There are: {', '.join(self.groups)}."
            )
        return () if name is None else self.groups[name]

    def parameter(self, name: str) -> Value:
        return parameter(name, self.layout.count(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (describe(self.outputs), self.layout, self.groups)


def shared_argument(name: str, size: int) -> Value:
    return argument(SHARED + name, size)


def parameters_of(*roots: Value) -> set[str]:
    values = inputs_first(roots, lambda value: value.inputs)
    return {value.settings[0] for value in values if value.operation is parameter}


Replacement = Callable[[Value, tuple[Value, ...]], Value | None]
"""Given a value and its new inputs, it may give another value."""


def substitute(root: Value, replacement: Replacement) -> Value:
    """Return the same computation on other values."""
    return substitute_all([root], replacement)[0]


def substitute_all(roots: Sequence[Value], replacement: Replacement) -> list[Value]:
    values = reachable(roots)
    changed = dependants(values, lambda value: replacement(value, value.inputs) is not None)
    new: dict[Value, Value] = {}
    for value in (value for value in values if value in changed):
        inputs = tuple(new.get(x, x) for x in within_a_step(value))
        new[value] = replacement(value, inputs) or value.operation.node(inputs, value.settings)
    for value, twin in new.items():
        if value.operation is recall:
            recall.feed(twin, new.get(value.inputs[1], value.inputs[1]))
    return [new.get(root, root) for root in roots]


def describe(outputs: dict[str, Value]) -> dict[str, Any]:
    """Each value as its operation's name, the places of its inputs in the list, and its settings."""
    places = {value: place for place, value in enumerate(reachable(outputs.values()))}
    return {
        "values": [(v.operation.name, [places[x] for x in v.inputs], v.settings) for v in places],
        "outputs": {name: places[value] for name, value in outputs.items()},
    }


def rebuild(description: dict[str, Any]) -> dict[str, Value]:
    """Undo `describe`. Every operation checks its inputs again."""
    values: list[Value] = []
    for name, places, settings in description["values"]:
        inputs = tuple(values[place] for place in places[: 1 if name == recall.name else None])
        settings = (Window(*each) if isinstance(each, list | tuple) else each for each in settings)
        values.append(OPERATIONS[name].node(inputs, tuple(settings)))
    for value, (_, places, _) in zip(values, description["values"], strict=True):
        if len(within_a_step(value)) < len(places):
            recall.feed(value, values[places[1]])
    return {name: values[place] for name, place in description["outputs"].items()}


def _unpickle(description: dict[str, Any], layout: Layout, groups: dict[str, tuple[str, ...]]) -> Graph:
    return Graph(rebuild(description), layout, groups)
