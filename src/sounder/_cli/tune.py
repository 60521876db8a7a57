"""`sounder tune ALGO ENV`."""

import argparse
import json
from typing import Any

from sounder._cli import log_flags, several_runs, training_flags
from sounder._system import system
from sounder._tools.tune import space as spaces
from sounder._tools.tune.driver import FRESH_SEEDS, TRIAL_STEPS, TRIALS, tune
from sounder.errors import ConfigError

USUAL_FLAGS = (
    "--trials",
    "--vary",
    "--fix",
    "--only",
    "--seeds",
    "--jobs",
    "--resume",
    "--out",
    "--steps",
    "--seconds",
    "--env-kwargs",
    "--config",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Search for good settings, starting from those given. --steps (here by default "
        f"{TRIAL_STEPS:,}) or --seconds is the budget of one trial."
    )
    parser.add_argument("--trials", metavar="N", default=TRIALS, help=f"trials in all (default: {TRIALS})")
    parser.add_argument(
        "--vary", action="append", default=[], metavar="NAME=FORM", help=f"{spaces.FORMS}; repeatable"
    )
    parser.add_argument(
        "--fix", action="append", default=[], metavar="NAME", help="leave a setting as given; repeatable"
    )
    parser.add_argument("--only", action="store_true", help="search only what --vary names")
    parser.add_argument(
        "--seeds",
        metavar="N",
        default=FRESH_SEEDS,
        help=f"fresh seeds to run the best on (default: {FRESH_SEEDS})",
    )
    parser.add_argument("--resume", choices=["auto"], help="continue the search in --out, if there is one")
    several_runs.add_jobs(parser)
    training_flags.configure(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.resume and not arguments.out:
        raise ConfigError("--resume auto needs --out, the folder to look in.")
    settings, out = training_flags.train_arguments(arguments), training_flags.new_folder(arguments, "-tune")
    own = {
        name: getattr(arguments, name)
        for name in ("trials", "vary", "fix", "only", "seeds", "jobs", "resume")
    }
    with several_runs.resumable(out := out.expanduser()):
        tuning = tune(**settings, **own, out=out)
    result = tuning.to_dict()
    print(json.dumps(result) if arguments.json else f"{tuning}\nTrain with: {_command(result, arguments)}")
    return 0


def _command(result: dict[str, Any], arguments: argparse.Namespace) -> str:
    command = ["sounder", "train", arguments.algo, arguments.env, "--config", result["config"]]
    for flag, limit in result["budget"].items():
        command += [f"--{flag}", str(limit)]
    for flag in ("model", "encoder", "init", "data", "eval_env", *result["functions"]):
        command += [f"--{flag.replace('_', '-')}", value] if (value := getattr(arguments, flag, None)) else []
    command += log_flags.as_given(arguments)
    if arguments.partial:
        command.append("--partial")
    return system.command_line(command)
