"""Reward centring (Naik et al. 2024): the critic learns only how far each value lies from a common offset.

Under a discount near 1 that offset is most of every value, and a network that has to chase it fits the differences
badly, although only they rank actions. Shifting every value alike leaves the advantages, and so the best policy, as
they were.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from sounder._learning.horizon import GROWN

if TYPE_CHECKING:
    from sounder._data.batch import Batch

OFFSET = "value_offset"
"""Where an algorithm's state keeps the offset, in the environment's units."""
_FEWEST_STEPS, _SHARE_OF_STEPS = 4000, 0.05
"""The offset follows about this many of the latest steps, or this share of the run so far."""


def follow_offset(
    state: dict[str, float], batch: Batch, rewards: np.ndarray, gamma: float, steps: int
) -> None:
    """Set the offset to the one value that, given to every observation, makes the mean TD error zero.

    Under a growing horizon it sets in by degrees. Until then a new critic overrates what it has not seen of a task with
    costs, which makes the agent explore.
    """
    count = len(rewards := rewards[batch.valid[:-1]])
    kept = max(0.0, 1 - count / max(_FEWEST_STEPS, _SHARE_OF_STEPS * steps))
    paid = float(np.add.reduce(rewards, dtype=np.float64))
    forgone = (1 - gamma) * count + gamma * int(np.count_nonzero(batch.terminated))
    paid = state["recent_rewards"] = kept * state.get("recent_rewards", 0.0) + paid
    forgone = state["recent_discounting"] = kept * state.get("recent_discounting", 0.0) + forgone
    if forgone:
        state[OFFSET] = min(max(4 * state.get(GROWN, 1.0) - 1, 0.0), 1.0) * paid / forgone


def offset_of(rewards: np.ndarray, terminated: np.ndarray, gamma: float) -> float:
    """Return the one value that, given to every observation of these steps, makes their mean TD error zero."""
    forgone = (1 - gamma) * len(rewards) + gamma * int(np.count_nonzero(terminated))
    return float(np.nansum(rewards, dtype=np.float64)) / forgone if forgone else 0.0


def centred(
    rewards: np.ndarray, terminated: np.ndarray, gamma: float | np.ndarray, offset: float
) -> np.ndarray:
    """Return the rewards under which every value is lower by `offset`. `gamma` may be each step's own."""
    if not np.count_nonzero(terminated):
        return np.subtract(rewards, (1 - gamma) * offset, dtype=np.float64)
    return rewards - np.where(terminated, offset, (1 - gamma) * offset)
