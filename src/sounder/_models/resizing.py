"""A graph with the user's module in it, for lists of other capacities. Neither the code nor a new trace is needed."""

from collections.abc import Mapping

from sounder._compiler.graph import SHARED, STATISTICS
from sounder._compiler.layout import Layout
from sounder._compiler.operations.rows import recall
from sounder._compiler.operations.sources import argument
from sounder._compiler.order import within_a_step
from sounder._compiler.values import Value, inputs_first
from sounder._models.architecture import Architecture
from sounder._models.assembly import OWN, assemble_around
from sounder._models.inputs import Inputs


def reassembled(
    outputs: Mapping[str, Value], layout: Layout, before: Architecture, after: Architecture
) -> dict[str, Value]:
    """Return the outputs of a graph for `after`, built around what the module gives in a graph for `before`."""
    own = {name.removeprefix(OWN): value for name, value in outputs.items() if name.startswith(OWN)}
    state = own["state"].width if "state" in own else 0

    def add_own(inputs: Inputs, _: Layout) -> dict[str, Value]:
        old = _readings(before, Inputs(before.interface, before.features, 0))
        new = dict(zip(old, _readings(after, inputs), strict=True))
        recalled = inputs.recall(state) if state else None
        for value in inputs_first(own.values(), lambda value: () if value in new else within_a_step(value)):
            if value.operation is recall and recalled and value.width == state:
                new[value] = recalled
            elif value not in new:
                new[value] = value.operation.node(tuple(new[x] for x in value.inputs), value.settings)
        found = {name: new[value] for name, value in own.items()}
        _require_only_readings(found, {*(new[value] for value in old), recalled})
        if recalled:
            inputs.remember(recalled, found["state"])
        return found

    return assemble_around(after, state, "log_std" not in layout.shapes, add_own)


def _readings(architecture: Architecture, inputs: Inputs) -> list[Value]:
    """Return all that the module may read of a batch, but for its memory."""
    found = [inputs.starts]
    for leaf in architecture.visible:
        found += [inputs.leaf(leaf), inputs.read(leaf.columns, leaf.in_pixels)]
    for each in map(inputs.items, architecture.visible_lists):
        found += [each.values, each.count, *each.links]
    return found


def _require_only_readings(values: Mapping[str, Value], readings: set[Value | None]) -> None:
    """Any other way to a table would go on reading it as it was laid out before."""
    for value in inputs_first(values.values(), lambda value: () if value in readings else value.inputs):
        name = value.settings[0] if value.operation is argument else STATISTICS
        if name != STATISTICS and not name.startswith(SHARED):
            raise ValueError(f"the module reads {name} by itself")
