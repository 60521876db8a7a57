"""`sounder train ALGO ENV`."""

import argparse
import json

import sounder
from sounder._cli import outcome, several_runs, short_help, training_flags
from sounder.errors import ConfigError

USUAL_FLAGS = (*short_help.NEW_RUN_FLAGS, "--seeds", "--config", "--init")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--resume", choices=["auto"], help="continue the run in --out, if there is one")
    parser.add_argument("--seeds", metavar="N", help="train N seeds, from --seed upwards, into sub-folders")
    several_runs.add_jobs(parser)
    training_flags.configure(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.resume and not arguments.out:
        raise ConfigError("--resume auto needs --out, the folder to look in.")
    settings, out = training_flags.train_arguments(arguments), training_flags.new_folder(arguments)
    if arguments.seeds is None:
        if arguments.jobs is not None:
            raise ConfigError("--jobs is how many of --seeds run at once. For one run, use --workers.")
        return outcome.report(
            lambda: sounder.train(**settings, out=out, resume=arguments.resume), arguments.json
        )
    with several_runs.resumable(out := out.expanduser()):
        runs = sounder.train_seeds(
            **settings, seeds=arguments.seeds, jobs=arguments.jobs, out=out, resume=arguments.resume
        )
        saved = f"Saved in {out}. See the curves with: sounder report {out}"
        print(json.dumps(runs.to_dict()) if arguments.json else f"{runs}\n{saved}")
    return 0
