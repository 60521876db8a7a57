"""`sounder eval RUN`."""

import argparse
import dataclasses
import json
import math
from typing import Any

import sounder
from sounder._cli import saved_agent
from sounder._rollout.outcomes import Evaluation, mean_numbers


def configure(parser: argparse.ArgumentParser) -> None:
    saved_agent.add_play(parser)
    saved_agent.add_scoring(parser, episodes=20)


def _as_data(result: Evaluation) -> dict[str, Any]:
    return {"mean": result.mean, "std": result.std, **dataclasses.asdict(result)}


def run(arguments: argparse.Namespace) -> int:
    agent, arena = saved_agent.player(arguments), saved_agent.arena(arguments)
    names = "episodes", "seed", "deterministic", "max_steps", "step_timeout"
    settings = {name: getattr(arguments, name) for name in names}
    result = sounder.evaluate(agent, arena.env, env_kwargs=arena.kwargs, **settings)
    means = {name: mean for name, mean in mean_numbers(result.infos).items() if math.isfinite(mean)}
    if arguments.json:
        each = {str(name): _as_data(own) for name, own in result.by_agent.items()}
        data = _as_data(result) | {"info": means, "env": arena.name, "env_kwargs": arena.kwargs}
        print(json.dumps(data | ({"by_agent": each} if each else {}), default=repr))
    else:
        print(
            result,
            *(f"  {name}: {own}" for name, own in result.by_agent.items()),
            *(f"  {name}: {mean:,.4g}" for name, mean in means.items()),
            *([f"Played on {arena.description}.", *arena.notes] if arena.kwargs or arena.notes else []),
            sep="\n",
        )
    return 0
