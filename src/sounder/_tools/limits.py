"""How an agent stands against its limits, in the words that all the tools use."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sounder._config import schema
from sounder._config.measure import EVAL_TOTAL, Measure, is_within, read_limits
from sounder._rollout.outcomes import Evaluation
from sounder._runs.folder import RunFolder
from sounder._training.results import VERDICT
from sounder.errors import _nearest, _unknown

Limits = Mapping[str, float]


def excess(totals: Mapping[str, float], limits: Limits) -> float:
    """Return how far the totals are over their limits, as a sum of shares of those. NaN is infinitely far."""
    over = (
        (totals[name] - limit) / (abs(limit) or 1)
        for name, limit in limits.items()
        if not is_within(totals[name], limit)
    )
    return sum(share if share > 0 else float("inf") for share in over)


def is_surely_within(totals: Sequence[float], high: float, limit: float) -> bool:
    """`high` is the top of the mean's interval. Totals that are all 0 have none, and leave a chance of `3 / n`."""
    return is_within(high if any(totals) or limit <= 0 else 3 / len(totals), limit)


def against(total: float, limit: float, is_sure: bool) -> str:
    if not is_within(total, limit):
        return f"OVER {limit:g}"
    return f"within {limit:g}" + ("" if is_sure else ", but not surely")


def strictest(several: Iterable[Limits]) -> dict[str, float]:
    lowest: dict[str, float] = {}
    for limits in several:
        lowest |= {name: min(limit, lowest.get(name, limit)) for name, limit in limits.items()}
    return lowest


def limits_of(player: Any, config: Mapping[str, Any] | None) -> dict[str, float]:
    """Return those of a player, or of a game's players by agent. Its run has the last word, since they may change."""
    from sounder._agent.agent import Agent  # It loads the kernels, which --help need not.

    if config is not None:
        return dict(Measure.of(config).limits)
    players = player.values() if isinstance(player, Mapping) else [player]
    return strictest(each.limits for each in players if isinstance(each, Agent))


def read_given(given: Any) -> dict[str, float] | None:
    """Return the limits that the user sets for an evaluation. None leaves the agents their own."""
    return None if given is None else schema.read("limits", read_limits, given) or {}


def incurred_in(evaluations: Iterable[Evaluation]) -> list[str]:
    """Return the numbers in `info` whose sum was not 0 in some episode."""
    return list({name: None for each in evaluations for name, sums in each.totals.items() if any(sums)})


def notes_on_absent(limited: Iterable[str], own: Iterable[str], incurred: Sequence[str]) -> list[str]:
    """Return a note for each limited cost that was never `incurred`, and refuse a likely slip for one that was.

    The agents' `own` names were trained with, so they are no slips.
    """
    absent, own = [name for name in limited if name not in incurred], set(own)
    for name in absent:
        if name not in own and _nearest(name, incurred):
            raise _unknown("cost", name, incurred)
    return [f"No episode had any {name!r} in its infos, so that total is 0." for name in absent]


class Deployed(NamedTuple):
    """The agent that a run with limits gives: the `row` of its evaluation, and whether that showed it `is_within`."""

    measure: Measure
    row: Mapping[str, Any]
    is_within: bool

    @classmethod
    def of(cls, measure: Measure, rows: Sequence[Mapping[str, Any]], folder: Path | None) -> "Deployed":
        """It is the best that keeps the limits, or else the latest. A folder knows which ones it still has."""
        evaluated = {row["steps"]: row for row in rows if row.get("eval_return") is not None}
        last = next(reversed(evaluated.values()), {})
        if VERDICT in last:  # The winner of "auto" was scored afresh.
            chosen = last
        elif folder and (best := RunFolder(folder).best()):
            chosen = evaluated.get(best["steps"], {})
        else:
            chosen = measure.deployed_row(rows) or {}
        return cls(measure, chosen, True) if measure.keeps_limits(chosen) else cls(measure, last, False)

    @property
    def score(self) -> float | None:
        """Its value of the measure, if it keeps the limits."""
        return self.row.get(self.measure.column) if self.is_within else None

    @property
    def totals(self) -> dict[str, float]:
        """Its mean totals. There are none before its first evaluation."""
        names = (name for name, _ in self.measure.limits if EVAL_TOTAL + name in self.row)
        return {name: self.row[EVAL_TOTAL + name] for name in names}

    def standings(self) -> dict[str, str]:
        """Return each total in words, beside its limit."""
        limits, said = dict(self.measure.limits), {}
        for name, total in self.totals.items():
            is_sure = self.measure._replace(limits=((name, limits[name]),)).keeps_limits(self.row)
            said[name] = f"{total:,.4g}, {against(total, limits[name], is_sure)}"
        return said

    def to_dict(self) -> dict[str, Any]:
        return {
            "eval_return": self.row.get("eval_return"),
            "totals": self.totals,
            "within_limits": self.is_within,
        }

    def __str__(self) -> str:
        return "; ".join(f"total {name} {standing}" for name, standing in self.standings().items())
