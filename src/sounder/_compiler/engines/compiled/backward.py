"""The programs that differentiate an objective."""

import functools
import operator
from collections.abc import Sequence

from sounder._compiler.derivatives import gauss_newton, gradients
from sounder._compiler.engines.compiled.program import Part, Program
from sounder._compiler.engines.compiled.tape import Tape, valid_steps
from sounder._compiler.graph import Graph, parameters_of
from sounder._compiler.objective import SHARE, Objective
from sounder._compiler.operations.movement import columns
from sounder._compiler.operations.sources import argument
from sounder._compiler.order import reachable
from sounder._compiler.values import Value

DIRECTION = "direction"
"""The argument that a curvature is multiplied by."""


def _weight_of_a_step() -> Value:
    return valid_steps() * argument(SHARE, 1)


def _independent(terms: Sequence[Value]) -> list[tuple[list[Value], set[str]]]:
    """The terms in as many lists as can be made without parting two that share a parameter, with their parameters."""
    parts: list[tuple[list[Value], set[str]]] = []
    for term in terms:
        own, names = [term], parameters_of(term)
        for other in [part for part in parts if part[1] & names]:
            parts.remove(other)
            own, names = other[0] + own, other[1] | names
        parts.append((own, names))
    return parts


def _split(graph: Graph, objective: Objective) -> list[tuple[list[Value], set[str]]]:
    if objective.owners:
        pairs = zip(objective.terms, objective.owners, strict=True)
        return [([term], set(graph.groups[owner])) for term, owner in pairs]
    if objective.inputs:
        return [(list(objective.terms), set(graph.groups[objective.group] if objective.group else ()))]
    return _independent(objective.terms)


def gradient_program(graph: Graph, objective: Objective, length: int) -> Program:
    learning = graph.groups[objective.group] if objective.group else ()
    split = _split(graph, objective)
    reports: list[list[tuple[int, Value]]] = [[] for _ in split]
    wanted = [*objective.reports, *(value for value, _ in objective.logged)]
    computed = [set(reachable(terms)) for terms, _ in split]
    for index, value in enumerate(wanted, 2):
        if value is not None:  # To the part that has the least to add for it.
            needed = set(reachable([value]))
            more = [sum(each.operation.cost(each) for each in needed - own) for own in computed]
            reports[more.index(min(more))].append((index, value))
    parts: list[Part] = []
    unused = set(learning).difference(*(names for _, names in split))
    for (terms, used), reported in zip(split, reports, strict=True):
        names = [name for name in learning if name in used or (name in unused and not parts)]
        loss = functools.reduce(operator.add, terms)
        found = gradients(
            [(loss, _weight_of_a_step())], [*map(graph.parameter, names), *objective.inputs.values()]
        )
        tape = Tape(
            graph.layout,
            length,
            tuple(zip(objective.inputs, found[len(names) :], strict=True)),
            {
                graph.layout.offsets[name]: gradient
                for name, gradient in zip(names, found, strict=False)
                if gradient.width
            },
            [(1, loss), *reported],
        )
        delayed = bool(objective.owners) and objective.owners[len(parts)] == "policy"
        parts.append(Part(tape, graph.layout.ranges(names), delayed))
    return Program(parts, len(wanted), counts_valid=True)


def curvature_program(graph: Graph, divergence: Value, outputs: Value, group: str, length: int) -> Program:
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
        gradients={layout.offsets[name]: each for name, each in zip(names, found, strict=True)},
    )
    return Program([Part(tape, layout.ranges(names))], counts_valid=True)
