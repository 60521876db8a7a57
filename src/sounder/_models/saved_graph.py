"""A graph in a saved agent. The kernels trust their tapes, so a graph that is read is checked first."""

from typing import Any

import numpy as np

from sounder._compiler.graph import STATISTICS, Graph, describe, rebuild, shared_argument
from sounder._compiler.layout import Layout
from sounder._compiler.operations.convolution import convolution
from sounder._compiler.operations.foreign import CallModule
from sounder._compiler.operations.lists import capacities_in, indices, item_count, items
from sounder._compiler.operations.movement import columns
from sounder._compiler.operations.rows import load, observe, recall
from sounder._compiler.operations.sources import NOTHING, argument, constant, parameter
from sounder._compiler.order import reachable
from sounder._compiler.sizes import Size, evaluated, lists_in, polynomial
from sounder._compiler.values import Value
from sounder._models.architecture import Architecture
from sounder._models.assembly import OWN
from sounder._models.resizing import reassembled
from sounder._workers.machine import usable_memory

_STEPS_HELD = 64
"""About how many steps' values a tape keeps at once."""
_HIGHEST_DEGREE = 4
_OF_FIXED_SIZE = {
    each.name for each in (argument, constant, convolution, item_count, load, observe, parameter, recall)
}


def graph_to_saved(graph: Graph) -> tuple[dict[str, Any], np.ndarray]:
    """Plain data, in which a constant is a range of the array, and a `Size` has its "terms".

    With lists, it is only the user's module. The rest is assembled again, as it is for every new capacity.
    """
    own = {name: value for name, value in graph.outputs.items() if name.startswith(OWN)}
    description, numbers = describe(own or graph.outputs), bytearray()
    for place, (name, inputs, settings) in enumerate(description["values"]):
        if name == constant.name:
            description["values"][place] = name, inputs, (len(numbers) // 4, len(settings[0]) // 4)
            numbers += settings[0]
        else:
            plain = tuple({"terms": each.terms} if isinstance(each, Size) else each for each in settings)
            description["values"][place] = name, inputs, plain
    orders = list(graph.layout.orders.items())
    return description | {"orders": orders, "groups": graph.groups}, np.frombuffer(numbers, np.float32)


def graph_from_saved(
    description: dict[str, Any],
    numbers: np.ndarray,
    shapes: dict[str, tuple[int, ...]],
    shared: dict[str, int],
    architecture: Architecture,
    statistics: int = 0,
) -> Graph:
    """`shapes` are the parameters'. `shared` and `statistics` are sizes. Raises what damage does."""
    layout = Layout()
    for name, order in description["orders"]:
        _require(sorted(order) == list(range(len(shapes[name]))) and name not in layout.shapes, name)
        layout.add(name, shapes[name], tuple(order))
    values, lists = [], [each.number for each in architecture.visible_lists]
    for name, inputs, settings in description["values"]:
        flat = [x for each in settings for x in (each if isinstance(each, list | tuple) else [each])]
        if name not in _OF_FIXED_SIZE:
            flat = [x for x in flat if not isinstance(x, dict)]
            settings = [_size(each["terms"], lists) if isinstance(each, dict) else each for each in settings]
        _require(all(map(_is_small, flat[name in (parameter.name, argument.name) :])), name)
        if name == constant.name:
            settings = [numbers[settings[0] :][: settings[1]].astype(np.float32).tobytes()]
        values.append((name, inputs, settings))
    outputs = rebuild(description | {"values": values})
    if architecture.interface.observations.lists:
        outputs = reassembled(outputs, layout, architecture, architecture)
    groups = {
        name: tuple(description["groups"][name])
        for name in ("all", "policy", "critic", *description["groups"])
    }
    _require(all(set(names) <= layout.shapes.keys() for names in groups.values()), "groups")
    _require((outputs["outputs"].width, outputs["values"].width) == (architecture.outputs, 1), "outputs")
    own = {argument(STATISTICS, statistics), *(shared_argument(name, size) for name, size in shared.items())}
    _check_values(outputs, layout, own, architecture)
    return Graph(outputs, layout, groups)


def _is_small(number: Any) -> bool:
    return isinstance(number, int) and abs(number) < 2**31


def _size(terms: Any, lists: list[int]) -> Any:
    """It may follow only the `lists` that the module is given."""
    for factors, coefficient in terms:
        is_known = all(type(number) is int and number in lists for number in factors)
        _require(is_known and len(factors) <= _HIGHEST_DEGREE and _is_small(coefficient), "a size")
    return polynomial((tuple(factors), coefficient) for factors, coefficient in terms)


def _check_sizes(values: list[Value]) -> None:
    """An operation's own checks let a `Size` vanish where a list has one item. They show that it grows from there."""
    capacities = capacities_in(values)
    _require(all(lists_in(x) <= capacities.keys() for v in values for x in (v.width, *v.settings)), "a size")
    ones = dict.fromkeys(capacities, 1)
    for value in values:
        counts = (value.width, *(() if value.operation in (columns, indices) else value.settings))
        _require(all(evaluated(x, ones) > 0 for x in counts if isinstance(x, Size)), "a size")
    held = (max(_STEPS_HELD * evaluated(v.width, ones), evaluated(v.width, capacities)) for v in values)
    _require(4 * max(held) < usable_memory(), "a width")


def _check_values(
    outputs: dict[str, Value], layout: Layout, own: set[Value], architecture: Architecture
) -> None:
    """`own` are the arguments that the user's code may read."""
    interface, values = architecture.interface, reachable(outputs.values())
    inputs = architecture.features + interface.observations.pixels
    tables = {
        argument("features", architecture.features),
        argument("pixels", interface.observations.pixels, True),
        argument("masks", interface.actions.logits if interface.masks else 0, True),
        argument("states", outputs["states"].width),
        argument("starts", 1, True),
        argument("actions", interface.actions.width),
    }
    rows = {argument("mean", inputs), argument("scale", inputs), argument("limit", 1), *own}
    _check_sizes(values)
    for value in values:
        operation, reads = value.operation, value.operation in (load, observe, recall, item_count, items)
        _require(not operation.sums_steps and not isinstance(operation, CallModule), operation.name)
        _require(operation is not argument or value in tables | rows, "an argument")
        _require(not reads or value.inputs[0] in tables | {NOTHING}, "a table")
        _require(tables.isdisjoint(value.inputs[reads:]), "a table")
        _require(operation is not parameter or value.width == layout.count(value.settings[0]), "a parameter")
        _require(operation is not recall or (len(value.inputs), value.settings[-1]) == (2, 1), "memory")
    _require(tables.isdisjoint(outputs.values()), "a table")


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is wrong in the graph")
