"""Opening environments, and a first look at one."""

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sounder._compiled_env import CompiledEnv
from sounder._envs import dialects
from sounder._envs.base import Envs, Placement
from sounder._envs.compiled.refusal import Uncompilable
from sounder._envs.env_list import EnvList
from sounder._envs.normalisers import Quantity
from sounder._envs.source import Reading, Source
from sounder._envs.vector import EnvVector
from sounder._imports import without_collection
from sounder._specs.interface import Interface, Rollout
from sounder._specs.observations import Leaf
from sounder._specs.structure import Malformed
from sounder._workers.block import Block
from sounder.errors import ConfigError, EnvError

_LARGEST_GRID = 11
_STEPS, _EXAMPLES = 12, 4
_TIMING_SECONDS, _MASK_SECONDS = 0.02, 1.0
"""How long a slow environment is stepped to learn its speed, and to see whether masks come."""


def open_envs(source: Source, placement: Placement) -> Envs:
    if source.vectorized:
        return EnvVector(source, placement)
    envs = EnvList(source, placement)
    if source.compiled is False or not isinstance(dialects.layers(envs.envs[0])[-1], CompiledEnv):
        return envs
    with contextlib.ExitStack() as opened:
        opened.callback(envs.close)
        result = _compiled_if_possible(envs)
        opened.pop_all()
    return result


def _compiled_if_possible(envs: EnvList) -> Envs:
    with without_collection():
        from sounder._envs.compiled.envs import CompiledEnvs

    try:
        return CompiledEnvs(envs)
    except Uncompilable as refusal:
        if envs.source.compiled:
            raise ConfigError(
                f"compiled=True, but {envs.source.name} cannot be compiled: {refusal}."
            ) from None
        envs.refusal = f"{envs.source.name} is not compiled: {refusal}. It runs as Python."
    if envs.placement.role != "probe":  # Whoever probes says so in their own way.
        warnings.warn(envs.refusal, stacklevel=1)
    return envs


class Probe(NamedTuple):
    """An environment's interface, its first observations as rows of `features` then `pixels`, and a step's cost."""

    interface: Interface
    observations: np.ndarray
    step_seconds: float
    compiled: bool
    refusal: str | None
    normalisers: Mapping[Quantity, str] = {}
    """The wrappers that were switched off, by what they normalised."""
    asked: int = 1
    size: int = 1
    """How many environments a vector held, when it was `asked` for so many."""


def blank_rollout(interface: Interface, envs: int = 1) -> Rollout:
    layout, rollout = interface.observations, Rollout()
    rollout.interface = interface
    fields = {
        "features": ((2, envs, layout.features), np.float32),
        "pixels": ((2, envs, layout.pixels), np.uint8),
        "masks": ((2, envs, interface.actions.logits if interface.masks else 0), bool),
        "rewards": ((1, envs), np.float32),
        **dict.fromkeys(("starts", "valid", "terminated", "truncated"), ((2, envs), bool)),
    }
    vars(rollout).update(Block(fields).arrays)
    return rollout


def probe(source: Source, placement: Placement, timed: bool, examples: bool = False) -> Probe:
    """Open one environment, look, and close it. That settles a new agent's interface.

    It takes a few steps with the first legal action, if `timed`, if several observations are wanted as `examples`,
    or if `step` might give a mask that `reset` did not.
    """
    with contextlib.closing(open_envs(source, placement)) as envs:
        size = len(envs.placement.indices)
        lead = (size,) if source.vectorized else ()
        interface = for_a_new_agent(envs.interface, source.reading, envs.first_observation, lead)
        interface = dataclasses.replace(interface, prenormalised=envs.frozen_normaliser is not None)
        layout, rollout = interface.actions, blank_rollout(interface, size)
        envs.begin(rollout, 1)
        observations, wanted = [_latest(rollout)], _EXAMPLES if examples else 1
        may_mask = layout.logits and not interface.masks and not source.atari
        seconds = _MASK_SECONDS if may_mask else _TIMING_SECONDS * timed
        durations: list[float] = []
        with contextlib.suppress(EnvError):  # A worker will meet it too, and say more.
            while len(observations) < wanted or (
                len(durations) < _STEPS and sum(durations) < seconds and not envs.late_mask
            ):
                actions = np.zeros((size, layout.width), np.float32)
                if interface.masks:
                    parts = np.split(rollout.masks[1], layout.sizes.cumsum()[:-1], axis=1)
                    actions[:, : len(parts)] = np.transpose([part.argmax(1) for part in parts])
                started = envs.clock()
                ended = envs.step(rollout, 0, actions, layout.commands(actions))
                durations.append(envs.clock() - started)
                if ended:
                    break
                observations.append(_latest(rollout))
        if envs.late_mask:
            interface = dataclasses.replace(interface, masks="info", masks_optional=True)
        cost = min(durations, default=0.0) * timed / size
        found = envs.compiled, envs.refusal, envs.normalisers, len(placement.indices), size
        return Probe(interface, np.stack(observations[:wanted]), cost, *found)


def _latest(rollout: Rollout) -> np.ndarray:
    return np.nan_to_num(np.concatenate([rollout.features[1, 0], rollout.pixels[1, 0]]), posinf=0, neginf=0)


def for_a_new_agent(
    interface: Interface, reading: Reading, first: Any, lead: tuple[int, ...] = ()
) -> Interface:
    """`first` is an observation, or a batch of them of shape `lead`."""
    interface = dataclasses.replace(interface, images=reading.images, stacks=reading.stacks)
    images = interface.observations.images
    if images and not reading.grids and all(map(_is_grid_of_codes, images)):
        interface = dataclasses.replace(interface, images=False)
    if reading.offsets:
        with contextlib.suppress(Malformed):  # Writing it says so.
            return dataclasses.replace(interface, offsets=interface.observations.offsets_for(first, lead))
    return interface


def _is_grid_of_codes(leaf: Leaf) -> bool:
    """A small image of whole numbers holds symbols more often than shades, and convolutions learn those badly."""
    small = max((leaf.image or ())[1:]) <= _LARGEST_GRID
    return small and leaf.space.dtype.kind in "iu" and bool((leaf.space.high > 1).any())
