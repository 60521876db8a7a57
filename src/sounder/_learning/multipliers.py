"""The Lagrange multiplier of each limit, set by a proportional-integral controller (Stooke et al. 2020).

Every quantity is measured against the cost's own size, so no gain depends on its units. The controller moves the
logarithm of the multiplier, and its clock is the share of the run that is spent.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import numpy as np

from sounder._learning.centring import centred

if TYPE_CHECKING:
    from sounder._config.schedules import Progress
    from sounder._data.batch import Batch

_PREFIX = "limit/"
"""How the names begin under which an algorithm's state keeps its multipliers."""
_PROPORTIONAL, _INTEGRAL, _LARGEST_ERROR = 1.5, 20.0, 2.0
_LEAST_SWING, _DAMPING, _MEMORY_OF_A_SWING = 0.1, 0.5, 0.3
"""The error swings when it passes from one side of the first to the other. Each swing lowers the gains (Kesten 1958),
and is forgotten over that share of the run."""
_KNEE, _LARGEST = 0.05, 1e4
"""A multiplier grows in proportion to the controller's output up to the first, and exponentially up to the second."""
_LONGEST_RUN = 1_000_000
"""In a run of more steps than this, or with no budget, the controller keeps the pace that it has in such a run."""
_QUICK, _SLOW = 0.01, 0.05
"""The shares of the run over which the mean total, and all other statistics, are followed."""
_FEWEST_STEPS, _LONGEST_HORIZON = 4000, 10_000
_KEPT_OF_AN_EVALUATION, _MOST_WEIGHT = 0.6, 8
_MARGIN_IN_ERRORS, _LEAST_MARGIN, _MOST_MARGIN = 4, 0.02, 0.5
"""The margin is so many standard errors of the longest evaluation, and within these shares of the room there is."""
_AFTER_A_MISS, _AFTER_A_HIT = 0.06, -0.03
"""A policy also wanders. So the margin moves by so many yardsticks, until two evaluations in three are within."""


