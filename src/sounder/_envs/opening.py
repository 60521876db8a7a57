"""Opening environments of any kind."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

from sounder._compiled_env import Compilable
from sounder._envs.base import Envs, Placement, SeveralAgents
from sounder._envs.compiled.refusal import Uncompilable
from sounder._envs.env_list import EnvList
from sounder._envs.games import Games
from sounder._envs.source import Source
from sounder._envs.vector import EnvVector
from sounder._imports import without_collection
from sounder.errors import ConfigError


def open_envs(source: Source, placement: Placement, is_game: bool = False) -> Envs:
    """Return the environments, reset. A game that is not known to be one is made once more, to find that out."""
    if source.vectorized:
        return EnvVector(source, placement)
    envs = _instances(source, placement, is_game)
    if source.compiled is False or not isinstance(envs.instance(0), Compilable):
        return envs
    with contextlib.ExitStack() as opened:
        opened.callback(envs.close)
        result = _compiled_if_possible(envs)
        opened.pop_all()
    return result


def _instances(source: Source, placement: Placement, is_game: bool) -> EnvList | Games:
    if not is_game:
        with contextlib.suppress(SeveralAgents):
            return EnvList(source, placement)
    return Games(source, placement)


def _compiled_class(envs: EnvList | Games) -> Callable[[Any], Envs]:
    """Each module has kernels, which only the runs that need them should compile."""
    with without_collection():
        if isinstance(envs, Games):
            from sounder._envs.compiled.games import CompiledGames

            return CompiledGames
        from sounder._envs.compiled.envs import CompiledEnvs

        return CompiledEnvs


def _compiled_if_possible(envs: EnvList | Games) -> Envs:
    try:
        return _compiled_class(envs)(envs)
    except Uncompilable as refusal:
        if envs.source.compiled:
            raise ConfigError(
                f"compiled=True, but {envs.source.name} cannot be compiled: {refusal}."
            ) from None
        envs.refusal = f"{envs.source.name} is not compiled: {refusal}. It runs as Python."
    if envs.placement.role != "probe":  # Whoever probes says so in their own way.
        warnings.warn(envs.refusal, stacklevel=1)
    return envs
