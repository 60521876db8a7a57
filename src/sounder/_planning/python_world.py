"""Answering a tree's requests with copies of a Python environment."""

from collections.abc import Mapping

import numpy as np

from sounder._planning.simulators import Simulator
from sounder._planning.trees import (
    ABSENT,
    ACTION,
    ASKED,
    CHANCY,
    EVALUATE,
    MOVE,
    RESTART,
    SHOW,
    STATUS,
    TURN,
    Forest,
    proceed,
)
from sounder._specs.interface import Interface


class PythonWorld:
    """It has a simulator for each tree. Use it inside `with Generators()`, and seed those."""

    def __init__(self, roots: Mapping[int, Simulator], interface: Interface) -> None:
        self._first, self._interface = next(iter(roots.values())), interface
        self._forks = {n: root.forks() for n, root in roots.items()}
        self._redraws = self._first.can_redraw
        self._copies: dict[int, Simulator] = {}
        self.name, self._proceed = self._first.name, proceed.unchecked

    def grow(self, forest: Forest, active: np.ndarray) -> np.ndarray:
        with self._first.blamed():
            return np.array([n for n in active.tolist() if self._grow(forest, n) == EVALUATE], np.int64)

    def _grow(self, forest: Forest, n: int) -> int:
        tree, interface = forest.trees[n], self._interface
        while True:
            request = self._proceed(forest, n)
            if request == RESTART:
                self._copies[n] = self._forks[n]()
                if self._redraws:
                    self._copies[n].redraw()
            elif request == MOVE:
                own = self._copies[n]
                forest.rewards[n] = own.move(interface.actions.starts[0] + tree[ACTION])
                tree[TURN], tree[STATUS], tree[CHANCY] = own.turn, own.status, True
            elif request == SHOW:
                rows = forest.features[n], forest.pixels[n], forest.masks[n]
                tree[ABSENT] = not self._copies[n].write(tree.item(ASKED), interface, *rows)
            else:
                return request
