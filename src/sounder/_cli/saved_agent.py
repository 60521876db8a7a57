"""The arguments of commands that open a trained agent."""

import argparse
from typing import Any

import sounder
from sounder._cli import flags
from sounder._runs.folder import RunFolder
from sounder._tools.arena import Arena, Configs, choose_arena
from sounder.errors import ConfigError


def add_agent(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder or a saved agent")
    add_checkpoint(parser)


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint",
        help="latest, best, or a step count (default: latest; for a run with limits, the best within them)",
    )
    flags.add_model(parser)


def agent(arguments: argparse.Namespace) -> Any:
    """Return the agent, or those of a game by name."""
    return sounder.load(arguments.run, checkpoint=arguments.checkpoint, model=flags.model(arguments))


def add_play(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of a command that plays episodes."""
    add_agent(parser)
    flags.add_players(parser, "--player", "play that agent by random, ./RUN or FILE.py:FUNCTION")
    add_episodes(parser)


def add_episodes(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that say which episodes are played, and how."""
    add_env(parser)
    parser.add_argument("--seed", default=0, help="seed of the first episode (default: 0)")
    parser.add_argument("--simulations", help="saved agents search so many times before each move")
    parser.add_argument("--max-steps", help="cap on an episode (default: 30000)")
    parser.add_argument(
        "--deterministic",
        action=argparse.BooleanOptionalAction,
        help="take the likeliest action (default: unless the agent is for a game that hides something)",
    )


def add_scoring(parser: argparse.ArgumentParser, episodes: int) -> None:
    parser.add_argument("--episodes", default=episodes, help=f"episodes to play (default: {episodes})")
    parser.add_argument(
        "--opening", metavar="STEPS", help="in a game: begin each episode with so many random steps"
    )
    parser.add_argument(
        "--limits", metavar="NAME=X", help="limits on an episode's totals (default: those of the training)"
    )
    parser.add_argument("--step-timeout", help="seconds after which a step or reset counts as hung")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def player(arguments: argparse.Namespace) -> Any:
    """The agent or, in a game, a player for each: the run's own, under those that are given now."""
    saved, given = agent(arguments), flags.players(arguments)
    if arguments.simulations is not None:
        from sounder._tools.compare.entrants import searching

        saved = searching(saved, arguments.simulations)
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


def configs(arguments: argparse.Namespace) -> Configs:
    """Return the run's config. A saved agent has none."""
    folder = RunFolder(arguments.run)
    return [(arguments.run, folder.config())] if folder.config_file.exists() else []


def arena(arguments: argparse.Namespace) -> Arena:
    return choose_arena(configs(arguments), arguments.env, flags.env_kwargs(arguments) or None)


def env(arguments: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """Return the environment to play in, and its arguments."""
    chosen = arena(arguments)
    return chosen.env, chosen.kwargs
