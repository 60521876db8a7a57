"""Answering the trees' requests in compiled code, on copies of compiled environments' rows."""

import inspect
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba import int64

from sounder._compiled_env import OVER
from sounder._envs.compiled import rules as rules_module
from sounder._envs.compiled.calls import ADVANCE, REDRAW, SHOW, enter, is_cut
from sounder._envs.compiled.codec import CODEC, Codec, codec_of, show
from sounder._envs.compiled.rules import Rules, copy_state
from sounder._envs.compiled.state import GENERATOR
from sounder._kernels.jit import INDEX_ROWS, INDICES, inlined, kernel, record_type
from sounder._kernels.views import address, caller, integers_at
from sounder._planning import trees
from sounder._planning.trees import ACTION, ASKED, CHANCY, FOREST, STATUS, TURN, Forest, proceed
from sounder._specs.interface import Interface

_proceed = caller(int64(FOREST, int64))


class _Copies(NamedTuple):
    """The addresses of `proceed` and of the environment's code, and of each tree's root and of its copy."""

    proceed: int
    entry: int
    limit: int
    redraws: int
    arrays: np.ndarray
    roots: np.ndarray
    rows: np.ndarray


@inlined
def _draws(row: int) -> int:
    """Return a number that changes with every draw from a row's SFC64: its counter, and its flag of a spare half."""
    state = integers_at(integers_at(row, 0)[GENERATOR], 0)
    return 2 * state[3] + (state[4] & 1)


@kernel(
    (FOREST, record_type(_Copies, int64, int64, int64, int64, INDEX_ROWS, INDICES, INDICES), CODEC, INDICES),
    calls=[*rules_module.SOURCES, Path(inspect.getfile(trees))],
    ahead=False,
)
def _grow(forest: Forest, copies: _Copies, codec: Codec, active: np.ndarray) -> int:
    """Move the trees that come to wait for the network to the front of `active`, and return how many they are."""
    entry, waiting = copies.entry, 0
    for n in active:
        tree, row = forest.trees[n], copies.rows[n]
        while True:
            request = _proceed(copies.proceed, forest, n)
            if request >= trees.EVALUATE:
                break
            if request == trees.RESTART:
                copy_state(copies.arrays, copies.roots[n], row)
                if copies.redraws:
                    enter(entry, REDRAW, row, forest.path[n, 0, 1], 0, 0, 0, 0)
            elif request == trees.MOVE:
                codec.action[0], before = tree[ACTION] + codec.firsts[0], _draws(row)
                turn = enter(entry, ADVANCE, row, 0, address(codec.action), address(forest.rewards[n]), 0, 0)
                tree[TURN], tree[CHANCY] = max(turn, 0), tree[CHANCY] or _draws(row) != before
                tree[STATUS] = (
                    trees.OVER if turn == OVER else trees.CUT if is_cut(row, copies.limit) else trees.GOING
                )
            else:
                show(entry, codec, SHOW, row, tree[ASKED], 0, forest.features, forest.pixels, forest.masks, n)
        if request == trees.EVALUATE:
            active[waiting] = n
            waiting += 1
    return waiting


def _free(rules: Rules, rows: Sequence[np.ndarray]) -> None:
    for each in rows:
        rules.free(each)


class CompiledWorld:
    """Each tree's chance comes from its own of the `rngs`. Put the addresses of the states to search in `roots`."""

    def __init__(
        self, name: str, rules: Rules, interface: Interface, rngs: Sequence[np.random.Generator]
    ) -> None:
        self.name, self.rules, self._codec = name, rules, codec_of(rules.form, interface)
        self.roots = np.zeros(len(rngs), np.int64)
        rows = [rules.blank(1, rng) for rng in rngs]
        weakref.finalize(self, _free, rules, rows)
        addresses = np.array([each.ctypes.data for each in rows])
        self._copies = _Copies(
            proceed.address,
            rules.entry,
            rules.limit,
            int(rules.can_redraw),
            rules.arrays,
            self.roots,
            addresses,
        )

    def grow(self, forest: Forest, active: np.ndarray) -> np.ndarray:
        return active[: _grow.unchecked(forest, self._copies, self._codec, active)]
