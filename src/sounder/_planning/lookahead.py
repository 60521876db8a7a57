"""One network's searches in one kind of environment: compiled where that can be, and never with hidden knowledge."""

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.batch import OBSERVED
from sounder._envs.generators import Generators
from sounder._planning.hiding import Nature
from sounder._planning.player import Thinking
from sounder._planning.python_world import PythonWorld
from sounder._planning.searcher import Found, Searcher, Seating, identities_of
from sounder._planning.simulators import Simulator
from sounder._seeding import seed_globals
from sounder._specs.interface import Interface
from sounder.errors import SounderError

if TYPE_CHECKING:
    from sounder._envs.compiled.rules import Rules
    from sounder._planning.compiled_world import CompiledWorld


class Lookahead:
    """The network plays at `places` among the `example`'s agents. There is a tree for each of the `seeds`."""

    def __init__(
        self,
        runner: Runner,
        interface: Interface,
        thinking: Thinking,
        example: Simulator,
        nature: Nature,
        places: Sequence[int],
        seeds: Sequence[int],
    ) -> None:
        self._interface, self._name = interface, example.name
        seating = Seating(identities_of(interface, example.agents, places), *nature)
        self.searcher = Searcher(runner, interface, thinking, seating, seeds)
        self._compiled: CompiledWorld | None = None

    def search(
        self,
        which: np.ndarray,
        turns: np.ndarray,
        seen: Sequence[np.ndarray],
        noisy: bool,
        simulator: Callable[[int], Simulator],
        compiled: "tuple[Rules, np.ndarray] | None",
    ) -> Found:
        """Search the trees `which`, from the features, pixels and masks that their movers have `seen`.

        Their states are at the addresses beside the `compiled` rules, or else in each tree's `simulator`.
        """
        if compiled and (found := self._in_compiled_code(which, turns, seen, noisy, *compiled)):
            return found
        self._show(which, seen)
        with Generators():
            seed_globals(int(self.searcher.rngs[which[0]].integers(2**32)))
            world = PythonWorld({n: simulator(n) for n in which.tolist()}, self._interface)
            return self.searcher.search(world, which, turns, noisy)

    def _show(self, which: np.ndarray, seen: Sequence[np.ndarray]) -> None:
        for name, rows in zip(OBSERVED, seen, strict=True):
            self.searcher.batch.block[name][0, which] = rows

    def _in_compiled_code(
        self,
        which: np.ndarray,
        turns: np.ndarray,
        seen: Sequence[np.ndarray],
        noisy: bool,
        rules: "Rules",
        roots: np.ndarray,
    ) -> Found | None:
        """Return None if compiled code comes to a step that only Python can take."""
        from sounder._envs.compiled import interrupts
        from sounder._planning.compiled_world import CompiledWorld

        if self._compiled is None or self._compiled.rules is not rules:
            self._compiled = CompiledWorld(self._name, rules, self._interface, self.searcher.rngs)
        self._compiled.roots[which] = roots
        self._show(which, seen)
        try:
            return self.searcher.search(self._compiled, which, turns, noisy)
        except Exception as error:
            if isinstance(error, SounderError) or interrupts.take_interruption():
                raise
            warnings.warn(
                f"Some searches of {self._name} run as Python: {rules.explain(error)}.", stacklevel=1
            )
            return None
