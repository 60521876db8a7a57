"""TRPO's objective and constraint on one batch."""

import numpy as np

from sounder._algorithms.learner import Learner, sequences
from sounder._compiler.operations.elementwise import copy
from sounder._data.batch import Batch
from sounder._data.metrics import STATISTICS
from sounder._models.losses import Losses


class Surrogate:
    """`gradient` is that of the surrogate loss at the weights which collected the batch.

    `fisher_product` is the Hessian of the mean KL there, times a vector.
    """

    def __init__(self, learner: Learner, batch: Batch, entropy: float) -> None:
        runner = learner._runner
        self._learner, self._batch, self._entropy, self._engine = learner, batch, entropy, runner.engine
        self._steps = runner.arguments(batch), *sequences(batch, batch.steps)
        self._start = self._engine.weights.copy()
        self._first = self._measure("policy")
        self.gradient = self._engine.gradient.copy()
        learner.log("first_ratio_error", self._first["ratio_error"])
        learner.log("entropy", self._first["entropy"])
        graph = runner.graph.outputs
        # A copy, so that the KL depends on the network through this one value.
        losses = Losses(runner.network.architecture, copy(graph["outputs"]), graph["values"])
        self._curvature = self._engine.curvature(losses.divergence, losses.outputs, "policy", *self._steps)

    def fisher_product(self, vector: np.ndarray) -> np.ndarray:
        return self._curvature(vector)

    def try_step(self, step: np.ndarray, max_kl: float) -> bool:
        """Keep the step if it lowers the loss and stays in the trust region; otherwise restore the weights."""
        accepted = False
        try:
            self._engine.assign(self._start + step)
            means = self._measure(None)
            accepted = means["loss"] < self._first["loss"] and means["kl"] <= max_kl
        finally:
            if not accepted:
                self._engine.assign(self._start)
        if accepted:
            self._learner.log("kl", means["kl"])
            self._learner.log("policy_loss", means["loss"])
        return accepted

    def _measure(self, group: str | None) -> dict[str, float]:
        objective = self._learner._objectives.surrogate(self._entropy, self._batch, group)
        sums = np.zeros(len(STATISTICS))
        count = self._engine.differentiate(objective, *self._steps, sums)
        return dict(zip(STATISTICS, (sums / max(count, 1)).tolist(), strict=True))
