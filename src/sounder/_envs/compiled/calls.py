"""How kernels call the one function that is compiled for a class. A `CompiledEnv` is a game of one player there."""

import inspect
from pathlib import Path

import numpy as np
from numba import int64

from sounder import _compiled_env
from sounder._envs import base
from sounder._envs.compiled.state import ELAPSED, MAX_STEPS
from sounder._kernels.jit import inlined, kernel
from sounder._kernels.views import address, caller, doubles_at, integers_at

SOURCES = [
    *(Path(inspect.getfile(module)) for module in (base, _compiled_env)),
    Path(__file__).with_name("state.py"),
    Path(__file__),
]
"""The files with code or constants that a kernel takes in by using this module."""

START, REDRAW, ADVANCE, SHOW = 1, 2, 4, 8
"""The methods that an entry calls, as bits, in this order. `SHOW` is `observe` and then `legal`."""
MOVER = -3
"""In place of a player, this is whoever is to move after the other calls, or else the first player."""

ENTRY = int64(*[int64] * 7)
"""It takes the calls, the address of the state, a player, and the addresses of action, rewards, observation and mask.

The player is the one to redraw for and to show to. For `EVERYONE`, the observation and the mask have a row for each.
It returns whose turn it is, which is `OVER` if `advance` has just terminated the episode.
"""
enter = caller(ENTRY, raises=True)


@inlined
def state_at(states: np.ndarray, n: int) -> int:
    """Return the address of a row."""
    return address(states) + 8 * n * states.shape[1]


@inlined
def is_cut(state: int, limit: int) -> bool:
    """Return whether an episode has reached its own time limit, or that of a wrapper."""
    words = integers_at(state, 0)
    return words[ELAPSED] >= min(words[MAX_STEPS], limit)


@inlined
def field_at(state: int, places: np.ndarray, k: int) -> float:
    """Return the `k`th of some numbers, whose `places` are as `MachineCode.places` gives them."""
    word = state + 8 * places[k, 0]
    return doubles_at(word, 1)[0] if places[k, 1] else float(integers_at(word, 1)[0])


@kernel((int64, *ENTRY.args))
def call_entry(
    entry: int, calls: int, state: int, player: int, action: int, rewards: int, out: int, mask: int
) -> int:
    """Call an `ENTRY` from Python."""
    return enter(entry, calls, state, player, action, rewards, out, mask)
