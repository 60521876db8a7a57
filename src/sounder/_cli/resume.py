"""`sounder resume RUN`."""

import argparse
from typing import Any

import sounder
from sounder._algorithms.registry import NAMED
from sounder._cli import flags, log_flags, outcome, saved_agent, short_help
from sounder._config import user_code
from sounder._config.options import Options
from sounder._runs.folder import RunFolder

USUAL_FLAGS = (*short_help.RUN_FLAGS, "--env", "--env-kwargs", "--model", "--lr")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run folder; --steps and --seconds are totals")
    saved_agent.add_env(parser)
    flags.add_eval_env(parser)
    parser.add_argument("--algo", metavar="FILE.py:NAME", help="your own algorithm's class")
    parser.add_argument("--teacher", help=flags.TEACHER_HELP)
    log_flags.add_data(parser)
    flags.add_model(parser)
    flags.add_game(parser)
    flags.add_output(parser)
    flags.add_settings(parser, "run", [Options])
    flags.add_algorithm_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    config = RunFolder(arguments.run).config()
    has_env = arguments.env or "env" in config or "env" in config["code"]
    env, kwargs = saved_agent.env(arguments) if has_env else (None, {})
    settings: dict[str, Any] = flags.given(arguments, Options, *NAMED.values()) | {
        "env": env,
        "env_kwargs": kwargs or None,
        "eval_env": arguments.eval_env,
        "eval_env_kwargs": flags.eval_env_kwargs(arguments, config),
        "algo": arguments.algo and user_code.import_object(arguments.algo),
        "policies": flags.players(arguments) or None,
        "self_play": flags.self_play(arguments, config),
        "teacher": flags.teacher(arguments),
        "data": log_flags.dataset(arguments.data, arguments),
        "model": flags.model(arguments),
        "progress": arguments.progress,
    }
    return outcome.report(lambda: sounder.resume(arguments.run, **settings), arguments.json)
