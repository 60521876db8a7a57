"""`estimate`: what a player would score, judged by a log alone."""

import math
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sounder._agent.agent import Agent
from sounder._config import schema
from sounder._data.dataset import as_dataset
from sounder._data.summary import rounded
from sounder._planning.player import searching_policy
from sounder._rollout.mapping import as_player
from sounder._tools import interval
from sounder._tools.estimate.exposure import Exposure, exposure_of, why_unknown
from sounder._tools.estimate.fitted_q import FittedQ
from sounder._tools.estimate.horizon import Horizon, horizon_of
from sounder._tools.estimate.residuals import local_bias, rare_events
from sounder._tools.estimate.support import Support, support_of
from sounder._tools.estimate.transitions import Transitions, transitions_of
from sounder.errors import ConfigError

_FITS, _DRAWS_FOR_A_STEP = 6, 8
_SLOW_BEYOND = 1500
_LARGE_SURPRISE = 0.95
"""A step that the log says little about may matter as much as this quantile of the log's own steps does."""
_SHRINKAGE = 0.1
"""All fits lean towards the log's own return, and may fall short of the player's gain by this share of it."""
_PRECISION = 0.01
"""No fit is trusted to be nearer than this share of the deviation of the log's returns."""


@dataclass(frozen=True)
class Estimate:
    """The result of `estimate`.

    Attributes:
        mean: The estimate of an episode's mean return.
        low, high: An interval that is meant to hold the true mean 19 times in 20.
        coverage: The share of the log's observations in which the log supports the player's action.
        reason: Why the log cannot tell, if it cannot. `mean` is then NaN, and the interval is infinite.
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
    that makes one. The return is undiscounted unless `gamma` is given. Episodes begin as the log's do, and have the
    time limit that those show. `max_steps` takes its place.

    See docs/plants.md#estimate-what-an-agent-is-worth.
    """
    if searching_policy(agent):
        raise ConfigError(
            "A Planner needs an environment to search, and a log has none. Estimate its agent instead."
        )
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
    if data._interface.next_masks or (isinstance(agent, Agent) and agent._interface.next_masks):
        raise ConfigError(
            "A log has what next_action_mask allowed only after the choices that it made, so it cannot show what "
            "another player would do. Use evaluate."
        )
    if data._interface.observations.lists:
        raise ConfigError(
            "estimate fits its values to observations of a fixed size, and this log's hold lists or graphs. Score the "
            "agent in an environment, with evaluate."
        )
    horizon = horizon_of(data, gamma, max_steps)
    if horizon.longest > _SLOW_BEYOND:
        advice = "max_steps= or gamma= would be quicker"
        print(
            f"sounder: estimating {horizon.longest:,} steps ahead, for up to a minute; {advice}...",
            file=sys.stderr,
        )
    log = transitions_of(agent, data, horizon.clock, deterministic, rng)
    support = support_of(log, rng)
    coverage = float(support.supported[log.steps].mean())
    exposure = exposure_of(log, support, horizon, gamma, rng)
    if reason := why_unknown(log, support, exposure, horizon):
        result = Estimate(math.nan, -math.inf, math.inf, coverage, reason)
        warnings.warn(str(result), stacklevel=2)
        return result
    mean, margin = _return(log, support, exposure, horizon, gamma, rng)
    return Estimate(mean, mean - margin, mean + margin, coverage)


def _return(
    log: Transitions,
    support: Support,
    exposure: Exposure,
    horizon: Horizon,
    gamma: float,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Return the mean of several fits, each to a resampled log, and the half width of its interval."""
    critic, blocks = FittedQ(log, log.rewards[:, None], horizon, gamma), log.blocks
    fits, surprises, residuals = [], [], np.zeros(len(blocks))
    for _ in range(_FITS):
        weights = rng.exponential(size=blocks.max() + 1)[blocks]
        critic.fit(rng.choice(log.steps, _DRAWS_FOR_A_STEP * len(blocks), p=weights / weights.sum()), rng)
        fits.append(critic.sums(log.starts)[:, 0])
        surprises.append(np.quantile(np.abs(critic.surprises()), _LARGE_SURPRISE))
        residuals += critic.residuals() / _FITS
    returns = critic.within(sums := np.array(fits), horizon.limits)
    # Averaging does not remove the log's luck, which the fits share, so their whole spread counts.
    of_fits = interval.t_quantile(_FITS - 1) * returns.mean(1).std(ddof=1) * math.sqrt(1 + 1 / _FITS)
    from_starts = interval.estimate(returns.mean(0).tolist())
    assert from_starts is not None
    of_guesses = (exposure.unsupported + exposure.at_the_edge) * np.mean(surprises)
    of_method = critic.blur(sums, horizon.limits) + _PRECISION * critic.scale
    of_method += _SHRINKAGE * abs(from_starts.mean - log.own_return(gamma, horizon.longest))
    of_method += exposure.steps * (
        local_bias(residuals[log.nearest(rng)]) + rare_events(residuals, support.alike)
    )
    if not horizon.is_known:
        of_method += abs(from_starts.mean - critic.within(sums, horizon.limits / 2).mean())
    return from_starts.mean, float(math.hypot(of_fits, from_starts.margin or 0) + of_guesses + of_method)