@dataclass
class Multiplier:
    """What is known of one cost. `save` writes it into the `state` that `of` read it from."""

    name: str
    limit: float
    integral: float = 0.0
    value: float = 0.0
    """What a `unit` of the cost weighs against a scaled reward."""
    side: float = 0.0
    swings: float = 0.0
    steps: float = -1.0
    fraction: float = 0.0
    """These two are the run's progress at the last update."""

    # Of training's steps.
    count: float = 0.0
    cost: float = 0.0
    size: float = 0.0
    terminations: float = 0.0
    ends: float = 0.0
    largest: float = 0.0
    offset: float = 0.0
    """What the cost's critic leaves out of every value, as reward centring does."""
    scale: float = 0.0
    """The critic learns costs times this."""

    # Of training's episodes.
    mean: float = 0.0
    mean_weight: float = 0.0
    variance: float = 0.0
    variance_weight: float = 0.0
    worst: float = 0.0

    # Of evaluations.
    gap: float = 0.0
    """How much more the agent costs as it is deployed than as it explores."""
    gap_weight: float = 0.0
    gap_noise: float = 0.0
    """The variance of that estimate."""
    deployed_variance: float = 0.0
    least: float = 0.0
    caution: float = 0.0
    margin: float = 0.0
    """How far under the limit to aim, so that an evaluation can show that it is kept."""

    @classmethod
    def of(cls, state: Mapping[str, float], limits: Mapping[str, float]) -> list[Multiplier]:
        return [
            cls(name, limit, **{key: state[at] for key in _KEPT if (at := f"{_PREFIX}{name}/{key}") in state})
            for name, limit in limits.items()
        ]

    def save(self, state: dict[str, float]) -> None:
        state.update({f"{_PREFIX}{self.name}/{key}": float(getattr(self, key)) for key in _KEPT})

    @property
    def unit(self) -> float:
        return max(abs(self.limit), self.largest)

    @property
    def weight(self) -> float:
        """What a scaled cost weighs against a scaled reward."""
        return self.value / (self.scale * self.unit) if self.scale else 0.0

    def scaled(self, costs: np.ndarray, terminated: np.ndarray, gamma: float | np.ndarray) -> np.ndarray:
        """Return costs in the units of their critic."""
        return (self.scale * centred(costs, terminated, gamma, self.offset)).astype(np.float32)

    def follow(self, batch: Batch, column: int, gamma: float, progress: Progress) -> None:
        """Take in a rollout, in which this is the cost in that `column`."""
        elapsed = max(progress.fraction - self.fraction, (progress.steps - self.steps) / _LONGEST_RUN)
        elapsed = min(elapsed, _SLOW) if 0 <= self.steps <= progress.steps else 0.0
        self.steps, self.fraction = progress
        self._follow_steps(batch, column, gamma, progress.steps)
        self._follow_episodes(batch.episode_costs[..., column][batch.episode_lengths > 0], elapsed)
        error = self._error()
        self.swings *= math.exp(-elapsed / _MEMORY_OF_A_SWING)
        if abs(error) > _LEAST_SWING:
            self.swings, self.side = self.swings + (error * self.side < 0), error
        error /= 1 + _DAMPING * self.swings
        most = math.log1p(_LARGEST / _KNEE)
        self.integral = min(max(self.integral + _INTEGRAL * elapsed * error, 0), most)
        self.value = _KNEE * math.expm1(min(max(self.integral + _PROPORTIONAL * error, 0), most))

    def hear(self, totals: Sequence[float], most_episodes: int) -> None:
        """Take in the totals of the agent as it is deployed. No evaluation plays more than `most_episodes`."""
        self.least = min(self.least if self.gap_weight else math.inf, *totals)
        weight = min(len(totals), _MOST_WEIGHT)
        self.gap_weight = _KEPT_OF_AN_EVALUATION * self.gap_weight + weight
        share = weight / self.gap_weight
        self.gap += share * (float(np.mean(totals)) - self.mean - self.gap)
        self.deployed_variance += share * (float(np.var(totals, ddof=1)) - self.deployed_variance)
        self.gap_noise = (1 - share) ** 2 * self.gap_noise + share**2 * self.deployed_variance / len(totals)
        room, error = max(0.0, self.limit - self.least), math.sqrt(self.deployed_variance / most_episodes)
        if self.swings:  # Before the first, the controller is still on its way.
            change = _AFTER_A_MISS if np.mean(totals) > self.limit else _AFTER_A_HIT
            self.caution = min(max(self.caution + change, 0), _MOST_MARGIN)
        added = self.caution * self._yardstick
        wanted = max(_MARGIN_IN_ERRORS * error, _LEAST_MARGIN * room) + added
        self.margin = min(wanted, max(_MOST_MARGIN * room, added))

    @property
    def _yardstick(self) -> float:
        """The deviation of totals or the limit, whichever is less and is not 0."""
        return min(filter(None, (math.sqrt(self.variance), abs(self.limit))), default=0.0)

    def _error(self) -> float:
        """Return the excess over the limit, in yardsticks."""
        if not (self.mean_weight or self.gap_weight):
            return 0.0
        gap = self.gap
        if gap and self.mean_weight:  # A gap within its own noise counts for little.
            gap *= gap**2 / (gap**2 + 2 * self.gap_noise)
        excess = self.mean + gap + self.margin - self.limit
        yardstick = self._yardstick or abs(excess)
        return min(max(excess / yardstick, -_LARGEST_ERROR), _LARGEST_ERROR) if excess else 0.0

    def _follow_steps(self, batch: Batch, column: int, gamma: float, steps: int) -> None:
        costs = batch.costs[..., column][batch.valid[:-1]].astype(np.float64)
        kept = max(0.0, 1 - len(costs) / max(_FEWEST_STEPS, _SLOW * steps))
        self.count = kept * self.count + len(costs)
        self.cost = kept * self.cost + costs.sum()
        self.size = kept * self.size + np.abs(costs).sum()
        self.terminations = kept * self.terminations + np.count_nonzero(batch.terminated)
        self.ends = kept * self.ends + np.count_nonzero(batch.episode_lengths)
        self.largest = max(self.largest, np.abs(costs).max())
        discounting = max(1 - gamma, 1 / _LONGEST_HORIZON) * self.count
        self.offset = self.cost / (discounting + gamma * self.terminations)
        if self.largest:
            self.scale = 2 / max(self.unit, self.size / max(discounting, self.ends))

    def _follow_episodes(self, totals: np.ndarray, elapsed: float) -> None:
        slowly = math.exp(-elapsed / _SLOW)
        self.mean_weight *= math.exp(-elapsed / _QUICK)
        self.variance_weight *= slowly
        self.worst = self.mean + slowly * (self.worst - self.mean)
        if count := len(totals):
            before = self.mean if self.mean_weight else totals.mean()
            self.worst = max(self.worst if self.mean_weight else -math.inf, totals.max())
            if not self.mean_weight and self.gap_weight:  # So far the gap has stood for the whole total.
                self.gap -= before
            self.mean_weight, self.variance_weight = self.mean_weight + count, self.variance_weight + count
            self.mean += (totals.sum() - count * self.mean) / self.mean_weight
            self.variance += (np.square(totals - before).sum() - count * self.variance) / self.variance_weight


_KEPT = [field.name for field in fields(Multiplier)[2:]]


def carried_over(state: Mapping[str, float], names: Iterable[str]) -> dict[str, float]:
    """Return what a run that begins with this one's agent keeps of these multipliers."""
    kept = (f"{_PREFIX}{name}/{key}" for name in names for key in ("integral", "largest"))
    return {key: state[key] for key in kept if key in state}
