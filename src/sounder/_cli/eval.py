"""`sounder eval RUN`."""

import argparse
import dataclasses
import json
import math

import sounder
from sounder._cli import saved_agent


def configure(parser: argparse.ArgumentParser) -> None:
    saved_agent.add_agent(parser)
    saved_agent.add_env(parser)
    parser.add_argument("--episodes", default=20, help="episodes to play (default: 20)")
    parser.add_argument("--seed", default=0, help="seed of the first episode (default: 0)")
    parser.add_argument("--max-steps", help="cap on an episode (default: 30000)")
    parser.add_argument("--step-timeout", help="seconds after which a step or reset counts as hung")
    parser.add_argument(
        "--deterministic",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="take the likeliest action",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    from sounder._collect.evaluation import info_means  # It loads the kernels, which --help must not.

    agent, (env, kwargs) = saved_agent.agent(arguments), saved_agent.env(arguments)
    names = "episodes", "seed", "deterministic", "max_steps", "step_timeout"
    settings = {name: getattr(arguments, name) for name in names}
    result = sounder.evaluate(agent, env, env_kwargs=kwargs, **settings)
    means = {name: mean for name, mean in info_means(result).items() if math.isfinite(mean)}
    if arguments.json:
        print(
            json.dumps({"mean": result.mean, "std": result.std, **dataclasses.asdict(result), "info": means})
        )
    else:
        print(result, *(f"  {name}: {mean:,.4g}" for name, mean in means.items()), sep="\n")
    return 0
