"""The arguments of commands that open a trained agent."""

import argparse
from typing import TYPE_CHECKING, Any

import sounder
from sounder._cli import flags
from sounder._runs.folder import RunFolder
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._agent.agent import Agent


def add_agent(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder or a saved agent")
    parser.add_argument(
        "--checkpoint", default="latest", help="latest, best, or a step count (default: latest)"
    )
    flags.add_model(parser)


def agent(arguments: argparse.Namespace) -> "Agent":
    return sounder.load(arguments.run, checkpoint=arguments.checkpoint, model=flags.model(arguments))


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
