"""The totals of episodes, which span rollouts."""

import numpy as np

from sounder._data.batch import Batch
from sounder._kernels.statistics import follow_episodes


class EpisodeTotals:
    """Keeps the running totals of an episode for each column of a collector's batches."""

    def __init__(self, columns: int, clip_rewards: bool = False) -> None:
        self._running, self._clip = np.zeros((columns, 5)), clip_rewards

    def follow(self, batch: Batch, gamma: float) -> bool:
        """Fill the batch's discounted sums and its episodes' totals. Return whether every reward was finite."""
        steps = batch.rewards, batch.starts, batch.valid
        totals = batch.episode_returns, batch.episode_discounted_returns, batch.episode_lengths
        return follow_episodes(*steps, gamma, self._clip, self._running, batch.discounted, *totals)
