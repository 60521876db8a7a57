"""A batch as the user's hooks see it."""

from typing import Any

import numpy as np

from sounder._data.batch import Batch, as_table
from sounder._specs import structure


class Experience:
    """A copy of a batch in the environment's own terms. Every array is `[time, env, ...]`.

    `values` and `advantages` are in the learner's units, after any normalisation. `version` is, for each
    environment, the number of updates that the acting weights had had. A step that is not `valid` only reset
    a vector environment, or raised.
    """

    def __init__(self, batch: Batch) -> None:
        interface, shape = batch.interface, batch.rewards.shape
        layout = interface.actions
        actions = layout.batched(as_table(batch.actions), layout.env_actions(as_table(batch.actions)))
        parts = (structure.at(actions, path) for path, _ in structure.leaves(layout.space))
        self.observations: Any = interface.observations.read(batch.features[:-1], batch.pixels[:-1])
        self.actions: Any = structure.assemble(
            layout.space, (part.reshape(shape + part.shape[1:]) for part in parts)
        )
        self.rewards: np.ndarray = batch.rewards.copy()
        self.terminated: np.ndarray = batch.terminated.copy()
        self.truncated: np.ndarray = batch.truncated.copy()
        self.log_probs: np.ndarray = batch.log_probs.copy()
        self.values: np.ndarray = batch.values[:-1].copy()
        self.advantages: np.ndarray = batch.advantages.copy()
        self.valid: np.ndarray = batch.valid[:-1].copy()
        self.version: np.ndarray = batch.versions[0].copy()
