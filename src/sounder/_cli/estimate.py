"""`sounder estimate PLAYER LOG`."""

import argparse
import dataclasses
import json
import math
import warnings

import sounder
from sounder._cli import flags, log_flags, saved_agent
from sounder._tools.compare.entrants import read_entrants
from sounder.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("player", metavar="PLAYER", help="a run, a saved agent, FILE.py:FUNCTION or random")
    parser.add_argument("log", metavar="LOG", help="a file, a run folder or FILE.py:NAME")
    saved_agent.add_checkpoint(parser)
    log_flags.add_columns(parser)
    parser.add_argument("--gamma", help="discount the return (default: no discount)")
    parser.add_argument("--max-steps", help="the time limit of an episode (default: the log's)")
    parser.add_argument("--seed", default=0, help="seed of the fits (default: 0)")
    parser.add_argument(
        "--deterministic",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="take the likeliest action",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    """The exit code is 1 if the log cannot tell."""
    (entrant,) = read_entrants([arguments.player], arguments.checkpoint, flags.model(arguments))
    if len(entrant.players) > 1:
        raise ConfigError(f"{arguments.player} holds {len(entrant.players)} runs. Name one of them.")
    settings = {name: getattr(arguments, name) for name in ("gamma", "deterministic", "max_steps", "seed")}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The log cannot tell")
        result = sounder.estimate(entrant.players[0], log_flags.dataset(arguments.log, arguments), **settings)
    fields = dataclasses.asdict(result).items()
    known = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in fields}
    print(json.dumps(known) if arguments.json else result)
    return int(result.reason is not None)
