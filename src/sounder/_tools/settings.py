"""The arguments of `train`, for runs that take place in other processes."""

import inspect
from collections.abc import Mapping
from typing import Any

from sounder import _shared_values
from sounder._algorithms import registry
from sounder._api import train
from sounder._config import schema
from sounder._envs.source import Source
from sounder._training.config import NO_ENV, read_config
from sounder._training.results import Run
from sounder.errors import ConfigError

Settings = Mapping[str, Any]
"""Every argument of `train`, by name."""


def defaults() -> dict[str, Any]:
    """Return the default of each of `train`'s keywords."""
    parameters = inspect.signature(train).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}


def read_settings(env: Any, algo: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments checked and complete. Environments are looked up here, where their ids are registered."""
    algorithm = registry.resolve(algo)
    for name in given.keys() & schema.names(algorithm) - defaults().keys():
        raise ConfigError(
            f"{name} is a setting of the algorithm: pass algo=sounder.{type(algorithm).__name__}({name}=...)."
        )
    schema.require_known("argument", given, defaults())
    config = read_config(env, algorithm, **given)
    return {
        **defaults(),
        **given,
        **vars(config.options),
        "env": env if config.source is NO_ENV else config.source,
        "eval_env": None if given.get("eval_env") is None else config.eval_source,
        "algo": algorithm,
        "track": given.get("track"),
        "shared": list(config.shared.values()),
        "on_update": list(config.on_update),
        "progress": config.progress,
    }


def has_env(settings: Settings) -> bool:
    """Return whether the run plays in an environment. One that learns from a log alone does not."""
    return isinstance(settings["env"], Source)


def train_here(settings: Settings) -> Run:
    """Train one of several runs, in the process that it was sent to."""
    with _shared_values.owning(settings["shared"]):
        return train(**{**settings, "workers": settings["workers"] or 1, "progress": False})
