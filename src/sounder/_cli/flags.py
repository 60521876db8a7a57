"""Flags made from the settings dataclasses, and the arguments that several commands share."""

import argparse
import ast
import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import sounder
from sounder._algorithms.registry import NAMED
from sounder._config import schedules, schema, user_code
from sounder._config.self_play import SelfPlay
from sounder.errors import ConfigError

TEACHER_HELP = "a run folder or saved agent; or, as FILE.py:NAME, a function or a list of episodes"


def add_settings(parser: Any, title: str, kinds: Iterable[Any], prefix: str = "") -> None:
    """A flag for each setting. Only those that are given appear in the arguments, as text."""
    group = parser.add_argument_group(title)
    fields = {
        field.name: field
        for kind in reversed(list(kinds))
        for field in dataclasses.fields(kind)
        if field.metadata
    }
    for name, field in fields.items():
        flag, summary = f"{prefix}{name}".replace("_", "-"), field.metadata["help"]
        summary += f" (default: {field.default})" if field.default not in (None, False) else ""
        common = {"dest": f"{prefix}{name}", "default": argparse.SUPPRESS}
        if field.metadata["reader"] is schema.flag:
            group.add_argument(f"--{flag}", nargs="?", const=True, metavar="BOOL", help=summary, **common)
            group.add_argument(f"--no-{flag}", action="store_false", help=argparse.SUPPRESS, **common)
        else:
            group.add_argument(f"--{flag}", metavar="X", help=summary, **common)


def add_algorithm_settings(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "algorithm (each takes its own; defaults follow from the spaces)", NAMED.values())


def given(arguments: argparse.Namespace, *kinds: Any, prefix: str = "") -> dict[str, Any]:
    names = {name for kind in kinds for name in schema.names(kind)}
    found = {name: getattr(arguments, prefix + name) for name in names if hasattr(arguments, prefix + name)}
    for name in found.keys() & {name for kind in kinds for name in schedules.settings_in(kind)}:
        if ":" in found[name] and found[name].rpartition(":")[2].isidentifier():
            found[name] = user_code.import_object(found[name])
    return found


def add_env_kwargs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env-kwargs",
        action="append",
        metavar="KEY=VALUE",
        help="an argument for the environment; repeatable",
    )


def add_eval_env(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--eval-env", metavar="ENV", help="the environment for periodic evaluation")
    parser.add_argument(
        "--eval-env-kwargs",
        action="append",
        metavar="KEY=VALUE",
        help="an argument for that environment, which then gets no --env-kwargs; repeatable",
    )


def env_kwargs(arguments: argparse.Namespace) -> dict[str, Any]:
    return _pairs("--env-kwargs", arguments.env_kwargs or ())


def eval_env_kwargs(arguments: argparse.Namespace, config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The flags over the config's table; None if there is neither."""
    recorded = config.get("eval_env_kwargs")
    if arguments.eval_env_kwargs is None:
        return recorded
    return (recorded or {}) | _pairs("--eval-env-kwargs", arguments.eval_env_kwargs)


def _pairs(flag: str, items: Iterable[str]) -> dict[str, Any]:
    kwargs: dict[str, Any] = {}
    for item in items:
        key, equals, value = item.partition("=")
        if not equals or not key.isidentifier():
            raise ConfigError(f"{flag} takes KEY=VALUE, not {item!r}.")
        try:
            kwargs[key] = ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
        except (ValueError, SyntaxError):
            kwargs[key] = value
    return kwargs


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", metavar="FILE.py:NAME", help="the function that makes your own network or encoder"
    )


def model(arguments: argparse.Namespace) -> Any:
    return None if arguments.model is None else user_code.import_object(arguments.model)


def add_players(parser: argparse.ArgumentParser, flag: str, what: str) -> None:
    parser.add_argument(
        flag, action="append", dest="players", metavar="AGENT=X", help=f"in a game: {what}; repeatable"
    )


def players(arguments: argparse.Namespace) -> dict[str, Any]:
    """By agent: a function from FILE.py:NAME, an agent from a path with a / in it, or else the word as it is."""
    found: dict[str, Any] = {}
    for item in arguments.players or ():
        name, equals, value = item.partition("=")
        if not (equals and value):
            raise ConfigError(f"A player is given as AGENT=X, not {item!r}.")
        if ":" in value and not Path(value).exists():
            found[name] = user_code.import_object(value)
        elif isinstance(saved := sounder.load(value) if "/" in value else value, dict):
            by_name = {str(key): agent for key, agent in saved.items()}
            found[name] = by_name.get(name) or next(iter(by_name.values()))
        else:
            found[name] = saved
    return found


def add_game(parser: argparse.ArgumentParser) -> None:
    add_players(parser, "--policy", "a policy's name, or a fixed player: random, ./RUN or FILE.py:FUNCTION")
    parser.add_argument(
        "--self-play",
        action=argparse.BooleanOptionalAction,
        help="also play earlier versions, and log a rating",
    )
    add_settings(parser, "self-play", [SelfPlay], prefix="self_play_")


def self_play(arguments: argparse.Namespace, config: Mapping[str, Any]) -> SelfPlay | bool:
    settings = config["self_play"] | given(arguments, SelfPlay, prefix="self_play_")
    wanted = arguments.self_play if arguments.self_play is not None else bool(settings)
    return wanted and SelfPlay(**settings)


def teacher(arguments: argparse.Namespace) -> Any:
    if (name := arguments.teacher) is None:
        return None
    return user_code.import_object(name) if ":" in name and not Path(name).exists() else sounder.load(name)


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--progress", action=argparse.BooleanOptionalAction, default=True, help="show progress"
    )
