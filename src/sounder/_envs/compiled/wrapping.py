"""What may stand between an instance's methods and its steps: nothing but a time limit."""

from typing import Any

from gymnasium import wrappers

from sounder._compiled_env import root_of
from sounder._envs import dialects
from sounder._envs.compiled.refusal import Uncompilable
from sounder._envs.compiled.state import NO_LIMIT
from sounder._specs.parts import NEXT_MASK

_HARMLESS = wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker
"""What `gymnasium.make` adds."""
_INSTEAD = {"step": "advance", "reset": "start", "action_masks": "legal"}


def limit_of(env: Any) -> int:
    """Return the time limit of its wrappers. Raises if anything but its methods has a say in its steps."""
    *around, bare = dialects.layers(env)
    root = root_of(type(bare))
    for wrapper in around:
        if type(wrapper) not in _HARMLESS:
            raise Uncompilable(
                f"it is inside the wrapper {type(wrapper).__name__}, which is Python. Do its work in a subclass"
            )
    for name, instead in _INSTEAD.items():
        if name in vars(bare) or getattr(type(bare), name, None) is not getattr(root, name, None):
            raise Uncompilable(f"it has its own `{name}`, which compiled code does not call. Use `{instead}`")
    if hasattr(bare, NEXT_MASK):
        raise Uncompilable(f"it has `{NEXT_MASK}`, which compiled code does not call")
    for name in ("__setattr__", "__getattribute__"):
        if getattr(type(bare), name) is not getattr(root, name):
            raise Uncompilable(f"it has its own `{name}`, which compiled code does not call. Use a method")
    if isinstance(getattr(type(bare), "max_steps", None), property):
        raise Uncompilable("its `max_steps` is a property. Set it in `start` instead")
    limits = (wrapper._max_episode_steps for wrapper in around if type(wrapper) is wrappers.TimeLimit)
    return min(limits, default=NO_LIMIT)
