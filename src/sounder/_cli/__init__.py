"""The `sounder` command. Each command is a module with `configure(parser)` and `run(arguments)`.

One that trains also has its `USUAL_FLAGS`, which are all that its `--help` shows.
"""

import argparse
import atexit
import contextlib
import gc
import importlib
import io
import signal
import sys
from collections.abc import Sequence

from sounder._config.schema import require_known
from sounder._imports import without_collection
from sounder._process import streams
from sounder._process.save_signal import SaveSignal
from sounder._version import __version__
from sounder.errors import ConfigError, SounderError, _unknown

_COMMANDS = {
    "train": "train an agent",
    "imitate": "train an agent to act as a teacher does",
    "resume": "continue or extend a run",
    "eval": "score a trained agent",
    "compare": "score several agents and rules on the same episodes",
    "estimate": "score an agent or a rule by a log, with no environment",
    "watch": "see an agent play, or record it",
    "report": "write an HTML page about runs",
    "export": "write an agent as ONNX, C or NumPy",
    "check": "test an environment before a long run",
    "tune": "search for good settings",
    "search": "optimise a function of discrete choices",
}
_TRAINING = ("train", "imitate", "resume", "tune")
_UNATTENDED = (*_TRAINING, "search")
"""Their work is long and is kept in a folder, so it outlasts their output and a scheduler's warning."""


def _run(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="sounder", description="Fast parallel reinforcement learning.")
    parser.add_argument("--version", action="version", version=f"sounder {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    parsers = {
        name: commands.add_parser(
            name,
            help=summary,
            description=f"{summary.capitalize()}.",
            allow_abbrev=False,
            add_help=name not in _TRAINING,
        )
        for name, summary in _COMMANDS.items()
    }
    if not words or words[0].startswith("-"):
        parser.parse_args([word for word in words if word.startswith("-")] or ["--help"])
    if words[0] not in _COMMANDS:
        raise _unknown("command", words[0], _COMMANDS)
    with without_collection():
        command, own = importlib.import_module(f"sounder._cli.{words[0]}"), parsers[words[0]]
    command.configure(own)
    where = f"`{own.prog} --help` lists the flags."
    if words[0] in _TRAINING:
        from sounder._cli import short_help

        short_help.add(own, command.USUAL_FLAGS, words[1:])
        where = f"`{own.prog} --help` lists the usual flags, and --help-all the rest."
    arguments, extra = own.parse_known_intermixed_args(words[1:])
    if extra:
        flag = extra[0].partition("=")[0]
        require_known("flag", [flag], own._option_string_actions, where)
        own.error(f"unrecognised arguments: {' '.join(extra)}")
    return int(command.run(arguments) or 0)


def main(words: Sequence[str] | None = None) -> int:
    """Run the `sounder` command.

    A flag is a setting's name with hyphens, such as `--eval-every`. `--config` takes a run's `config.toml`, a part of
    one, or the name of a recipe in the package, and flags override it.

    Results go to stdout, as JSON under `--json`, and progress goes to stderr. The exit code is 0 for done, 1 for
    failed, 2 for wrong usage, and 128 plus the signal's number when a signal stopped it.

    Every command takes `--help`. For `train`, `tune`, `imitate` and `resume` it shows the dozen flags that most runs
    need, and `--help-all` shows every flag. `sounder train ppo --help` adds the flags of that algorithm, and so does
    `sounder tune ppo --help`.
    """
    atexit.register(gc.freeze)  # Spares a last collection over all that was imported, a fifth of a second.
    words = list(sys.argv[1:] if words is None else words)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # Windows writes to a file or pipe in a code page.
    with contextlib.ExitStack() as stack:
        if words and words[0] in _UNATTENDED:
            stack.enter_context(streams.forgiving())
            stack.enter_context(SaveSignal())  # Also for when there is nothing to save yet.
        try:
            return _run(words)
        except SounderError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2 if isinstance(error, ConfigError) else 1
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
