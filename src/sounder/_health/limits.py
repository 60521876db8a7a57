"""Findings about a run's limits. Each is withdrawn if the run goes on and it stops being true."""

from collections.abc import Mapping, Sequence
from typing import Any

from sounder._config.measure import EVAL_TOTAL, is_within
from sounder._health.findings import Finding
from sounder.errors import _nearest

CODES = NOT_MET, MISSING = "limit_not_met", "cost_missing"


def limit_not_met(limits: Mapping[str, float], rows: Sequence[Mapping[str, Any]]) -> Finding:
    last: Mapping[str, Any] = next(
        (row for row in reversed(rows) if EVAL_TOTAL + next(iter(limits)) in row), {}
    )
    totals = {name: total for name in limits if (total := last.get(EVAL_TOTAL + name)) is not None}
    evidence = "No agent was shown to keep the limits, so the run gives its latest."
    if totals:
        sums = (
            f"{total:,.4g} of {name!r}, for a limit of {limits[name]:,.4g}" for name, total in totals.items()
        )
        evidence += f" Its last evaluation averaged {'; and '.join(sums)}."
    if all(is_within(total, limits[name]) for name, total in totals.items()):
        return Finding(
            NOT_MET,
            evidence,
            "There were too few episodes, for how much they differ, to be sure of it.",
            "Train for longer, or raise eval_episodes.",
        )
    return Finding(
        NOT_MET,
        evidence,
        "Either no policy can keep them, or this one has not learnt to yet.",
        "Check that info holds one step's cost and not a running total. Then train for longer, or raise the limit.",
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
