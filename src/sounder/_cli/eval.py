"""`sounder eval RUN`."""

import argparse
import dataclasses
import json
import math
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import sounder
from sounder._cli import saved_agent
from sounder._rollout.outcomes import Evaluation, mean_numbers
from sounder._tools import limits as limited
from sounder._tools.interval import estimate


def configure(parser: argparse.ArgumentParser) -> None:
    saved_agent.add_play(parser)
    saved_agent.add_scoring(parser, episodes=20)


def _as_data(result: Evaluation) -> dict[str, Any]:
    return {"mean": result.mean, "std": result.std, **dataclasses.asdict(result)}


def _finite(numbers: Mapping[str, float]) -> dict[str, float]:
    return {name: number for name, number in numbers.items() if math.isfinite(number)}


def _against_limits(result: Evaluation, limits: limited.Limits) -> Iterator[str]:
    for name, limit in limits.items():
        total = statistics.fmean(sums := result.totals[name])
        interval = math.isfinite(total) and (guess := estimate(sums)) and guess.interval
        is_sure = bool(interval and limited.is_surely_within(sums, interval[1], limit))
        yield f"  total {name}: {total:,.4g}, {limited.against(total, limit, is_sure)}"


def _numbers(last: Mapping[str, float], totals: Mapping[str, float]) -> Iterator[str]:
    """The last value of a number that comes step by step says little, so its total stands beside it."""
    for name, value in last.items():
        total = totals.get(name, value)
        beside = "" if math.isclose(total, value) else f" at the end, {total:,.4g} in total"
        yield f"  {name}: {value:,.4g}{beside}"


def run(arguments: argparse.Namespace) -> int:
    agent, arena = saved_agent.player(arguments), saved_agent.arena(arguments)
    own = limited.limits_of(agent, dict(saved_agent.configs(arguments)).get(arguments.run))
    limits = limited.read_given(arguments.limits) or own
    names = "episodes", "seed", "deterministic", "opening", "max_steps", "step_timeout"
    settings = {name: getattr(arguments, name) for name in names}
    result = sounder.evaluate(agent, arena.env, env_kwargs=arena.kwargs, **settings).knowing(limits)
    absent = limited.notes_on_absent(limits, own, limited.incurred_in([result]))
    last = _finite(mean_numbers(result.infos))
    totals = {name: sum(sums) / len(sums) for name, sums in result.totals.items()}
    if arguments.json:
        each = {str(name): _as_data(own) for name, own in result.by_agent.items()}
        data = _as_data(result) | {"info": last, "totals": _finite(totals), "limits": limits}
        data |= {"within_limits": not limited.excess(totals, limits)}
        data |= {"env": arena.name, "env_kwargs": arena.kwargs}
        print(json.dumps(data | ({"by_agent": each} if each else {}), default=repr))
    else:
        print(
            result,
            *_against_limits(result, limits),
            *(f"  {name}: {own}" for name, own in result.by_agent.items()),
            *_numbers({name: x for name, x in last.items() if name not in limits}, _finite(totals)),
            *absent,
            *([f"Played on {arena.description}.", *arena.notes] if arena.kwargs or arena.notes else []),
            sep="\n",
        )
    return 0
