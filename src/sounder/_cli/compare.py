"""`sounder compare PLAYER...`."""

import argparse
import json
from pathlib import Path

import sounder
from sounder._cli import flags, saved_agent
from sounder.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "players",
        nargs="+",
        metavar="PLAYER",
        help="a run, a folder of seeds, a saved agent, FILE.py:FUNCTION or random; NAME=PLAYER names it",
    )
    saved_agent.add_checkpoint(parser)
    saved_agent.add_episodes(parser)
    saved_agent.add_scoring(parser, episodes=100)
    parser.add_argument(
        "--measure",
        metavar="COLUMN",
        help="what to compare (default: the return); --measure=-NAME if lower is better",
    )
    parser.add_argument(
        "--cooperative",
        action=argparse.BooleanOptionalAction,
        help="in a game: each player takes every seat (default: if the agents' returns go together)",
    )


def _named(word: str) -> tuple[str, str]:
    """Return the name and the player in a word. A path may itself hold an equals sign."""
    name, equals, player = word.partition("=")
    return (
        (name, player)
        if equals and name and player and not Path(word).expanduser().exists()
        else (word, word)
    )


def run(arguments: argparse.Namespace) -> int:
    players: dict[str, str] = {}
    for name, player in map(_named, arguments.players):
        if name in players:
            raise ConfigError(
                f"Two players are called {name!r}. Give each a name of its own, as NAME=PLAYER."
            )
        players[name] = player
    names = "episodes seed measure limits checkpoint deterministic opening max_steps cooperative step_timeout"
    names += " simulations"
    table = sounder.compare(
        players,
        arguments.env,
        env_kwargs=flags.env_kwargs(arguments) or None,
        model=flags.model(arguments),
        **{name: getattr(arguments, name) for name in names.split()},
    )
    print(json.dumps(table.to_dict(), default=repr) if arguments.json else table)
    return 0
