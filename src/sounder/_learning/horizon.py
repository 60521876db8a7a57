"""The default discount, and what keeps its horizon, 1 / (1 - discount), no longer than a run has use for.

Horizons are in steps. Where steps have durations, those are steps of the recent mean duration. What these functions
remember is in an algorithm's `state`, and so is saved.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from sounder._data import durations

if TYPE_CHECKING:
    from sounder._config.schedules import Progress
    from sounder._data.batch import Batch

GAMMA = 0.999
GROWN, PAYS_LATE, MEAN_DURATION = "horizon_grown", "pays_late", "mean_duration"
LATEST = "latest_discount"
_EPISODES_AHEAD, _SHORTEST, _KEPT_OF_AN_EPISODE = 4, 100, 0.95
"""Under a horizon of four episodes, a payoff at the end of one keeps 78% of its worth."""
_RECENT_STEPS = 10_000
_SHARE_OF_THE_RUN, _MOST_STEPS = 0.6, 1_000_000
"""A growing horizon is full after this share of the run or this many steps, whichever comes first."""
_STEPS_FOR_A_STEP_AHEAD, _PAYOFFS_AHEAD, _STEPS_OF_EVIDENCE = 1000, 10, 50_000


def discount(
    algorithm: Any, state: dict[str, float], batch: Batch, progress: Progress, gap: Callable[[Batch], float]
) -> float:
    """Return the discount for the update on this batch. `gap` gives its `reward_gap`."""
    limit = algorithm.longest_horizon(episode_length(state, batch)) if algorithm.limit_horizon else math.inf
    if is_kept_short(algorithm, state):
        far_enough = _PAYOFFS_AHEAD * unevenness(state, batch), progress.steps / _STEPS_FOR_A_STEP_AHEAD
        limit = min(limit, max(algorithm.horizon_of_even_rewards, *far_enough))
    if algorithm.grow_horizon and (grown := growth(state, progress)) < 1:
        last = min(limit, 1 / (1 - GAMMA))
        first = min(first_horizon(state, batch), algorithm.longest_first_horizon)
        first = min(max(first, _EPISODES_AHEAD * gap(batch)), last)
        limit = first ** (1 - grown) * last**grown
    return min(algorithm.gamma, (1 - 1 / limit) ** (1 / units_in_a_step(algorithm, state)))


def follow_durations(state: dict[str, float], batch: Batch, taken: np.ndarray) -> None:
    """Keep the mean of the recent steps' durations, of which this batch has those `taken`."""
    kept = max(0.0, 1 - taken.size / _STEPS_OF_EVIDENCE)
    totals = durations.sums(taken, batch.valid[:-1], batch.terminated).sum(1)
    totals += kept * np.array([state.get("recent_time", 0.0), state.get("recent_timed_steps", 0.0)])
    state["recent_time"], state["recent_timed_steps"] = totals.tolist()
    state[MEAN_DURATION] = float(durations.mean_of(totals))


def unit_of_time(algorithm: Any, state: dict[str, float]) -> float:
    """Return the duration of a step whose discount is gamma."""
    return state.get(MEAN_DURATION, 1.0) if algorithm.relative_gamma else 1.0


def units_in_a_step(algorithm: Any, state: dict[str, float]) -> float:
    """Return the power of gamma by which a step of mean duration is discounted."""
    return state.get(MEAN_DURATION, 1.0) / unit_of_time(algorithm, state)


def is_kept_short(algorithm: Any, state: dict[str, float]) -> bool:
    """Return whether the algorithm wants a short horizon, and the run has yet to show that this hides a payoff."""
    return (
        bool(algorithm.limit_horizon)
        and algorithm.horizon_of_even_rewards < math.inf
        and PAYS_LATE not in state
    )


def episodes_ahead(length: float) -> float:
    """Return a horizon of a few episodes. One that is far longer would leave an agent in no hurry to reach a goal."""
    return max(_SHORTEST, _EPISODES_AHEAD * length)


