"""Opening environments, and a first look at one."""

import contextlib
import time
from typing import NamedTuple

import numpy as np

from sounder._envs.base import Envs, Placement
from sounder._envs.env_list import EnvList
from sounder._envs.interface import Interface, Rollout
from sounder._envs.source import Source
from sounder._envs.vector import EnvVector
from sounder._workers.block import Block
from sounder.errors import EnvError

_TIMED_STEPS, _TIMED_SECONDS = 12, 0.02


def open_envs(source: Source, placement: Placement) -> Envs:
    return (EnvVector if source.vectorized else EnvList)(source, placement)


class Probe(NamedTuple):
    """An environment's interface, its first observation as `features` then `pixels`, and a step's cost."""

    interface: Interface
    observation: np.ndarray
    step_seconds: float


def blank_rollout(interface: Interface) -> Rollout:
    layout, rollout = interface.observations, Rollout()
    fields = {
        "features": ((2, 1, layout.features), np.float32),
        "pixels": ((2, 1, layout.pixels), np.uint8),
        "masks": ((2, 1, interface.actions.logits if interface.masks else 0), bool),
        "rewards": ((1, 1), np.float32),
        **dict.fromkeys(("starts", "valid", "terminated", "truncated"), ((2, 1), bool)),
    }
    vars(rollout).update(Block(fields).arrays)
    return rollout


def probe(source: Source, placement: Placement, timed: bool) -> Probe:
    """Open one environment, look, and close it. If `timed`, also take a few steps with the first legal action."""
    with contextlib.closing(open_envs(source, placement)) as envs:
        layout, rollout = envs.interface.actions, blank_rollout(envs.interface)
        envs.begin(rollout, 1)
        observation = np.nan_to_num(
            np.concatenate([rollout.features[1, 0], rollout.pixels[1, 0]]), posinf=0, neginf=0
        )
        durations: list[float] = []
        with contextlib.suppress(EnvError):  # A worker will meet it too, and say more.
            while timed and len(durations) < _TIMED_STEPS and sum(durations) < _TIMED_SECONDS:
                actions = np.zeros((1, layout.width), np.float32)
                if envs.interface.masks:
                    parts = np.split(rollout.masks[1, 0], layout.sizes.cumsum()[:-1])
                    actions[0, : len(parts)] = [part.argmax() for part in parts]
                started = time.perf_counter()
                ended = envs.step(rollout, 0, actions, layout.commands(actions))
                durations.append(time.perf_counter() - started)
                if ended:
                    break
        return Probe(envs.interface, observation, min(durations, default=0.0))
