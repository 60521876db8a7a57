"""What both engines do."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from sounder._compiler.engines.optimizer import Applies
from sounder._compiler.graph import Graph
from sounder._compiler.objective import Objective
from sounder._compiler.values import Value

Outputs = tuple[tuple[str, Value], ...]
"""Values, each with the name of the table that it is written to."""


class Arguments:
    """A graph's arguments by name. They are read in place, so writing to the arrays changes the next result.

    A table is a matrix with a row for each step, and rows `envs` apart follow each other in time. The large
    ones are `fixed` through an update. An algorithm may change the others between its calls.
    """

    def __init__(
        self, arrays: Mapping[str, np.ndarray], envs: int, fixed: tuple[str, ...] = ("features", "pixels")
    ) -> None:
        self.arrays, self.envs, self.fixed = arrays, envs, fixed
        self.bound: dict[Any, Any] = {}
        """What engines have worked out about these arrays."""


class Engine(ABC):
    """Reads `weights` in place. `rows` always lists the first steps of sequences of `length` steps.

    `sums` is added to as `Objective` says.
    """

    optimizer: Applies = None  # type: ignore[assignment]
    """Whoever asks for steps sets it."""

    def __init__(self, graph: Graph, weights: np.ndarray) -> None:
        self.graph, self.weights = graph, weights

    @property
    @abstractmethod
    def gradient(self) -> np.ndarray:
        """The last one, laid out as the weights are, and zero outside its group."""

    @abstractmethod
    def forward(self, outputs: Outputs, arguments: Arguments, rows: np.ndarray, length: int = 1) -> None: ...

    @abstractmethod
    def differentiate(
        self, objective: Objective, arguments: Arguments, rows: np.ndarray, length: int, sums: np.ndarray
    ) -> int:
        """Set `gradient`, and return the number of valid steps."""

    @abstractmethod
    def curvature(
        self,
        divergence: Value,
        outputs: Value,
        group: str,
        arguments: Arguments,
        rows: np.ndarray,
        length: int,
    ) -> Callable[[np.ndarray], np.ndarray]:
        """The product of a flat vector with the Hessian of a mean `divergence` of `outputs`, now at its least."""

    def train(
        self,
        objective: Objective,
        arguments: Arguments,
        rows: np.ndarray,
        edges: np.ndarray,
        length: int,
        sums: np.ndarray,
        rate: float,
    ) -> None:
        """A step of the objective's group for each minibatch, `rows[edges[k] : edges[k + 1]]`."""
        assert objective.group
        for begin, end in pairwise(edges.tolist()):
            if self.differentiate(objective, arguments, rows[begin:end], length, sums):
                self.step(objective.group, rate)

    def step(self, group: str, rate: float) -> None:
        self.optimizer.apply(self.gradient, group, rate)

    def assign(self, weights: np.ndarray) -> None:
        self.weights[:] = weights

    def updating(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds an update, during which only this engine changes the weights, and the observations stay."""
        return contextlib.nullcontext()
