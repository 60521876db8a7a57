"""A bonus for rare observations, to follow until the environment has paid some rewards of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from sounder.learning import Batch, Learner

_CELLS_IN_A_DEVIATION = 2
_ENOUGH_REWARDS = 10
"""One lucky episode is too little to learn from."""


def rarity(observations: np.ndarray) -> np.ndarray:
    """Return 1 / √n for each row, where n rows share its cell of a grid (Tang et al. 2017), less the mean of that.

    Without the mean, the bonus would also pay for staying alive.
    """
    varied = observations[:, observations.min(0) < observations.max(0)].astype(np.float64)
    cells = ((varied - varied.min(0)) * (_CELLS_IN_A_DEVIATION / varied.std(0))).astype(np.int64)
    hashes = cells @ np.random.default_rng(0).integers(2**63, size=cells.shape[1])
    _, cell, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    bonus = counts[cell] ** -0.5
    return bonus - bonus.mean()


def add_bonus(learner: Learner, batch: Batch, weight: float | None) -> None:
    """Add to the scaled rewards. Observations are counted within the batch, which favours spreading the visits."""
    if not weight or (seen := learner.state.get("rewards_seen", 0.0)) >= _ENOUGH_REWARDS:
        return
    seen = learner.state["rewards_seen"] = seen + int(np.count_nonzero(batch.rewards[batch.valid[:-1]]))
    if seen < _ENOUGH_REWARDS and (went_on := batch.valid[:-1] & batch.valid[1:] & ~batch.starts[1:]).any():
        reached = batch.features[1:, :, : learner.spaces.features][went_on]
        batch.scaled_rewards[went_on] += weight * rarity(batch.interface.observations.summary(reached))
