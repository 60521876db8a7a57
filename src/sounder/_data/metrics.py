"""What has happened since someone last looked."""

from collections import defaultdict

import numpy as np

from sounder._data.batch import Batch

STATISTICS = ("samples", "loss", "policy_loss", "value_loss", "entropy", "kl", "clip_fraction", "ratio_error")
"""The sums over samples that a gradient computation adds to."""
SAMPLE_COUNT, KL, RATIO_ERROR = map(STATISTICS.index, ("samples", "kl", "ratio_error"))


class Metrics:
    """Sums that can be merged across workers. The arrays are written in place, by kernels."""

    def __init__(self) -> None:
        self.losses = np.zeros(len(STATISTICS))
        self.descent = np.zeros(3)
        """Optimizer steps taken, the sum of their gradient norms, and steps refused."""
        self.totals: defaultdict[str, float] = defaultdict(float)
        self.means: dict[str, tuple[float, float]] = {}
        """A sum and a weight for each name."""
        self.returns: list[float] = []
        self.lengths: list[int] = []
        self.failures: list[str] = []

    def log(self, name: str, value: float, weight: float = 1) -> None:
        total, count = self.means.get(name, (0.0, 0.0))
        self.means[name] = total + value * weight, count + weight

    def add_episodes(self, batch: Batch) -> None:
        if np.count_nonzero(batch.episode_lengths):
            ended = batch.episode_lengths > 0
            self.returns += batch.episode_returns[ended].tolist()
            self.lengths += batch.episode_lengths[ended].tolist()

    def merge(self, other: "Metrics") -> None:
        self.losses += other.losses
        self.descent += other.descent
        self.add(other.totals, other.means, other.failures)
        self.returns += other.returns
        self.lengths += other.lengths

    def add(
        self, totals: dict[str, float], means: dict[str, tuple[float, float]], failures: list[str]
    ) -> None:
        for name, amount in totals.items():
            self.totals[name] += amount
        for name, (total, weight) in means.items():
            self.log(name, total / weight, weight)
        self.failures += failures

    def take_notes(self) -> tuple[dict[str, float], dict[str, tuple[float, float]], list[str]]:
        """The arguments for another metrics's `add`: all that a mere actor counts, and cheap to send."""
        notes = dict(self.totals), self.means, self.failures
        self.totals.clear()
        self.means, self.failures = {}, []
        return notes

    def take(self) -> "Metrics":
        """A copy, leaving this one empty."""
        taken = Metrics()
        taken.merge(self)
        self.losses[:] = self.descent[:] = 0
        self.returns, self.lengths = [], []
        self.take_notes()
        return taken
