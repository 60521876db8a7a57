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
    parser.add_argument("--episodes", default=20, help="episodes to play (default: 20)")
    parser.add_argument("--step-timeout", help="seconds after which a step or reset counts as hung")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _as_data(result: Evaluation) -> dict[str, Any]:
    return {"mean": result.mean, "std": result.std, **dataclasses.asdict(result)}


def run(arguments: argparse.Namespace) -> int:
    agent, (env, kwargs) = saved_agent.player(arguments), saved_agent.env(arguments)
    names = "episodes", "seed", "deterministic", "max_steps", "step_timeout"
    settings = {name: getattr(arguments, name) for name in names}
    result = sounder.evaluate(agent, env, env_kwargs=kwargs, **settings)
    means = {name: mean for name, mean in mean_numbers(result.infos).items() if math.isfinite(mean)}
    if arguments.json:
        each = {str(name): _as_data(own) for name, own in result.by_agent.items()}
        print(json.dumps(_as_data(result) | {"info": means} | ({"by_agent": each} if each else {})))
    else:
        print(
            result,
            *(f"  {name}: {own}" for name, own in result.by_agent.items()),
            *(f"  {name}: {mean:,.4g}" for name, mean in means.items()),
            sep="\n",
        )
    return 0
