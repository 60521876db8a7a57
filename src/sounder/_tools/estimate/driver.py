"""`estimate`: what a player would score, judged by a log alone."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from sounder._agent.agent import Agent
from sounder._config import schema
from sounder._data.dataset import as_dataset
from sounder._data.summary import rounded
from sounder._rollout.mapping import as_player
from sounder._tools import interval
from sounder._tools.estimate.fitted_q import FittedQ
from sounder._tools.estimate.horizon import Horizon, horizon_of
from sounder._tools.estimate.support import Support, support_of
from sounder._tools.estimate.transitions import Transitions, transitions_of
from sounder.errors import ConfigError

_FITS, _DRAWS_FOR_A_STEP = 6, 8
_MOST_UNSUPPORTED, _MOST_UNHEARD_OF, _MOST_OUTLASTING = 0.25, 0.2, 0.1
_MOST_AT_THE_EDGE = 0.05
_LARGE_SURPRISE = 0.95
"""A step that the log says little about may matter as much as this quantile of the log's own steps does."""
_PRECISION, _ROUNDING, _UNLIKE = 0.01, 1e-5, 4


@dataclass(frozen=True)
class Estimate:
    """An episode's mean return, with an interval from `low` to `high` that is meant to hold it 19 times in 20.

    `coverage` is the share of the log's observations in which the log supports the player's action. Where the log
    cannot tell, `reason` says why, `mean` is NaN and the interval is infinite.
    """

    mean: float
    low: float
    high: float
    coverage: float
    reason: str | None = None

    def __str__(self) -> str:
        if self.reason:
            return f"The log cannot tell this player's return (coverage {self.coverage:.0%}): {self.reason}."
        mean, low, high = map(rounded, (self.mean, self.low, self.high))
        return f"estimated return {mean}, from {low} to {high}; coverage {self.coverage:.0%}"


class _Exposure(NamedTuple):
    """The player's expected steps in an episode: all, and those of each kind that the log says little about."""

    steps: float
    unsupported: float
    unheard_of: float
    at_the_edge: float
    outlasting: float
    """The share of its episodes that are still under way near the horizon."""


def estimate(
    agent: Agent | Callable[..., Any] | Literal["random"],
    data: Any,
    gamma: float | None = None,
    *,
    deterministic: bool = True,
    max_steps: int | None = None,
    seed: int = 0,
) -> Estimate:
    """Estimate the mean return that `evaluate` would give, from a log alone, by fitted Q evaluation.

    `agent` may also be a function from an observation to an action, or "random". `data` is a `Dataset`, or anything
    that makes one. The return is undiscounted unless `gamma` is given. Episodes begin as the log's do, and are cut
    short where the log's are, or else after `max_steps`.
    """
    if as_player(agent) is None:
        raise ConfigError(
            "estimate takes an Agent, such as run.agent or sounder.load(path), a function from an observation to an "
            f"action, or 'random'. It cannot take {agent!r:.80}."
        )
    gamma = 1.0 if gamma is None else schema.read("gamma", schema.number(0, 1), gamma)
    max_steps = None if max_steps is None else schema.read("max_steps", schema.integer(), max_steps)
    rng = np.random.default_rng(schema.read("seed", schema.integer(0), seed or 0))
    if (data := as_dataset(data)).rewards is None:
        raise ConfigError("The log has no rewards. Name their column with Dataset(..., rewards=...).")
    horizon = horizon_of(data, gamma, max_steps)
    log = transitions_of(agent, data, horizon.clock, deterministic, rng)
    support = support_of(log, rng)
    coverage, exposure = (
        float(support.supported[log.steps].mean()),
        _exposure(log, support, horizon, gamma, rng),
    )
    if reason := _why_unknown(log, support, exposure, horizon):
        result = Estimate(math.nan, -math.inf, math.inf, coverage, reason)
        warnings.warn(str(result), stacklevel=2)
        return result
    mean, margin = _return(log, exposure, horizon, gamma, rng)
    return Estimate(mean, mean - margin, mean + margin, coverage)


