"""A small network that is fitted to tables of numbers by the compiled engine."""

from collections.abc import Mapping

import numpy as np

from sounder._compiler.engines.compiled.engine import CompiledEngine
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.engines.optimizer import Optimizer, Rule, TargetUpdate, optimizer_fields
from sounder._compiler.graph import Graph
from sounder._compiler.layout import Layout
from sounder._compiler.objective import TARGET, Objective
from sounder._compiler.operations.elementwise import relu
from sounder._compiler.operations.movement import columns
from sounder._compiler.operations.normalisation import standardise
from sounder._compiler.operations.products import linear
from sounder._compiler.operations.rows import load
from sounder._compiler.operations.sources import argument
from sounder._compiler.tensor import Tensor
from sounder._compiler.values import Value
from sounder._models.initialisers import Normal, Orthogonal
from sounder._workers.block import Block

_WIDTH, _DEPTH, _MINIBATCH, _STAGES = 64, 2, 256, 20
_EPOCHS, _LEAST_UPDATES = 25, 800
_RULE, _RATE, _NORM_EPSILON = Rule("muon", epsilon=1e-8, max_norm=10.0), 2e-3, 1e-5

Tables = Mapping[str, np.ndarray]
"""`[row, column]` arrays of float32, which a loss reads by their names."""


def updates_for(rows: int, most: int) -> int:
    """Return the gradient steps that a plain regression on so many rows needs."""
    return int(np.clip(_EPOCHS * rows // _MINIBATCH, _LEAST_UPDATES, most))


class Perceptron:
    """A network with a target network. It is fitted any number of times, and each of its losses is compiled once.

    Its hidden layers are normalised, which bounds what it gives for inputs that are unlike any that it has seen.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        self._widths, layout = (inputs, *[_WIDTH] * _DEPTH, outputs), Layout()
        for n in range(_DEPTH + 1):
            layout.add(f"{n}.weight", (self._widths[n + 1], self._widths[n]), (1, 0))
            layout.add(f"{n}.bias", (self._widths[n + 1],))
        self._graph = Graph({}, layout, {"all": tuple(layout.shapes)})
        self._state = Block({**optimizer_fields(layout.size), TARGET: ((layout.size,), np.float32)})
        self._engine = CompiledEngine(self._graph, self._state["weights"])

    def __call__(self, table: str, target: bool = False) -> Tensor:
        """Return the outputs for the rows of a table."""
        x = load(table, self._widths[0])
        for n in range(_DEPTH):
            x = relu(standardise(self._layer(n, x, target), _WIDTH, _NORM_EPSILON))
        return Tensor(self._layer(_DEPTH, x, target))

    def fit(
        self,
        loss: Objective,
        tables: Tables,
        rows: np.ndarray,
        rng: np.random.Generator,
        steps: int,
        tau: float = 0.0,
    ) -> None:
        """Start afresh, and take `steps` on minibatches from these `rows`, at a rate that falls to zero."""
        self._initialise(rng)
        optimizer = self._engine.optimizer = Optimizer(self._graph, self._state.arrays, _RULE, np.zeros(3))
        optimizer.configure({}, TargetUpdate(self._state[TARGET], tau))
        valid = np.ones((rows.max() + 1, 1), bool)
        arguments = Arguments({**tables, "valid": valid, TARGET: self._state[TARGET]}, 1)
        edges = np.arange(steps // _STAGES + 1) * _MINIBATCH
        for stage in range(_STAGES):
            drawn, rate = rng.choice(rows, edges[-1]), _RATE * (1 - stage / _STAGES)
            self._engine.train(loss, arguments, drawn, edges, 1, np.zeros(2), rate)

    def compute(self, x: Tensor, tables: Tables, rows: np.ndarray) -> np.ndarray:
        """Return what a tensor holds for these rows of the tables."""
        own = {name: table[rows] for name, table in tables.items()}
        own["result"] = np.empty((len(rows), x.value.width), np.float32)
        self._engine.forward((("result", x.value),), Arguments(own, 1), np.arange(len(rows)))
        return own["result"].reshape(x.shape)

    def _layer(self, n: int, x: Value, target: bool) -> Value:
        layout, names = self._graph.layout, (f"{n}.weight", f"{n}.bias")
        if target:
            every = argument(TARGET, layout.size)
            weight, bias = (columns(every, layout.offsets[name], layout.count(name)) for name in names)
        else:
            weight, bias = map(self._graph.parameter, names)
        return linear(x, weight, bias, x.width, self._widths[n + 1])

    def _initialise(self, rng: np.random.Generator) -> None:
        self._state.bytes[:] = 0
        views = self._graph.layout.views(self._state["weights"])
        for n in range(_DEPTH):
            for name, initialiser in ((f"{n}.weight", Orthogonal(2**0.5)), (f"{n}.bias", Normal(0.3))):
                views[name][...] = initialiser.draw(views[name].shape, rng)
        self._state[TARGET][:] = self._state["weights"]
