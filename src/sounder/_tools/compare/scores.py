"""Scores by seed and by episode, and the interval of their mean.

A score is modelled as a sum of effects: of the training seed, of the episode, and of the two together. Everyone plays
the same episodes, so what those have in common cancels in a difference. The seeds of two players are independent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sounder._tools.interval import t_quantile


class Interval(NamedTuple):
    """A mean and the ends of its 95% interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Scores:
    """`by_episode` is `[episode]`, a mean over all seeds.

    `by_seed` has, for each player whose seeds bear on the scores, `[seed, episode]`: the mean over the others' seeds.
    `known` is how many episodes had the measure.
    """

    by_episode: np.ndarray
    by_seed: dict[str, np.ndarray]
    known: int

    @classmethod
    def of(cls, values: np.ndarray, players: Sequence[str]) -> "Scores":
        """Return the scores for `values`, which have an axis of seeds for each of the `players`, and then episodes.

        A mean is over the values that are not NaN. They are spread over all episodes, as the delta method has it for
        a ratio, so that the mean and its variance are right and the episodes stay paired.
        """
        present = np.isfinite(values)
        mean = values[present].mean() if present.any() else math.nan
        if not present.all():
            values = mean + np.where(present, (values - mean) * present.size / max(1, present.sum()), 0)
        axes = range(len(players))
        by_seed = {
            name: values.mean(tuple(other for other in axes if other != axis))
            for axis, name in enumerate(players)
        }
        return cls(values.mean(tuple(axes)), by_seed, int(present.any(tuple(axes)).sum()))

    @property
    def mean(self) -> float:
        return float(self.by_episode.mean())

    def interval(self) -> Interval:
        """Return the mean, with a margin for the seeds and one for the episodes, added in squares (Banerjee, 1961).

        Each margin has the t quantile of its own sample, so many episodes lend no confidence to a few seeds.
        """
        if math.isnan(self.mean) or self.known < 2:
            return Interval(self.mean, math.nan, math.nan)
        episodes, sampled = len(self.by_episode), [x for x in self.by_seed.values() if len(x) > 1]
        # The interaction is part of the spread of the seeds' means, and must not be counted twice.
        of_episodes = self.by_episode.var(ddof=1) / episodes - sum(_interaction(x) / x.size for x in sampled)
        square = t_quantile(self.known - 1) ** 2 * max(0, of_episodes)
        of_seeds = np.array([x.mean(1).var(ddof=1) / len(x) for x in sampled])
        if of_seeds.sum() > 0:
            freedoms = np.array([len(x) - 1 for x in sampled])
            welch = 1 / ((of_seeds / of_seeds.sum()) ** 2 / freedoms).sum()
            # Welch's rule trusts a small sample that happens to be tight, if a large one stands beside it.
            square += t_quantile(min(welch, 2 * freedoms.min())) ** 2 * of_seeds.sum()
        return Interval(self.mean, self.mean - math.sqrt(square), self.mean + math.sqrt(square))


def combined(parts: Sequence[Scores], weights: Sequence[float]) -> Scores:
    """Return the weighted sum of scores on the same episodes."""
    pairs = list(zip(parts, weights, strict=True))
    by_seed = {name: np.zeros_like(own) for part in parts for name, own in part.by_seed.items()}
    for part, weight in pairs:
        for name, total in by_seed.items():
            total += weight * part.by_seed.get(name, part.by_episode)
    by_episode = np.sum([weight * part.by_episode for part, weight in pairs], 0)
    return Scores(by_episode, by_seed, min(part.known for part in parts))


def _interaction(values: np.ndarray) -> float:
    """Return the mean square of what neither the seed nor the episode explains, in `[seed, episode]`."""
    rest = values - values.mean(0) - values.mean(1, keepdims=True) + values.mean()
    return float((rest**2).sum()) / ((len(values) - 1) * (values.shape[1] - 1))
