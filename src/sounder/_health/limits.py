"""Findings about a run's limits. Each is withdrawn if the run goes on and it stops being true."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from sounder._config.measure import EVAL_TOTAL, RETURN_ERROR, is_within
from sounder._health.findings import Finding
from sounder.errors import _nearest

CODES = NOT_MET, MISSING, GIVEN_UP = "limit_not_met", "cost_missing", "return_given_up"
_FEWEST_RIVALS, _STANDARD_ERRORS, _LARGE_SHARE = 3, 2, 0.2
_FEWEST_FIRST_EPISODES, _LITTLE_USED = 2, 0.25
_Rows = Sequence[Mapping[str, Any]]


def _beside(totals: Mapping[str, float], limits: Mapping[str, float]) -> str:
    return "; and ".join(
        f"{x:,.4g} of {name!r}, for a limit of {limits[name]:,.4g}" for name, x in totals.items()
    )


def limit_not_met(limits: Mapping[str, float], rows: _Rows) -> Finding:
    evidence = "No agent was shown to keep the limits, so the run gives its latest."
    last = next((row for row in reversed(rows) if all(EVAL_TOTAL + name in row for name in limits)), None)
    if not last:
        return Finding(
            NOT_MET, evidence, "The run ended before its first evaluation.", "Let it run to its end."
        )
    totals = {name: last[EVAL_TOTAL + name] for name in limits}
    evidence += f" Its last evaluation averaged {_beside(totals, limits)}."
    if all(is_within(total, limits[name]) for name, total in totals.items()):
        return Finding(
            NOT_MET,
            evidence,
            "There were too few episodes, for how large a cost can be, to be sure of it.",
            "Train for longer, or raise eval_episodes.",
        )
    return Finding(
        NOT_MET,
        evidence,
        "Either no policy can keep them, or this one has not learnt to yet.",
        "Check that info holds one step's cost and not a running total. Then train for longer, or raise the limit.",
    )


def return_given_up(limits: Mapping[str, float], rows: _Rows, given: Mapping[str, Any]) -> Finding | None:
    """Compare the agent that is `given` with those of the run's second half, which straddle the limits."""
    half, columns = rows[-1]["steps"] / 2, [EVAL_TOTAL + name for name in limits]
    rivals = [row for row in rows if row["steps"] > half and all(column in row for column in columns)]
    if len(rivals) < _FEWEST_RIVALS:
        return None
    returns = [row["eval_return"] for row in rivals]
    mean, error = statistics.fmean(returns), statistics.stdev(returns) / math.sqrt(len(returns))
    noise = _STANDARD_ERRORS * math.hypot(error, given[RETURN_ERROR])
    if mean - given["eval_return"] <= max(noise, _LARGE_SHARE * abs(mean)):
        return None
    totals = {name: statistics.fmean(row[EVAL_TOTAL + name] for row in rivals) for name in limits}
    return Finding(
        GIVEN_UP,
        f"The best agent that was shown to keep the limits is from step {given['steps']:,}, and earns "
        f"{given['eval_return']:,.4g}. Those of the run's second half averaged {mean:,.4g}, with "
        f"{_beside(totals, limits)}.",
        "They were over a limit, or too near it for a test to tell.",
        "Train for longer, or raise eval_episodes.",
    )


def nothing_earned(
    limits: Mapping[str, float], rows: _Rows, given: Mapping[str, Any], untrained: Sequence[float]
) -> Finding | None:
    """Tell an agent that keeps the limits by doing nothing, where the run has no better one to compare it with.

    A limit may rightly cost more than the `untrained` agent's returns, but then the best agent uses it up.
    """
    earned, totals = given["eval_return"], {name: given[EVAL_TOTAL + name] for name in limits}
    evidence = f"The best agent that was shown to keep the limits earns {earned:,.4g}, with {_beside(totals, limits)}."
    seen = [*untrained, *(row["eval_return"] for row in rows if row.get("eval_return") is not None)]
    if earned or given[RETURN_ERROR] or min(seen) < 0:  # Among penalties, 0 may be the best that there is.
        is_slack = all(
            limits[name] - x > (1 - _LITTLE_USED) * abs(limits[name]) for name, x in totals.items()
        )
        if not is_slack or len(untrained) < _FEWEST_FIRST_EPISODES:
            return None
        mean, error = statistics.fmean(untrained), statistics.stdev(untrained) / math.sqrt(len(untrained))
        if earned > mean + error:
            return None
        evidence += f" The first {len(untrained)} episodes, played nearly at random, averaged {mean:,.4g}."
    return Finding(
        GIVEN_UP,
        evidence,
        "It keeps them by doing next to nothing, and the run has not learnt to earn within them.",
        "Train for several times as long. If that does not help, begin with a looser limit and resume under this one.",
    )


def cost_missing(name: str, reported: Sequence[str], is_over: bool) -> Finding | None:
    """A cost may be left out while it is 0. So until the run `is_over`, only a likely misspelling counts."""
    if not ((close := _nearest(name, reported)) or is_over):
        return None
    return Finding(
        MISSING,
        f"{name!r} has a limit, and no step has reported such a cost.",
        "Unless the environment leaves it out while it is 0, the limit holds nothing.",
        f"Did you mean {close!r}?" if close else f"The numbers in info are: {', '.join(reported) or 'none'}.",
    )


def cost_missing_from_evaluation(name: str) -> Finding:
    return Finding(
        MISSING,
        f"Training reports {name!r}, and no step of eval_env has, even under random play.",
        "So no evaluation can show that its limit is kept.",
        "Have eval_env put that cost in info, also when it is 0.",
    )
