"""How much of a player's episode would pass where the log says little, and whether that rules out an estimate."""

from typing import NamedTuple

import numpy as np

from sounder._tools.estimate.fitted_q import FittedQ
from sounder._tools.estimate.horizon import Horizon
from sounder._tools.estimate.support import Support
from sounder._tools.estimate.transitions import Transitions

_MOST_UNHEARD_OF = 0.2
"""Steps in an episode."""
_MOST_UNSUPPORTED, _MOST_AT_THE_EDGE = 0.25, 0.05
"""Shares of an episode's steps."""
_MOST_OUTLASTING = 0.1
_UNLIKE, _ROUNDING = 4, 1e-5
"""A reward is unlike others if it is so many of their deviations away."""


class Exposure(NamedTuple):
    """The player's expected steps in an episode: all, and those of each kind that the log says little about."""

    steps: float
    unsupported: float
    unheard_of: float
    at_the_edge: float
    """Only those count that are more than the log has itself."""
    outlasting: float
    """The share of its episodes that are still under way near the horizon."""


def exposure_of(
    log: Transitions, support: Support, horizon: Horizon, gamma: float, rng: np.random.Generator
) -> Exposure:
    """Count steps as returns are summed. Each flag is the reward of the step that leads to it, which the log has."""
    flags = np.column_stack(
        [np.ones_like(log.goes_on), ~support.supported, support.unheard_of, support.at_the_edge]
    )
    counter = FittedQ(log, np.roll(flags, -1, axis=0) * log.goes_on[:, None], horizon, gamma)
    counter.fit(log.steps, rng)
    sums = counter.sums(log.starts).mean(0)
    later = counter.within(sums, horizon.limits if horizon.is_the_clock else horizon.limits - 1)
    steps, unsupported, unheard_of, at_the_edge = (flags[log.starts].mean(0) + gamma * later).tolist()
    at_the_edge = max(0.0, at_the_edge - steps * float(support.at_the_edge[log.steps].mean()))
    last_quarter = counter.within(sums[0], horizon.longest) - counter.within(sums[0], 0.75 * horizon.longest)
    outlasting = min(4 * float(last_quarter), steps) / horizon.longest
    return Exposure(steps, unsupported, unheard_of, at_the_edge, outlasting)


def why_unknown(log: Transitions, support: Support, exposure: Exposure, horizon: Horizon) -> str | None:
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
    lasts = np.unique(log.ends[log.steps]) - 1
    cut, others = log.rewards[lasts[log.goes_on[lasts]]], log.rewards[np.setdiff1d(log.steps, lasts)]
    if len(cut) < 2 or len(others) < 2:
        return False
    return bool(
        abs(np.median(cut) - others.mean(dtype=float))
        > _UNLIKE * others.std(dtype=float) + _ROUNDING * abs(cut[0])
    )
