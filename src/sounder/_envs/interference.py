"""Whether episodes of a `Simulation` can take turns in one process.

A script's model often lives in globals, which does no harm until a second episode is under way.
"""

import contextlib
import dataclasses
import random
import time
from typing import Any

import numpy as np

from sounder._envs.base import Placement
from sounder._envs.generators import Generators
from sounder._envs.opening import open_envs
from sounder._envs.probing import FirstLegal
from sounder._envs.source import Source
from sounder._seeding import seed_globals
from sounder.errors import ConfigError, EnvError

_MOST_STEPS, _FEWEST_STEPS, _SECONDS = 32, 3, 0.25
_OTHER_GLOBALS = 10**6


class _Copy:
    """One environment under the first legal action. `generators` are the global ones' states after its reset."""

    def __init__(self, source: Source, placement: Placement, opened: contextlib.ExitStack) -> None:
        seed_globals(placement.seed)
        self._envs = opened.enter_context(contextlib.closing(open_envs(source, placement)))
        self._groups = [FirstLegal(self._envs, 0)]
        self._envs.begin(self._groups)
        numpy_state: Any = np.random.get_state()
        self.generators = random.getstate()[1][:-1], numpy_state[1].tobytes()

    def step(self) -> tuple[bytes, ...]:
        """Return all that the step showed."""
        (group,) = self._groups
        group.choose()
        has_ended, rollout = self._envs.step(self._groups, 0), group.rollout
        shown = tuple(each.tobytes() for each in (rollout.features[1], rollout.pixels[1], rollout.rewards))
        if has_ended:
            self._envs.reseed(self._envs.placement.seed + self._envs.steps)
            self._envs.begin(self._groups)
        return shown


class _Trial:
    """Its first trace settles how many steps there is time for."""

    def __init__(self, source: Source, placement: Placement) -> None:
        self._source, self._steps = source, _MOST_STEPS
        self._placement = dataclasses.replace(placement, one_episode=True, restart=False)
        self._deadline: float | None = time.monotonic() + _SECONDS
        self.has_fixed_seed = False
        """Whether two episodes have left a global generator in the same state."""

    def trace(self, global_seed: int = 0, with_neighbour: bool = False) -> list[tuple[bytes, ...]]:
        with contextlib.ExitStack() as opened:
            own, neighbour, shown = _Copy(self._source, self._placement, opened), None, []
            if with_neighbour:
                elsewhere = dataclasses.replace(self._placement, indices=range(1, 2), seed=_OTHER_GLOBALS)
                neighbour = _Copy(self._source, elsewhere, opened)
                self.has_fixed_seed = any(
                    a == b for a, b in zip(own.generators, neighbour.generators, strict=True)
                )
            for t in range(self._steps):
                if neighbour:
                    neighbour.step()
                seed_globals(global_seed + t)  # Episodes may well draw from these in turns.
                shown.append(own.step())
                if self._deadline and t + 1 >= _FEWEST_STEPS and time.monotonic() > self._deadline:
                    break
        self._steps, self._deadline = len(shown), None
        return shown


def require_independent_episodes(source: Source, placement: Placement) -> None:
    """Play an episode alone and then beside another, and refuse the function if that changes it."""
    trial = _Trial(source, placement)
    with Generators(), contextlib.suppress(EnvError):  # A worker will meet it too, and say more.
        alone = trial.trace()
        is_shared = trial.trace(with_neighbour=True) != alone
        is_fixed = trial.has_fixed_seed and trial.trace(_OTHER_GLOBALS) != alone
        # A function that never repeats itself shows nothing.
        if not (is_shared or is_fixed) or trial.trace() != alone:
            return
        if is_shared:
            raise ConfigError(
                f"Training takes turns among episodes of {source.name}, and in a trial one changed the other's course. "
                "So they share something, such as a global, a variable of an enclosing function or salabim's default "
                "environment. Keep the whole model in the function's own variables, and in salabim pass env= to each "
                "of its parts. Or give every episode a process, by setting envs and workers to one number above 1."
            )
        raise ConfigError(
            f"{source.name} gives a global random generator the same seed in every episode, so the agent would meet "
            "the same luck again and again. Draw from rng, or seed with int(rng.integers(2**31))."
        )
