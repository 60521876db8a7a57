"""`sounder train ALGO ENV`."""

import argparse

import sounder
from sounder._cli import outcome, training_flags
from sounder.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--resume", choices=["auto"], help="continue the run in --out, if there is one")
    training_flags.configure(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.resume and not arguments.out:
        raise ConfigError("--resume auto needs --out, the folder to look in.")
    settings, out = training_flags.train_arguments(arguments), training_flags.new_folder(arguments)
    return outcome.report(lambda: sounder.train(**settings, out=out, resume=arguments.resume), arguments.json)
