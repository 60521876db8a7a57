"""What has happened since someone last looked."""

from collections import defaultdict
from typing import Any

import numpy as np

from sounder._config.measure import INFO, TERMINATIONS, TOTAL
from sounder._data.batch import Batch

NO_FLAG = "no_flag/"
"""How the totals begin which say that a number in `info` was neither 0 nor 1."""
AGENT_EPISODES = "agent_episodes"
"""The total of the episodes whose last infos were logged. In a game each agent's counts."""
TIMED = ("timed_episodes", "timed_return", "timed_time")
"""With `duration`, the totals of the episodes that have ended: their number, their returns and their times."""
_OF_THE_RUN = ("lr", "policy_lag", "learner_seconds_per_rollout")


class Metrics:
    """Sums that can be merged across workers. The arrays are written in place, by kernels."""

    def __init__(self) -> None:
        self.descent = np.zeros(3)
        """Optimizer steps taken, the sum of their gradient norms, and steps refused."""
        self.totals: defaultdict[str, float] = defaultdict(float)
        self.means: dict[str, tuple[float, float]] = {}
        """A sum and a weight for each name."""
        self.returns: list[float] = []
        self.lengths: list[int] = []
        self.failures: list[str] = []

    @property
    def run(self) -> "Metrics":
        """Those of the whole run."""
        return self

    def column(self, name: str) -> str:
        """What a row calls it."""
        return name

    def log(self, name: str, value: float, weight: float = 1) -> None:
        total, count = self.means.get(name, (0.0, 0.0))
        self.means[name] = total + value * weight, count + weight

    def log_info(self, name: str, mean: float, episodes: int = 1) -> None:
        """Log a number from the last infos of some episodes, and note if it is neither 0 nor 1."""
        self.log(INFO + name, mean, episodes)
        if mean not in (0, 1):
            self.totals[NO_FLAG + name] = 1

    def add_episodes(self, batch: Batch) -> None:
        if np.count_nonzero(batch.episode_lengths):
            ended = batch.episode_lengths > 0
            self.returns += batch.episode_returns[ended].tolist()
            self.lengths += batch.episode_lengths[ended].tolist()

    def log_discounted_returns(self, batch: Batch) -> None:
        if count := int(np.count_nonzero(batch.episode_lengths)):
            ended = batch.episode_lengths > 0
            self.log("undiscounted_return", sum(batch.episode_returns[ended].tolist()) / count, count)
            self.log(
                "discounted_return", sum(batch.episode_discounted_returns[ended].tolist()) / count, count
            )

    def log_costs(self, batch: Batch) -> None:
        if batch.costs.size and len(totals := batch.episode_costs[batch.episode_lengths > 0]):
            for name, mean in zip(batch.interface.costs, totals.mean(0).tolist(), strict=True):
                self.log(TOTAL + name, mean, len(totals))
            if duration := batch.interface.duration:
                earned = batch.episode_returns[batch.episode_lengths > 0].sum()
                time = totals[:, batch.interface.costs.index(duration)].sum()
                for name, amount in zip(TIMED, (len(totals), earned, time), strict=True):
                    self.totals[name] += float(amount)
                self.totals[TERMINATIONS] += np.count_nonzero(batch.terminated & batch.valid[:-1])

    def merge(self, other: "Metrics") -> None:
        self.descent += other.descent
        self.add(other.totals, other.means, other.failures, other.returns, other.lengths)

    def add(
        self,
        totals: dict[str, float],
        means: dict[str, tuple[float, float]],
        failures: list[str],
        returns: list[float],
        lengths: list[int],
    ) -> None:
        for name, amount in totals.items():
            self.totals[name] += amount
        for name, (total, weight) in means.items():
            self.log(name, total / weight, weight)
        self.failures += failures
        self.returns += returns
        self.lengths += lengths

    def take_notes(self) -> tuple[Any, ...]:
        """The arguments for another metrics's `add`: all that a mere actor counts, and cheap to send."""
        notes = dict(self.totals), self.means, self.failures, self.returns, self.lengths
        self.totals.clear()
        self.means, self.failures, self.returns, self.lengths = {}, [], [], []
        return notes

    def take(self) -> "Metrics":
        """A copy, leaving this one empty."""
        taken = Metrics()
        taken.merge(self)
        self.descent[:] = 0
        self.take_notes()
        return taken


def of_policy(policy: str, column: str) -> str:
    """The name of a column for one policy among several."""
    return f"policy/{policy}/{column}"


class PolicyMetrics(Metrics):
    """The metrics of one policy among several. Only its steps are its own; what it logs is the `run`'s."""

    def __init__(self, run: Metrics, policy: str) -> None:
        super().__init__()
        self._run, self.totals, self._policy = run, run.totals, policy

    @property
    def run(self) -> Metrics:
        return self._run

    def column(self, name: str) -> str:
        return name if name in _OF_THE_RUN else of_policy(self._policy, name)

    def log(self, name: str, value: float, weight: float = 1) -> None:
        self._run.log(self.column(name), value, weight)