def episode_length(state: dict[str, float], batch: Batch) -> float:
    """Return the length of the episode that a typical recent step was in, or inf until one has ended.

    An episode that ran into its time limit with no return counts as having no length: that is what an agent does that
    sees no need to hurry.
    """
    if count := np.count_nonzero(batch.episode_lengths):
        ended, kept = batch.episode_lengths > 0, _KEPT_OF_AN_EPISODE**count
        lengths = batch.episode_lengths[ended]
        counted = lengths * (batch.terminated[ended] | (batch.episode_returns[ended] != 0))
        state["episode_steps"] = kept * state.get("episode_steps", 0.0) + float(lengths.sum())
        state["episode_squares"] = kept * state.get("episode_squares", 0.0) + float(lengths @ counted)
    if "episode_steps" not in state:
        return math.inf
    return state["episode_squares"] / state["episode_steps"]


def unevenness(state: dict[str, float], batch: Batch) -> float:
    """Return the mean square of recent rewards over the square of their mean size.

    It is 1 if they are all as large, and n if one step in n pays. So it also shows a rare payoff among small costs.
    """
    sizes = np.abs(batch.rewards[batch.valid[:-1]], dtype=np.float64)
    kept = max(0.0, 1 - len(sizes) / _STEPS_OF_EVIDENCE)
    for name, amount in {"count": len(sizes), "sizes": sizes.sum(), "squares": sizes @ sizes}.items():
        state[f"reward_{name}"] = kept * state.get(f"reward_{name}", 0.0) + float(amount)
    total = state["reward_sizes"]
    return state["reward_count"] / total * state["reward_squares"] / total if total else math.inf


def reward_gap(state: dict[str, float], batch: Batch) -> float:
    """Return the usual number of steps from one reward to the next, or else 1 if episodes do not terminate.

    Where that is long, nothing but a late payoff can be learnt from, and a short horizon or trace only hides it.
    """
    kept = max(0.0, 1 - batch.rewards.size / _RECENT_STEPS)
    state["recent_steps"] = kept * state.get("recent_steps", 0.0) + int(np.count_nonzero(batch.valid[:-1]))
    state["recent_rewarded"] = kept * state.get("recent_rewarded", 0.0) + int(np.count_nonzero(batch.rewards))
    if count := np.count_nonzero(batch.episode_lengths):
        length = int(batch.episode_lengths.sum(where=batch.terminated)) / count
        before = state.get("terminated_length", length)
        state["terminated_length"] = float(length + _KEPT_OF_AN_EPISODE**count * (before - length))
    gap = state["recent_steps"] / max(state["recent_rewarded"], 1.0)
    return max(1.0, min(gap, state.get("terminated_length", 0.0)))


def first_horizon(state: dict[str, float], batch: Batch) -> float:
    """Return a horizon within a recent episode, from which the rewards of a dense task are the easiest to learn.

    Past a time limit there is only the critic's guess, which a third of the limit keeps to 5% of an episode's first
    value. An episode that terminates may be short only because the policy is still bad. But a horizon that spans a
    long one pays so well for staying alive that a robot settles for standing.
    """
    ended = batch.episode_lengths > 0
    for length, terminated in zip(
        batch.episode_lengths[ended].tolist(), batch.terminated[ended], strict=True
    ):
        horizon = max(length / 2, min(length, _SHORTEST), _SHORTEST / 2) if terminated else max(length / 3, 8)
        mean = state.get("horizon", horizon)
        state["horizon"] = horizon + _KEPT_OF_AN_EPISODE * (mean - horizon)
    return state.get("horizon", math.inf)


def growth(state: dict[str, float], progress: Progress) -> float:
    """Return how far the horizon has grown, from 0 to 1. It does not shrink when a run is extended."""
    grown = max(progress.fraction / _SHARE_OF_THE_RUN, progress.steps / _MOST_STEPS, state.get(GROWN, 0.0))
    state[GROWN] = min(grown, 1.0)
    return state[GROWN]
