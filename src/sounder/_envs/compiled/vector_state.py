"""Laying out environments and a rollout for the kernels that step them."""

from collections.abc import Sequence

import numpy as np

from sounder._envs.compiled.codec import codec_of
from sounder._envs.compiled.journal import Journal
from sounder._envs.compiled.machine_code import MachineCode
from sounder._envs.compiled.stepping import Steps, VectorEnvState
from sounder._specs.interface import Interface, Rollout


def vector_state_of(
    code: MachineCode,
    states: np.ndarray,
    interface: Interface,
    limit: int,
    restarts: bool,
    journal: Journal,
    summed: Sequence[str],
) -> VectorEnvState:
    return VectorEnvState(
        entry=code.address,
        states=states,
        limit=limit,
        restarts=restarts,
        codec=codec_of(code.form, interface),
        reward=np.zeros(1),
        logged=code.places(code.form.logged),
        totals=np.zeros(len(code.form.logged)),
        summed=code.places(summed),
        sums=np.zeros((len(states), len(summed))),
        journal=journal.actions.view(np.uint8),
        notes_bytes=journal.actions.itemsize == 1,
        progress=journal.progress,
        seconds=np.zeros(1),
    )


def steps_of(rollout: Rollout) -> Steps:
    wide = rollout.features, rollout.pixels, rollout.masks, rollout.costs
    narrow = rollout.rewards, rollout.terminated, rollout.truncated, rollout.starts
    rows = (array.reshape(array.shape[0] * array.shape[1], array.shape[2]) for array in wide)
    return Steps(*rows, *map(np.ravel, narrow))
