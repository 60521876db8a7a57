"""Compiling an environment's methods into the one function that kernels call."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numba import extending, types

from sounder._compiled_env import CompiledEnv
from sounder._envs.compiled.addresses import viewer
from sounder._envs.compiled.reach import Reach
from sounder._envs.compiled.self_type import self_type
from sounder._envs.compiled.state import Field
from sounder._kernels.views import bytes_at


def _item(value: Any) -> Any: ...


@extending.overload(_item, strict=False)
def _item_of(value: Any) -> Any:
    """Return a number, from that or from an array of one."""
    return (lambda value: value.item()) if isinstance(value, types.Array) else lambda value: value


def entry_of(key: str, env: CompiledEnv, reach: Reach, fields: Mapping[str, Field]) -> Callable[..., Any]:
    """It starts an episode or takes a step, and writes the observation and the mask. See `stepping.ENTRY`."""
    self_at, out_at, size = viewer(self_type(key, reach, fields)), viewer(env._out), env._out.itemsize
    options, one_choice = env._options, env._action_dtype is None
    mask_at = viewer(np.dtype((bool, (max(options, 1),))))
    numbers_at = viewer(np.dtype((env._action_dtype or np.int64, env._action_shape)))
    if one_choice:
        action_at = extending.register_jitable(lambda at: numbers_at(at)[0])
    elif any(isinstance(field.kind, types.Array) for name, field in fields.items() if name in reach.assigned):
        action_at = extending.register_jitable(lambda at: numbers_at(at).copy())  # A field may keep it.
    else:
        action_at = extending.register_jitable(lambda at: numbers_at(at))

    def entry(starting: bool, row: int, action: int, out: int, mask: int) -> tuple[float, bool]:
        self, reward, terminated = self_at(row), 0.0, False
        if starting:
            self.start(self.np_random)
        else:
            given, ended = self.advance(action_at(action), self.np_random)
            reward, terminated = float(_item(given)), bool(_item(ended))
        for n in range(size):
            bytes_at(out, size)[n] = 0
        self.observe(out_at(out))
        for n in range(options):
            mask_at(mask)[n] = True
        if options and not terminated:
            self.legal(mask_at(mask))
        return reward, terminated

    return entry
