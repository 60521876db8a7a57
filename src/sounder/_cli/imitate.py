"""`sounder imitate TEACHER ENV`."""

import argparse

import sounder
from sounder._algorithms.imitation import Imitation
from sounder._cli import flags, outcome, short_help, training_flags
from sounder._config.options import Options
from sounder._models.model import Model

USUAL_FLAGS = (*short_help.NEW_RUN_FLAGS, "--lr", "--minibatch", "--updates-per-step")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("teacher", metavar="TEACHER", help=flags.TEACHER_HELP)
    training_flags.add_env_and_out(parser)
    flags.add_env_kwargs(parser)
    flags.add_model(parser)
    flags.add_output(parser)
    flags.add_settings(parser, "run", [Options])
    flags.add_settings(parser, "learning", [Imitation])
    flags.add_settings(parser, "model", [Model])
    parser.set_defaults(algo="imitation")


def run(arguments: argparse.Namespace) -> int:
    settings = flags.given(arguments, Options, Imitation) | {
        "model": training_flags.one_model(flags.model(arguments), flags.given(arguments, Model)),
        "env_kwargs": flags.env_kwargs(arguments),
        "out": training_flags.new_folder(arguments),
        "progress": arguments.progress,
    }
    teacher = flags.teacher(arguments)
    return outcome.report(lambda: sounder.imitate(arguments.env, teacher, **settings), arguments.json)
