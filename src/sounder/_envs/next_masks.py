"""Finding the `next_action_mask` of an environment, of a vector's members, or of a game.

It is looked for after a reset, since a `Simulation` knows only then whether it has one.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from gymnasium.spaces import Box, Space
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from sounder._compiled_game import CompiledGame
from sounder._envs import dialects
from sounder._specs import structure
from sounder._specs.parts import NEXT_MASK, Chosen
from sounder.errors import ConfigError

Method = Callable[..., Any]
"""It takes the earlier parts and, in a game, the agent's name before them."""


def method_of(env: Any) -> Method | None:
    """Return that of the outermost layer that has one."""
    for layer in (*dialects.layers(env), getattr(env, "unwrapped", env)):
        if callable(method := getattr(layer, NEXT_MASK, None)):
            _require_same_choices(env, layer)
            return method
    return None


def _require_same_choices(outer: Any, holder: Any) -> None:
    """A wrapper that renumbers the actions would have the method asked about other choices than were made."""
    offered, known = (_choices_of(layer) for layer in (outer, holder))
    if offered != known:
        raise ConfigError(
            f"{type(holder).__name__} has {NEXT_MASK} for the actions {holder.action_space}, and a wrapper changes "
            f"those to {outer.action_space}. Give the wrapper a {NEXT_MASK} of its own."
        )


def _choices_of(env: Any) -> list[Space]:
    parts = structure.leaves(getattr(env, "action_space", None))
    return [part for _, part in parts if isinstance(part, Space) and not isinstance(part, Box)]


def methods_in_vector(env: Any, count: int) -> dict[int, Method]:
    """Return that of each member that has one, by its place."""
    inner = getattr(env, "unwrapped", env)
    if method_of(env) or (
        isinstance(inner, AsyncVectorEnv) and any(inner.call("has_wrapper_attr", NEXT_MASK))
    ):
        raise ConfigError(
            f"Each environment is asked its own {NEXT_MASK}, which this {type(inner).__name__} does not allow. "
            "Pass one environment, which workers= runs in parallel, or a SyncVectorEnv whose members have the method."
        )
    if isinstance(inner, SyncVectorEnv):
        return {n: method for n, one in enumerate(inner.envs) if (method := method_of(one))}
    if dialects.is_sb3_vector(env) and hasattr(env, "has_attr"):
        with contextlib.suppress(NotImplementedError):  # Not every adapter can be asked.
            if env.has_attr(NEXT_MASK):
                return {n: functools.partial(_of_member, env, n) for n in range(count)}
    return {}


def _of_member(env: Any, n: int, chosen: Chosen) -> Any:
    return env.env_method(NEXT_MASK, chosen, indices=[n])[0]


def method_of_game(env: Any) -> Method | None:
    """Return one that takes an agent's name. Where agents take turns, the game's own need not."""
    if (method := method_of(env)) is None:
        return None
    with contextlib.suppress(TypeError):
        inspect.signature(method).bind("agent", ())
        return method
    if isinstance(env, CompiledGame) and not env._simultaneous:
        return lambda agent, chosen: method(chosen) if agent == env.possible_agents[env.turn()] else None
    if not hasattr(env, "agent_selection"):
        raise ConfigError(
            f"Several agents of this game act at once, so it needs {NEXT_MASK}(self, agent, chosen)."
        )
    return lambda agent, chosen: method(chosen) if agent == env.agent_selection else None
