"""The programs that compute outputs, differentiate an objective, and multiply by a curvature."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from sounder._compiler.derivatives import gauss_newton, gradients
from sounder._compiler.engines.compiled.program import Part, Program
from sounder._compiler.engines.compiled.tape import Tape, cost_of
from sounder._compiler.engines.engine import Outputs
from sounder._compiler.graph import Graph, parameters_of
from sounder._compiler.objective import Objective
from sounder._compiler.operations import elementwise as ops
from sounder._compiler.operations.batch import batch_mean, share, valid_steps
from sounder._compiler.operations.lists import capacities_in
from sounder._compiler.operations.movement import columns
from sounder._compiler.operations.reductions import add_up
from sounder._compiler.operations.sources import argument
from sounder._compiler.order import reachable
from sounder._compiler.values import Operation, Value

DIRECTION = "direction"
"""The argument that a curvature is multiplied by."""
_LINEAR: tuple[Operation, ...] = (
    ops.add,
    ops.subtract,
    ops.negate,
    ops.detach,
    ops.for_each_step,
    add_up,
    columns,
)


def _weight_of_a_step() -> Value:
    return valid_steps() * share()


def _without_closing_means(term: Value) -> Value:
    """Return a value with the same mean over the steps. The means that a term is linear in need not be taken."""
    new: dict[Value, Value] = {}
    for value in reachable([term]):
        operation, inputs = value.operation, value.inputs
        if operation is batch_mean:
            new[value] = new.get(inputs[0], inputs[0])
        elif operation in _LINEAR and any(x in new for x in inputs):
            new[value] = operation(*(new.get(x, x) for x in inputs), *value.settings)
        elif operation in (ops.multiply, ops.divide) and inputs[0] in new and not inputs[1].per_step:
            new[value] = operation(new[inputs[0]], inputs[1])
        elif operation is ops.multiply and inputs[1] in new and not inputs[0].per_step:
            new[value] = operation(inputs[0], new[inputs[1]])
    return new.get(term, term)


class _Terms(NamedTuple):
    """Some terms, each with the parameters that it trains or with None for all, and the `names` that they claim."""

    terms: list[tuple[Value, tuple[str, ...] | None]]
    names: set[str]


def _split(graph: Graph, objective: Objective) -> list[_Terms]:
    """Return the terms in as many lists as can be made without parting two that claim the same parameter."""
    parts: list[_Terms] = []
    for place, term in enumerate(map(_without_closing_means, objective.terms)):
        trained = objective.trained_by(place, graph)
        own = _Terms([(term, trained)], parameters_of(term) if trained is None else set(trained))
        for other in [part for part in parts if part.names & own.names or objective.inputs]:
            parts.remove(other)
            own = _Terms(other.terms + own.terms, other.names | own.names)
        parts.append(own)
    return parts


def _differentiate(
    part: _Terms, wanted: dict[str, Value], inputs: list[Value]
) -> tuple[dict[str, Value], list[Value]]:
    """Return the gradients of the `wanted` parameters, each from the terms that train it, and of the `inputs`."""
    of_parameters: dict[str, list[Value]] = {}
    of_inputs: list[list[Value]] = []
    for trained in dict.fromkeys(trained for _, trained in part.terms):
        loss = _sum([term for term, own in part.terms if own == trained])
        names = [name for name in wanted if trained is None or name in trained]
        found = gradients(
            [(ops.for_each_step(loss), _weight_of_a_step())], [*map(wanted.__getitem__, names), *inputs]
        )
        for name, gradient in zip(names, found, strict=False):
            of_parameters.setdefault(name, []).append(gradient)
        of_inputs.append(found[len(names) :])
    return (
        {name: _sum(of_parameters.get(name) or gradients([], [value])) for name, value in wanted.items()},
        list(map(_sum, zip(*of_inputs, strict=True))),
    )


def _sum(values: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, values)


def gradient_program(graph: Graph, objective: Objective, length: int, steps: int) -> Program:
    layout, learning, split = graph.layout, graph.group(objective.group), _split(graph, objective)
    losses = [_sum([term for term, _ in part.terms]) for part in split]
    reports = [[(1, loss)] for loss in losses]
    wanted = objective.reports
    computed = [set(reachable([loss])) for loss in losses]
    for index, value in enumerate(wanted, 2):
        if value is not None:  # It goes to the part that has the least to add for it.
            needed = set(reachable([value := _without_closing_means(value)]))
            more = [cost_of(needed - own, capacities_in(needed)) for own in computed]
            reports[more.index(min(more))].append((index, value))
    # The gradient of parameters that no term claims is zero.
    split[0].names.update(set(learning).difference(*(part.names for part in split)))
    parts = []
    for part, reported in zip(split, reports, strict=True):
        own = {name: graph.parameter(name) for name in learning if name in part.names}
        of_parameters, of_inputs = _differentiate(part, own, list(objective.inputs.values()))
        placed = {
            layout.offsets[name]: gradient for name, gradient in of_parameters.items() if gradient.width
        }
        tape = Tape(
            layout, length, steps, tuple(zip(objective.inputs, of_inputs, strict=True)), placed, reported
        )
        parts.append(Part(tape, layout.ranges(own)))
    return Program(parts, len(wanted), counts_valid=True)


def forward_program(graph: Graph, outputs: Outputs, length: int, steps: int) -> Program:
    tape = Tape(graph.layout, length, steps, outputs)
    counts_valid = share() in tape.buffers.arguments
    return Program([Part(tape, graph.layout.ranges(()))], counts_valid=counts_valid)


def curvature_program(
    graph: Graph, divergence: Value, outputs: Value, group: str, length: int, steps: int
) -> Program:
    layout, names = graph.layout, graph.groups[group]
    directions = [
        columns(argument(DIRECTION, layout.size), layout.offsets[n], layout.count(n)) for n in names
    ]
    found = gauss_newton(
        (divergence, _weight_of_a_step()), outputs, list(map(graph.parameter, names)), directions
    )
    tape = Tape(
        layout,
        length,
        steps,
        gradients={layout.offsets[name]: each for name, each in zip(names, found, strict=True)},
    )
    return Program([Part(tape, layout.ranges(names))], counts_valid=True)
