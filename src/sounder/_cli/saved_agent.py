"""The arguments of commands that open a trained agent."""

import argparse
from typing import Any

import sounder
from sounder._cli import flags
from sounder._runs.folder import RunFolder
from sounder.errors import ConfigError


def add_agent(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder or a saved agent")
    parser.add_argument(
        "--checkpoint", default="latest", help="latest, best, or a step count (default: latest)"
    )
    flags.add_model(parser)


def agent(arguments: argparse.Namespace) -> Any:
    """Return the agent, or those of a game by name."""
    return sounder.load(arguments.run, checkpoint=arguments.checkpoint, model=flags.model(arguments))


def add_play(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of a command that plays episodes."""
    add_agent(parser)
    add_env(parser)
    flags.add_players(parser, "--player", "play that agent by random, ./RUN or FILE.py:FUNCTION")
    parser.add_argument("--seed", default=0, help="seed of the first episode (default: 0)")
    parser.add_argument("--max-steps", help="cap on an episode (default: 30000)")
    parser.add_argument(
        "--deterministic",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="take the likeliest action",
    )


def player(arguments: argparse.Namespace) -> Any:
    """The agent or, in a game, a player for each: the run's own, under those that are given now."""
    saved, given = agent(arguments), flags.players(arguments)
    if not isinstance(saved, dict):
        if given:
            raise ConfigError("--player is for the run of a game.")
        return saved
    folder = RunFolder(arguments.run)
    recorded = folder.config()["policies"] if folder.config_file.exists() else {}
    return recorded | {str(name): each for name, each in saved.items()} | given


def add_env(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--env", help="the environment (default: the run's own, if that is a registered id)")
    flags.add_env_kwargs(parser)


def env(arguments: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """The environment to play in, and its arguments. The run's own arguments go only to its own environment."""
    folder = RunFolder(arguments.run)
    config = folder.config() if folder.config_file.exists() else {"code": {}, "env_kwargs": {}}
    name = arguments.env or config.get("env")
    if name is None:
        used = f" This run used your own code, {config['code']['env']}." if "env" in config["code"] else ""
        raise ConfigError(f"Name the environment with --env.{used}")
    recorded = config["env_kwargs"] if name == config.get("env", name) else {}
    return name, recorded | flags.env_kwargs(arguments)
