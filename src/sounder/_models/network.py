"""The interface that the compiled and the autograd path share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from sounder._data.batch import Batch, flat
from sounder._data.normaliser import Scaling
from sounder._kernels.distributions import choose, greedy_values
from sounder._kernels.jit import direct
from sounder._models.architecture import Architecture
from sounder._models.optimizer import Applies
from sounder._networks.layout import zeros
from sounder._networks.loss import Loss

if TYPE_CHECKING:
    from sounder._models.autograd import AutogradNetwork

SAMPLE, GREEDY = -1.0, 0.0
"""Values of `epsilon` that draw from the policy, and that take its best action."""
_choose = direct(choose)


class Network(ABC):
    """Reads `weights` and `scaling` in place, so that writing to those arrays changes the network.

    `rows` always lists the first steps, as in `Batch.rows`, of sequences of `length` steps.
    """

    def __init__(self, architecture: Architecture, weights: np.ndarray, scaling: Scaling) -> None:
        self.architecture, self.weights, self.scaling = architecture, weights, scaling
        self.gradient = zeros(len(weights))
        self.log: Callable[[str, float], None] = lambda name, value: None
        """Receives what `extra_loss` logs."""
        self.cores = 1
        """How many cores `train` may use."""
        self._actions = architecture.interface.actions

    @abstractmethod
    def _predict(
        self,
        batch: Batch,
        rows: np.ndarray,
        length: int,
        outputs: np.ndarray,
        values: np.ndarray,
        states: np.ndarray,
    ) -> None: ...

    @abstractmethod
    def differentiate(self, batch: Batch, loss: Loss, rows: np.ndarray, length: int, sums: np.ndarray) -> int:
        """Set `gradient` for the mean loss, add to the `STATISTICS` in `sums`, and count the valid steps."""

    @abstractmethod
    def on_autograd(self) -> "AutogradNetwork":
        """A network over the same weights that can give any derivative."""

    def predict(
        self,
        batch: Batch,
        rows: np.ndarray,
        length: int,
        outputs: np.ndarray,
        values: np.ndarray,
        states: np.ndarray | None = None,
    ) -> None:
        """Write each step's `outputs` and `values` at its row, and the memory after each sequence to `states`."""
        if states is None:
            states = np.empty((len(rows), self.architecture.state), np.float32)
        self._predict(batch, rows, length, outputs, values, states)
        if self.architecture.q_values:
            greedy_values(outputs, flat(batch.masks), self._actions.sizes, rows, length, batch.envs, values)

    def train(
        self,
        batch: Batch,
        loss: Loss,
        rows: np.ndarray,
        edges: np.ndarray,
        length: int,
        sums: np.ndarray,
        optimizer: Applies,
        rate: float,
    ) -> None:
        """One step for each minibatch, `rows[edges[k] : edges[k + 1]]`."""
        for begin, end in pairwise(edges):
            if self.differentiate(batch, loss, rows[begin:end], length, sums):
                optimizer.apply(self.gradient, rate)

    def value(self, batch: Batch, t: int) -> np.ndarray:
        """Fill and return row `t` of the batch's values, without advancing memory."""
        self.predict(batch, batch.rows[t], 1, *batch.flat_outputs)
        return batch.values[t]

    def act(self, batch: Batch, t: int, streams: np.ndarray, epsilon: float, commands: np.ndarray) -> int:
        """Fill step `t`'s outputs, values, actions and next memory. Returns a row that cannot act, or -1."""
        self.predict(batch, batch.rows[t], 1, *batch.flat_outputs, batch.states[t + 1])
        return _choose(
            batch.inputs.features, batch.samples, t, self._actions.bounds, streams, epsilon, commands
        )


def diagnose(batch: Batch, t: int, n: int) -> str | None:
    """What is wrong with an observation for which `act` failed; None if the fault is the network's."""
    interface = batch.architecture.interface
    if problem := interface.observations.first_non_finite(batch.features[t, n]):
        return problem
    if not np.isfinite(batch.features[t, n]).all():
        return f"the reward is {batch.features[t, n, -2]}"
    if interface.masks:
        parts = np.split(batch.masks[t, n], interface.actions.sizes.cumsum()[:-1])
        if not all(part.any() for part in parts):
            return "the action mask allows no action"
    return None