def _exposure(
    log: Transitions, support: Support, horizon: Horizon, gamma: float, rng: np.random.Generator
) -> _Exposure:
    """Count steps as returns are summed. Each flag is the reward of the step that leads to it, which the log has."""
    flags = np.column_stack(
        [np.ones_like(log.goes_on), ~support.supported, support.unheard_of, support.at_the_edge]
    )
    counter = FittedQ(log, np.roll(flags, -1, axis=0) * log.goes_on[:, None], horizon, gamma)
    counter.fit(log.steps, rng)
    sums = counter.sums(log.starts).mean(0)
    later = counter.within(sums, horizon.limits if horizon.is_the_clock else horizon.limits - 1)
    steps, *others = (flags[log.starts].mean(0) + gamma * later).tolist()
    last_quarter = counter.within(sums[0], horizon.longest) - counter.within(sums[0], 0.75 * horizon.longest)
    return _Exposure._make([steps, *others, min(4 * float(last_quarter), steps) / horizon.longest])


def _why_unknown(log: Transitions, support: Support, exposure: _Exposure, horizon: Horizon) -> str | None:
    if exposure.unheard_of > _MOST_UNHEARD_OF:
        return "it takes actions that the log never does"
    if (share := exposure.unsupported / exposure.steps) > _MOST_UNSUPPORTED:
        return f"in about {min(share, 1):.0%} of its steps it would do what the log does not do there"
    if (share := 1 - support.supported[log.starts].mean()) > _MOST_UNSUPPORTED:
        return f"it would begin {share:.0%} of its episodes with an action that the log does not take there"
    if exposure.at_the_edge / exposure.steps > _MOST_AT_THE_EDGE:
        return "it heads for observations beyond those of the log"
    rewards, may_end_early = log.rewards[log.steps], not (horizon.clock or log.goes_on.all())
    if _ends_with_a_payment(log):
        return (
            "its episodes count as cut short, yet their last rewards are unlike the rest. If they end for good, tell "
            "Dataset so with terminations=True"
        )
    if not np.ptp(rewards) and not (rewards[0] and may_end_early):
        return f"every reward in it is {rewards[0]:g}, so it does not show what earns another"
    if not horizon.is_known and exposure.outlasting > _MOST_OUTLASTING:
        return "its episodes would outlast the log's, none of which reached a time limit. Give that as max_steps="
    return None


def _ends_with_a_payment(log: Transitions) -> bool:
    lasts = np.unique(log.ends) - 1
    cut, others = log.rewards[lasts[log.goes_on[lasts]]], log.rewards[np.setdiff1d(log.steps, lasts)]
    if len(cut) < 2 or len(others) < 2:
        return False
    return bool(
        abs(np.median(cut) - others.mean(dtype=float))
        > _UNLIKE * others.std(dtype=float) + _ROUNDING * abs(cut[0])
    )


def _return(
    log: Transitions, exposure: _Exposure, horizon: Horizon, gamma: float, rng: np.random.Generator
) -> tuple[float, float]:
    """Return the mean of several fits, each to a resampled log, and the half width of its interval."""
    critic, blocks = FittedQ(log, log.rewards[:, None], horizon, gamma), log.blocks
    fits, surprises = [], []
    for _ in range(_FITS):
        weights = rng.exponential(size=blocks.max() + 1)[blocks]
        critic.fit(rng.choice(log.steps, _DRAWS_FOR_A_STEP * len(blocks), p=weights / weights.sum()), rng)
        fits.append(critic.sums(log.starts)[:, 0])
        surprises.append(np.quantile(np.abs(critic.surprises()), _LARGE_SURPRISE))
    returns = critic.within(sums := np.array(fits), horizon.limits)
    # Averaging removes none of what the fits share, the log's luck and their bias, so their whole spread counts.
    of_fits = interval.t_quantile(_FITS - 1) * returns.mean(1).std(ddof=1) * math.sqrt(1 + 1 / _FITS)
    from_starts = interval.estimate(returns.mean(0).tolist())
    assert from_starts is not None
    of_guesses = (exposure.unsupported + exposure.at_the_edge) * np.mean(surprises)
    of_method = critic.blur(sums, horizon.limits) + _PRECISION * critic.scale
    if not horizon.is_known:
        of_method += abs(from_starts.mean - critic.within(sums, horizon.limits / 2).mean())
    return from_starts.mean, float(math.hypot(of_fits, from_starts.margin or 0) + of_guesses + of_method)
