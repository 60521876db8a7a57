"""The short `--help` of the commands that train. They have too many flags to show at once."""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

from sounder._algorithms import registry
from sounder._cli import flags, log_flags
from sounder._learning.base import Offline

RUN_FLAGS = ("--steps", "--seconds", "--target", "--workers", "--eval-every")
"""Most runs need no others, whether they are new or resumed."""
NEW_RUN_FLAGS = (*RUN_FLAGS, "--out", "--seed", "--env-kwargs", "--hidden")
_NEED_AN_ENVIRONMENT = ("--target", "--workers", "--env-kwargs")
_WIDEST_FLAG = 34


def add(parser: argparse.ArgumentParser, usual: Sequence[str], words: Sequence[str]) -> None:
    """Have `--help` show the `usual` flags and those of an algorithm among the `words`, and `--help-all` every flag."""
    positionals = [str(action.metavar) for action in parser._actions if not action.option_strings]
    parser.usage = " ".join([parser.prog, *positionals, "[FLAG ...]"])
    parser.formatter_class = functools.partial(argparse.HelpFormatter, max_help_position=_WIDEST_FLAG)

    class ShortHelp(argparse.Action):
        def __call__(self, *_: Any, **__: Any) -> None:
            _shortened(parser, usual, words if "ALGO" in positionals else None).print_help()
            parser.exit()

    parser.add_argument("-h", "--help", action=ShortHelp, nargs=0, help="show the flags that most runs need")
    parser.add_argument("--help-all", action="help", help="show every flag")


def _shortened(
    parser: argparse.ArgumentParser, usual: Sequence[str], words: Sequence[str] | None
) -> argparse.ArgumentParser:
    """Return a parser to print. There are `words` if the command takes an algorithm."""
    name = next((key for key in map(registry.key_of, words or ()) if key in registry.NAMED), None)
    is_offline = name is not None and issubclass(registry.NAMED[name], Offline)
    if is_offline:
        usual = [flag for flag in (*usual, "--eval-env") if flag not in _NEED_AN_ENVIRONMENT]
    short = argparse.ArgumentParser(
        parser.prog, parser.usage, parser.description, formatter_class=parser.formatter_class, add_help=False
    )
    arguments, common = map(short.add_argument_group, ("arguments", "flags that most runs need"))
    for action in parser._actions:
        if not action.option_strings:
            arguments._add_action(action)
    for flag in usual:
        common._add_action(parser._option_string_actions[flag])
    if is_offline:
        log_flags.add_columns(short)
    short.epilog = f"`{parser.prog} --help-all` shows every flag."
    if name:
        flags.add_settings(short, f"flags of {name} (defaults follow from the task)", [registry.NAMED[name]])
    elif words is not None:
        short.epilog = f"`{parser.prog} ALGO --help` adds that algorithm's flags. {short.epilog}"
    return short
