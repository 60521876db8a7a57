"""Compiling an environment's methods into the one function that kernels call."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numba import extending, types

from sounder._compiled_env import EVERYONE, OVER, Compilable, CompiledEnv
from sounder._compiled_observations import place_of
from sounder._envs.compiled.addresses import viewer
from sounder._envs.compiled.calls import ADVANCE, MOVER, REDRAW, SHOW, START
from sounder._envs.compiled.reach import Reach
from sounder._envs.compiled.self_type import self_type
from sounder._envs.compiled.state import ELAPSED, Field
from sounder._kernels.views import bytes_at, integers_at


def _item(value: Any) -> Any: ...


@extending.overload(_item, strict=False)
def _item_of(value: Any) -> Any:
    """Return a number, from that or from an array of one."""
    return (lambda value: value.item()) if isinstance(value, types.Array) else lambda value: value


def entry_of(key: str, env: Compilable, reach: Reach, fields: Mapping[str, Field]) -> Callable[..., Any]:
    """Return the function of the signature `calls.ENTRY`. Numba drops the branches that are for other classes."""
    self_at, out_at, size = viewer(self_type(key, reach, fields)), viewer(env._out), env._out.itemsize
    options, one_choice = env._options, env._action_dtype is None
    picks, has_legal = env._picked_list is not None, env._has_legal
    count_offset = place_of(env._out, env._picked_list or ())[1]
    mask_at = viewer(np.dtype((bool, (max(options, 1),))))
    numbers_at = viewer(np.dtype((env._action_dtype or np.int64, env._action_shape)))
    players, is_alone, takes_turns = env._player_count, isinstance(env, CompiledEnv), not env._simultaneous
    rewards_at, can_redraw = viewer(np.dtype((np.float64, (players,)))), env._can_redraw()
    if one_choice:
        action_at = extending.register_jitable(lambda at: numbers_at(at)[0])
    elif any(isinstance(field.kind, types.Array) for name, field in fields.items() if name in reach.assigned):
        action_at = extending.register_jitable(lambda at: numbers_at(at).copy())  # A field may keep it.
    else:
        action_at = extending.register_jitable(lambda at: numbers_at(at))

    def entry(calls: int, state: int, player: int, action: int, rewards: int, out: int, mask: int) -> int:
        self, turn = self_at(state), 0 if takes_turns else EVERYONE
        if calls & START:
            integers_at(state, ELAPSED + 1)[ELAPSED] = 0
            self.start(self.np_random)
        if can_redraw:  # noqa: SIM102
            if calls & REDRAW:
                if is_alone:
                    self.redraw(self.np_random)
                else:
                    self.redraw(player, self.np_random)
        if calls & ADVANCE:
            if is_alone:
                reward, terminated = self.advance(action_at(action), self.np_random)
                rewards_at(rewards)[0] = float(_item(reward))
            else:
                for n in range(players):
                    rewards_at(rewards)[n] = 0
                terminated = self.advance(action_at(action), rewards_at(rewards), self.np_random)
            integers_at(state, ELAPSED + 1)[ELAPSED] += 1
            if _item(terminated):
                turn = OVER
        if not is_alone:  # noqa: SIM102
            if takes_turns and turn != OVER:
                given = self.turn()
                turn = int(given)
                if turn != given or not 0 <= turn < players:
                    raise ValueError("`turn` does not return a player")
        if calls & SHOW:
            first = max(turn if player == MOVER else player, 0)
            for row in range(players if player == EVERYONE else 1):
                own, flags = out + row * size, mask_at(mask + row * options)
                for n in range(size):
                    bytes_at(own, size)[n] = 0
                for n in range(options):
                    flags[n] = True
                if picks:
                    self.observe(out_at(own))
                    count = integers_at(own + count_offset, 1)[0]
                    for n in range(max(count, 1), options):
                        flags[n] = False
                    if has_legal and count and turn != OVER:
                        self.legal(flags[:count])
                elif is_alone:
                    self.observe(out_at(own))
                    if options and turn != OVER:
                        self.legal(flags)
                else:
                    self.observe(first + row, out_at(own))
                    if options and (turn == EVERYONE or turn == first + row):
                        self.legal(first + row, flags)
        return turn

    return entry
