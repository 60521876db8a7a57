"""The random generators, beside the one that `reset` seeds, from which environments are known to draw."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import gymnasium
import numpy as np

from sounder._envs import dialects
from sounder._seeding import derive, seed_globals
from sounder._specs import structure


class Generators:
    """Inside `with` they may be seeded. Afterwards those that others share are as they were."""

    def __enter__(self) -> Self:
        self._undo: list[Callable[[], object]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
        ]
        if torch := sys.modules.get("torch"):
            self._undo.append(partial(torch.set_rng_state, torch.get_rng_state()))
        self._borrowed: dict[int, Any] = {}
        return self

    def __exit__(self, *exception: object) -> None:
        for undo in self._undo:
            undo()

    def seed(self, env: Any, seed: int) -> None:
        """Before a reset: the global generators, those of the spaces, and an `np_random` that `reset` forgets."""
        layers = dialects.layers(env)
        if isinstance(inner := layers[-1], gymnasium.Env):
            gymnasium.Env.reset(inner, seed=seed)
        elif isinstance(inner, gymnasium.vector.SyncVectorEnv):
            layers += [layer for one in inner.envs for layer in dialects.layers(one)]
        spaces = (
            getattr(layer, name, None) for layer in layers for name in ("observation_space", "action_space")
        )
        leaves = {id(leaf): leaf for space in spaces for _, leaf in structure.leaves(space)}
        self._spaces = [leaf for leaf in leaves.values() if isinstance(leaf, gymnasium.Space)]
        self._seed_all(derive(seed, "reset"))

    def seed_steps(self, seed: int) -> None:
        """After that reset, which may have been inside an earlier `with`."""
        self._seed_all(derive(seed, "steps"))

    def _seed_all(self, seed: int) -> None:
        seed_globals(seed)
        for place, space in enumerate(self._spaces):
            bits = space.np_random.bit_generator
            if id(bits) not in self._borrowed:  # A space is often shared by every instance of its class.
                self._borrowed[id(bits)] = bits
                self._undo.append(partial(setattr, bits, "state", bits.state))
            bits.state = type(bits)([seed, place]).state
