"""`sounder tune ALGO ENV`."""

import argparse
import json
from collections import Counter
from typing import Any

from sounder._cli import several_runs, training_flags
from sounder._system import system
from sounder._tools.interval import estimate
from sounder._tools.tune import space as spaces
from sounder._tools.tune.driver import TRIAL_STEPS, describe, tune
from sounder.errors import ConfigError

_TRIALS, _SEEDS = 30, 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Search for good settings, starting from those given. --steps (here by default "
        f"{TRIAL_STEPS:,}) or --seconds is the budget of one trial."
    )
    parser.add_argument("--trials", metavar="N", help=f"trials in all (default: {_TRIALS})")
    parser.add_argument(
        "--vary", action="append", default=[], metavar="NAME=FORM", help=f"{spaces.FORMS}; repeatable"
    )
    parser.add_argument(
        "--fix", action="append", default=[], metavar="NAME", help="leave a setting as given; repeatable"
    )
    parser.add_argument("--only", action="store_true", help="search only what --vary names")
    parser.add_argument("--seeds", metavar="N", help=f"fresh seeds to run the best on (default: {_SEEDS})")
    parser.add_argument("--resume", choices=["auto"], help="continue the search in --out, if there is one")
    several_runs.add_jobs(parser)
    training_flags.configure(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.resume and not arguments.out:
        raise ConfigError("--resume auto needs --out, the folder to look in.")
    settings, out = training_flags.train_arguments(arguments), training_flags.new_folder(arguments, "-tune")
    with several_runs.resumable(out := out.expanduser()):
        result = tune(
            settings,
            spaces.build(settings["algo"], arguments.vary, arguments.fix, arguments.only),
            out,
            trials=several_runs.count(arguments, "trials") or _TRIALS,
            fresh_seeds=several_runs.count(arguments, "seeds") or _SEEDS,
            jobs=several_runs.count(arguments, "jobs"),
            resume=bool(arguments.resume),
        )
    print(json.dumps(result) if arguments.json else _text(result, arguments))
    return 0


def _text(result: dict[str, Any], arguments: argparse.Namespace) -> str:
    best, fresh = result["best"], result["fresh"]
    states = Counter(trial["state"] for trial in result["trials"])
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    lines = [
        f"{len(result['trials'])} trials: {counts}. Scores are the last {result['measure']}.",
        f"Best: trial {best['trial']}, which scored {best['score']:,.2f} with {describe(best)}.",
        "On fresh seeds, with a 95% t interval:",
        *(f"  {name:<6} {estimate(each['scores']) or 'no score'}" for name, each in fresh.items()),
    ]
    if "start" in fresh and None not in (means := [each["mean"] for each in fresh.values()]):
        lucky = means[0] >= means[1] if result["lower_is_better"] else means[0] <= means[1]
        if lucky:
            lines.append("The best trial was lucky: the start did as well.")
    command = ["sounder", "train", arguments.algo, arguments.env, "--config", result["config"]]
    for flag, limit in result["budget"].items():
        command += [f"--{flag}", str(limit)]
    for flag in ("model", "encoder", "init", *result["functions"]):
        command += [f"--{flag}", value] if (value := getattr(arguments, flag, None)) else []
    if arguments.partial:
        command.append("--partial")
    return "\n".join([*lines, f"Train with: {system.command_line(command)}"])
