"""Compiled code for the part of an objective that follows the network, when the network must run on PyTorch.

A loss has more operations than a small network has, and none of them is the user's.
"""

import numpy as np

from sounder._compiler.engines.compiled.engine import CompiledEngine
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.graph import Graph, parameters_of, substitute
from sounder._compiler.objective import Objective
from sounder._compiler.operations.foreign import CallModule
from sounder._compiler.operations.rows import load, recall
from sounder._compiler.operations.sources import parameter
from sounder._compiler.order import dependants, reachable
from sounder._compiler.values import Value


def _stays_on_pytorch(value: Value) -> bool:
    return value.operation is recall or isinstance(value.operation, CallModule)


class Shortcut:
    """It reads the objective's `values`, which are what it takes from the network, and gives their gradients.

    It `is_possible` unless the objective runs the user's module or a memory again, on inputs of its own.
    """

    def __init__(self, graph: Graph, weights: np.ndarray, objective: Objective) -> None:
        roots = [*objective.terms, *filter(None, objective.reports)]
        network = reachable(graph.outputs.values())
        learnt = dependants(network, lambda value: value.operation is parameter or _stays_on_pytorch(value))
        rest = [value for value in reachable(roots) if value not in learnt]
        self.is_possible = not any(map(_stays_on_pytorch, rest))
        read = [*roots, *(x for value in rest for x in value.inputs)]
        cut = dict.fromkeys(x for x in read if x in learnt and x.per_step)
        tables = {x: load(f"head {place}", x.width) for place, x in enumerate(cut)}

        def from_tables(root: Value) -> Value:
            return substitute(root, lambda value, _: tables.get(value))

        terms = tuple(map(from_tables, objective.terms))
        names = tuple(sorted(parameters_of(*terms).intersection(graph.group(objective.group))))
        self._tables = {table.inputs[0].settings[0]: table for table in tables.values()}
        reports = tuple(value and from_tables(value) for value in objective.reports)
        self._objective = Objective(terms, "own", reports, self._tables)
        self._engine = CompiledEngine(Graph({}, graph.layout, {"own": names}), weights)
        self._slopes = [
            self._engine.gradient[graph.layout.offsets[name] :][: graph.layout.count(name)] for name in names
        ]
        self.values = (*cut, *map(graph.parameter, names))

    def differentiate(
        self, arguments: Arguments, rows: np.ndarray, arrays: list[np.ndarray], sums: np.ndarray
    ) -> list[np.ndarray]:
        """Take the numbers of the `values` at these rows, add to the sums, and return their gradients."""
        if (extended := arguments.bound.get(self)) is None:
            steps = len(arguments.arrays["valid"])
            own = {name: np.zeros((steps, table.width), np.float32) for name, table in self._tables.items()}
            extended = arguments.bound[self] = Arguments({**arguments.arrays, **own}, arguments.envs)
        for name, array in zip(self._tables, arrays, strict=False):
            extended.arrays[name][rows] = array
        self._engine.differentiate(self._objective, extended, rows, 1, sums)  # A gradient replaces its value.
        return [*(extended.arrays[name][rows] for name in self._tables), *self._slopes]
