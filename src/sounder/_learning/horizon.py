"""The default discount, and what keeps its horizon, 1 / (1 - discount), no longer than a run has use for.

What these functions remember is in an algorithm's `state`, and so is saved.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from sounder._config.schedules import Progress
    from sounder._data.batch import Batch

GAMMA = 0.999
_EPISODES_AHEAD, _SHORTEST, _KEPT_OF_AN_EPISODE = 4, 100, 0.95
"""Under a horizon of four episodes, a payoff at the end of one keeps 78% of its worth."""
_FIRST_HORIZON, _SHARE_OF_THE_RUN, _MOST_STEPS = 50, 0.6, 1_000_000
"""A growing horizon is full after this share of the run or this many steps, whichever comes first."""


def discount(algorithm: Any, state: dict[str, float], batch: Batch, progress: Progress) -> float:
    """Return the discount for the update on this batch."""
    limit = episodes_ahead(state, batch) if algorithm.limit_horizon else math.inf
    if algorithm.grow_horizon:
        limit = min(limit, growing(state, progress))
    return min(algorithm.gamma, 1 - 1 / limit)


def episodes_ahead(state: dict[str, float], batch: Batch) -> float:
    """Return a horizon of a few times the length of the episode that a typical recent step was in.

    One that is far longer would leave an agent in no hurry to reach a goal. An episode that ran into its time limit
    with no return counts as having no length: that is what an agent does that sees no need to hurry.
    """
    if count := np.count_nonzero(batch.episode_lengths):
        ended, kept = batch.episode_lengths > 0, _KEPT_OF_AN_EPISODE**count
        lengths = batch.episode_lengths[ended]
        counted = lengths * (batch.terminated[ended] | (batch.episode_returns[ended] != 0))
        state["episode_steps"] = kept * state.get("episode_steps", 0.0) + float(lengths.sum())
        state["episode_squares"] = kept * state.get("episode_squares", 0.0) + float(lengths @ counted)
    if "episode_steps" not in state:
        return math.inf
    return max(_SHORTEST, _EPISODES_AHEAD * state["episode_squares"] / state["episode_steps"])


def growing(state: dict[str, float], progress: Progress) -> float:
    """Return a horizon that grows geometrically to that of the default discount, and then has no limit.

    Near rewards are the easiest to learn from. And under a long horizon from the start, staying alive pays so well
    that a robot settles for standing. It does not shrink when a run is extended.
    """
    grown = max(progress.fraction / _SHARE_OF_THE_RUN, progress.steps / _MOST_STEPS)
    grown = state["horizon_grown"] = max(grown, state.get("horizon_grown", 0.0))
    return _FIRST_HORIZON ** (1 - grown) / (1 - GAMMA) ** grown if grown < 1 else math.inf
