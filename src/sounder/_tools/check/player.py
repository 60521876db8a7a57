"""One environment under random legal actions, through the same boundary as in training."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sounder._envs.base import Envs, Placement
from sounder._envs.env_list import EnvList
from sounder._envs.opening import blank_rollout, open_envs
from sounder._envs.source import Source
from sounder._specs.interface import Interface, Rollout
from sounder._specs.observations import ObservationLayout


class Transition(NamedTuple):
    """`features` and `pixels` are the observation that the action led to, before any reset."""

    features: np.ndarray
    pixels: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    seconds: float


def _bytes(layout: ObservationLayout, observation: Any) -> bytes:
    return b"".join(leaf.numbers(observation, ()).tobytes() for leaf in layout.leaves)


class Inspected(EnvList):
    """Also looks at what the environment returns, before it is copied."""

    reuses_buffer = False
    info_keys: frozenset[Any] = frozenset()
    _previous: tuple[Any, bytes] | None = None

    def _write_observation(
        self, rollout: Rollout, row: int, n: int, observation: Any, info: Mapping[Any, Any]
    ) -> None:
        super()._write_observation(rollout, row, n, observation, info)
        if self.steps <= 50:  # Copies would spoil the timing.
            layout = rollout.interface.observations
            self.reuses_buffer |= bool(
                self._previous and _bytes(layout, self._previous[0]) != self._previous[1]
            )
            self._previous = observation, _bytes(layout, observation)
            self.info_keys = self.info_keys.union(info)


class Player:
    """Raises the EnvError that training would. `starts` has a hash of each episode's first observation.

    Of a vector whose size is fixed it plays every member, and reports on the first.
    """

    def __init__(
        self, source: Source, interface: Interface, seed: int, index: int = 0, inspect: bool = False
    ) -> None:
        opener: Callable[..., Envs] = Inspected if inspect and not source.vectorized else open_envs
        self.envs = opener(source, Placement(range(index, index + 1), seed, "probe"))
        self.interface = interface
        self.starts: list[int] = []
        self._rollout, self._rng = (
            blank_rollout(self.interface, len(self.envs.placement.indices)),
            np.random.default_rng(index),
        )
        self._rollout.valid[:] = True
        try:
            self.envs.begin(self._rollout, 1)
            self._note_start()
        except BaseException:
            self.close()
            raise

    @property
    def mask(self) -> np.ndarray:
        """For the next step."""
        return self._rollout.masks[1, 0]

    def step(self) -> Transition:
        step = self._advance()
        if not self._rollout.valid[1, 0]:  # This vector environment spends a step on the reset.
            self._advance()
        if step.terminated or step.truncated:
            self._note_start()
        return step

    def close(self) -> None:
        self.envs.close()

    def _advance(self) -> Transition:
        rollout, actions = self._rollout, self._choose()
        commands = self.interface.actions.commands(actions)
        rollout.terminated[:] = rollout.truncated[:] = False
        rollout.valid[:] = True
        rollout.features[0], rollout.pixels[0] = rollout.features[1], rollout.pixels[1]
        started = time.perf_counter()
        ended = self.envs.step(rollout, 0, actions, commands)
        seconds = time.perf_counter() - started
        self._require_finite()
        if not np.isfinite(reward := float(rollout.rewards[0, 0])):
            raise self.envs.fault(0, f"the reward is {reward}.")
        observation = rollout.features[1, 0].copy(), rollout.pixels[1, 0].copy()
        if ended:
            started = time.perf_counter()
            self.envs.reset(rollout, 0)
            seconds += time.perf_counter() - started
        return Transition(
            *observation, reward, bool(rollout.terminated[0, 0]), bool(rollout.truncated[0, 0]), seconds
        )

    def _choose(self) -> np.ndarray:
        layout, rollout = self.interface.actions, self._rollout
        actions = self._rng.uniform(-1, 1, (rollout.valid.shape[1], layout.width)).astype(np.float32)
        for n, choices in enumerate(actions[:, : len(layout.sizes)]):
            if self.interface.masks and rollout.valid[1, n]:
                choices[:] = self.envs.draw_legal(layout, rollout.masks[1, n], self._rng)
            else:
                choices[:] = self._rng.random(len(layout.sizes)) * layout.sizes // 1
        return actions

    def _note_start(self) -> None:
        self._require_finite()
        self.starts.append(hash(self._rollout.features[1].tobytes() + self._rollout.pixels[1].tobytes()))

    def _require_finite(self) -> None:
        if problem := self.interface.observations.first_non_finite(self._rollout.features[1, 0]):
            raise self.envs.fault(0, f"{problem}.")
