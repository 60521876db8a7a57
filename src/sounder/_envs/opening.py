"""Opening environments of any kind."""

import contextlib
import warnings

from sounder._compiled_env import CompiledEnv
from sounder._envs import dialects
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
    if not is_game:
        with contextlib.suppress(SeveralAgents):
            return _with_one_agent(source, placement)
    return Games(source, placement)


def _with_one_agent(source: Source, placement: Placement) -> Envs:
    envs = EnvList(source, placement)
    if source.compiled is False or not isinstance(dialects.layers(envs.envs[0])[-1], CompiledEnv):
        return envs
    with contextlib.ExitStack() as opened:
        opened.callback(envs.close)
        result = _compiled_if_possible(envs)
        opened.pop_all()
    return result


def _compiled_if_possible(envs: EnvList) -> Envs:
    with without_collection():
        from sounder._envs.compiled.envs import CompiledEnvs

    try:
        return CompiledEnvs(envs)
    except Uncompilable as refusal:
        if envs.source.compiled:
            raise ConfigError(
                f"compiled=True, but {envs.source.name} cannot be compiled: {refusal}."
            ) from None
        envs.refusal = f"{envs.source.name} is not compiled: {refusal}. It runs as Python."
    if envs.placement.role != "probe":  # Whoever probes says so in their own way.
        warnings.warn(envs.refusal, stacklevel=1)
    return envs
