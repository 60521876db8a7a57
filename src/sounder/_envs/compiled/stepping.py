"""The kernels that step a row of compiled environments into a rollout. They serve every class."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba import boolean, float64, int64, uint8

from sounder._compiled_env import OVER
from sounder._envs.base import ENDED, RUNNING, TRUNCATED
from sounder._envs.compiled import codec
from sounder._envs.compiled.calls import ADVANCE, SHOW, START, field_at, is_cut, state_at
from sounder._envs.compiled.codec import CODEC, Codec, clear_absent, decode, settle_mask, show
from sounder._envs.compiled.journal import EPISODES, MEMBER, NOTED, STARTING
from sounder._envs.compiled.state import OUTCOME
from sounder._kernels.clock import now
from sounder._kernels.jit import (
    DOUBLES,
    FLAG_ROWS,
    FLAGS,
    INDEX_ROWS,
    INDICES,
    MATRIX,
    VECTOR,
    inlined,
    kernel,
    record_type,
)
from sounder._kernels.views import address, floats_at, integers_at

SOURCES = [*codec.SOURCES, Path(__file__).with_name("journal.py"), Path(__file__)]


class VectorEnvState(NamedTuple):
    """Environments of one class. `limit` is that of a wrapper, and `restarts` is False under `one_episode`.

    `reward` is room for one. `logged` has rows of a word and whether it is a float, and so has `summed`, whose fields
    go to a rollout's costs or, under `one_episode`, are added to each environment's `sums`. `journal` has a row for
    each step, with every environment's action as words, or as bytes if it `notes_bytes`.
    """

    entry: int
    states: np.ndarray
    limit: int
    restarts: bool
    codec: Codec
    reward: np.ndarray
    logged: np.ndarray
    totals: np.ndarray
    summed: np.ndarray
    sums: np.ndarray
    journal: np.ndarray
    notes_bytes: bool
    progress: np.ndarray
    seconds: np.ndarray


class Steps(NamedTuple):
    """A rollout's arrays, with a row for each step."""

    features: np.ndarray
    pixels: np.ndarray
    masks: np.ndarray
    costs: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    starts: np.ndarray


VECTOR_ENV_STATE = record_type(
    VectorEnvState,
    *(int64, INDEX_ROWS, int64, boolean),
    *(CODEC, DOUBLES),
    *(INDEX_ROWS, DOUBLES, INDEX_ROWS, float64[:, ::1]),
    *(uint8[:, ::1], boolean, INDICES, DOUBLES),
)
STEP_ROWS = record_type(Steps, MATRIX, uint8[:, ::1], FLAG_ROWS, MATRIX, VECTOR, FLAGS, FLAGS, FLAGS)


@inlined
def _call(vector: VectorEnvState, steps: Steps, calls: int, n: int, row: int) -> int:
    """Environment `n` writes what follows into `row`."""
    vector.progress[MEMBER] = n
    own, reward = state_at(vector.states, n), address(vector.reward)
    return show(
        vector.entry,
        vector.codec,
        calls | SHOW,
        own,
        0,
        reward,
        steps.features,
        steps.pixels,
        steps.masks,
        row,
    )


@inlined
def _note_choices(vector: VectorEnvState, actions: np.ndarray, offset: int) -> None:
    """Write a whole step's discrete actions in the journal, as bytes."""
    noted, width = vector.journal[vector.progress[NOTED] - 1], len(vector.codec.firsts)
    chosen = floats_at(address(actions) + 4 * offset * width, len(noted))
    for place in range(len(noted)):
        noted[place] = np.int32(chosen[place])


@kernel((VECTOR_ENV_STATE, STEP_ROWS, int64, int64, MATRIX, int64, MATRIX), calls=SOURCES)
def step_all(
    vector: VectorEnvState,
    steps: Steps,
    t: int,
    first: int,
    actions: np.ndarray,
    offset: int,
    env_actions: np.ndarray,
) -> int:
    """Do what `Envs.step` does, from the `first` environment on. Their actions begin at row `offset`."""
    states, envs, outcome, started = vector.states, len(vector.states), RUNNING, now()
    vector.progress[NOTED] += first == 0
    vector.progress[STARTING] = False
    if vector.notes_bytes:
        _note_choices(vector, actions, offset)
    noted, width = (
        integers_at(address(vector.journal[vector.progress[NOTED] - 1]), 0),
        len(vector.codec.action),
    )
    for n in range(first, envs):
        row = t * envs + n
        decode(vector.codec, actions, offset + n, env_actions, n)
        if not vector.notes_bytes:
            for k in range(width):
                noted[n * width + k] = vector.codec.action[k]
        terminated = _call(vector, steps, ADVANCE, n, row + envs) == OVER
        steps.rewards[row] = vector.reward[0]
        for k in range(len(vector.summed)):
            if vector.restarts:
                steps.costs[row, k] = field_at(state_at(states, n), vector.summed, k)
            else:
                vector.sums[n, k] += field_at(state_at(states, n), vector.summed, k)
        ended = terminated or is_cut(state_at(states, n), vector.limit)
        if vector.codec.masked and (ended or len(vector.codec.sizes) > 1):
            settle_mask(vector.codec.sizes, steps.masks, row + envs, ended)
            clear_absent(vector.codec, steps.features, steps.masks, row + envs)
        if ended:
            steps.terminated[row], steps.truncated[row] = terminated, not terminated
            states[n, OUTCOME] = ENDED if terminated else TRUNCATED
            outcome = max(outcome, states[n, OUTCOME])
            vector.progress[EPISODES] += 1
            for k in range(len(vector.logged)):
                vector.totals[k] += field_at(state_at(states, n), vector.logged, k)
    vector.seconds[0] += now() - started
    return outcome


@kernel((VECTOR_ENV_STATE, STEP_ROWS, int64, int64), calls=SOURCES)
def reset_ended(vector: VectorEnvState, steps: Steps, t: int, first: int) -> int:
    """Do what `Envs.reset` does, from the `first` environment on."""
    envs, started = len(vector.states), now()
    vector.progress[STARTING] = True
    for n in range(first, envs):
        row = t * envs + n
        if steps.terminated[row] or steps.truncated[row]:
            steps.starts[row + envs] = True
            if vector.restarts and vector.states[n, OUTCOME] != RUNNING:  # Otherwise Python has it.
                vector.states[n, OUTCOME] = RUNNING
                _call(vector, steps, START, n, row + envs)
                if vector.codec.masked and len(vector.codec.sizes) > 1:
                    settle_mask(vector.codec.sizes, steps.masks, row + envs, False)
    vector.seconds[0] += now() - started
    return RUNNING
