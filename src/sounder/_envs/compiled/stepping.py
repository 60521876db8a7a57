"""The kernels that step a row of compiled environments into a rollout. They serve every class."""

import inspect
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba import boolean, float64, int64, types, uint8

from sounder._envs import base
from sounder._envs.base import ENDED, RUNNING, TRUNCATED
from sounder._envs.compiled import state
from sounder._envs.compiled.state import ELAPSED, MAX_STEPS, OUTCOME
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
    inner,
    kernel,
    record_type,
)
from sounder._kernels.views import address, bytes_at, caller, doubles_at, floats_at, integers_at
from sounder._specs.structure import Malformed

ENTRY = types.Tuple((float64, boolean))(boolean, int64, int64, int64, int64)
"""Whether to start an episode; then the addresses of the state, the action, the observation and the mask."""
_enter = caller(ENTRY, raises=True)
_CONSTANTS = [Path(inspect.getfile(module)) for module in (base, state)]

IN_FEATURES, IN_PIXELS, BY_ELEMENT = range(3)
"""Where `observe` writes: straight into one of the rollout's rows, or into `out`, from which `elements` are taken."""
STEPS, MEMBER, STARTING, EPISODES, NOTED = range(5)
"""`progress` has the steps taken, the environment that is running, whether that is starting an episode, the episodes
that are in `totals`, and the steps that are in `journal`."""
UNSIGNED, SIGNED, FLOATING = range(3)


class VectorEnvState(NamedTuple):
    """Environments of one class. `limit` is that of a wrapper, and `restarts` is False under `one_episode`.

    `elements` has rows of a number's offset in `out`, its kind and size, whether it is a pixel, its column, and its
    options if it is one-hot; its `shift` is subtracted first. `bounds` has rows of centre, half range, low and high.
    The first two scale a continuous action if it is `exact`; it is rounded if it is `whole`. `logged` has rows of a
    word and whether it is a float, and so has `summed`, whose fields go to a rollout's costs or, under `one_episode`,
    are added to each environment's `sums`. `journal` has a row for each step, with
    every environment's action as words, or as bytes if it `notes_bytes`.
    """

    entry: int
    states: np.ndarray
    limit: int
    restarts: bool
    target: int
    out: np.ndarray
    elements: np.ndarray
    shifts: np.ndarray
    observed: int
    action: np.ndarray
    firsts: np.ndarray
    sizes: np.ndarray
    masked: bool
    bounds: np.ndarray
    exact: bool
    whole: bool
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
    *(int64, INDICES, INDEX_ROWS, DOUBLES, int64),
    *(INDICES, INDICES, INDICES, boolean, float64[:, ::1], boolean, boolean),
    *(INDEX_ROWS, DOUBLES, INDEX_ROWS, float64[:, ::1]),
    *(uint8[:, ::1], boolean, INDICES, DOUBLES),
)
STEP_ROWS = record_type(Steps, MATRIX, uint8[:, ::1], FLAG_ROWS, MATRIX, VECTOR, FLAGS, FLAGS, FLAGS)


@inlined
def _number_at(at: int, kind: int, size: int) -> float:
    if kind == FLOATING:
        return doubles_at(at, 1)[0] if size == 8 else float(floats_at(at, 1)[0])
    bits, spare = 0, 64 - 8 * size
    for n in range(size):
        bits |= int64(bytes_at(at, size)[n]) << (8 * n)
    return float(bits << spare >> spare) if kind == SIGNED else float(np.uint64(bits))


@inlined
def _field(states: np.ndarray, n: int, fields: np.ndarray, k: int) -> float:
    word = address(states) + 8 * (n * states.shape[1] + fields[k, 0])
    return doubles_at(word, 1)[0] if fields[k, 1] else float(integers_at(word, 1)[0])


@inner
def _take_elements(vector: VectorEnvState, features: np.ndarray, pixels: np.ndarray, row: int) -> None:
    for column in range(vector.observed):
        features[row, column] = 0
    for n in range(len(vector.elements)):
        offset, kind, size, is_pixel, column, options = vector.elements[n]
        number = _number_at(address(vector.out) + offset, kind, size) - vector.shifts[n]
        if is_pixel:
            pixels[row, column] = number
        elif not options:
            features[row, column] = number
        elif 0 <= number < options:
            features[row, column + int(number)] = 1
        else:
            raise Malformed


@inner
def _settle_mask(sizes: np.ndarray, masks: np.ndarray, row: int, ended: bool) -> None:
    """A part with no legal option takes its first. A mask that allows nothing stays so, unless the episode ended."""
    allowed, begin = False, 0
    for option in range(masks.shape[1]):
        allowed |= masks[row, option]
    for size in sizes:
        idle = True
        for option in range(begin, begin + size):
            idle &= not masks[row, option]
            masks[row, option] |= ended and not allowed
        masks[row, begin] |= idle and allowed
        begin += size


@inlined
def _call(vector: VectorEnvState, steps: Steps, starting: bool, n: int, row: int) -> tuple[float, bool]:
    """Environment `n` writes what follows into `row`."""
    features, pixels, masks = steps.features, steps.pixels, steps.masks
    vector.progress[MEMBER] = n
    out = address(vector.out)
    if vector.target == IN_FEATURES:
        out = address(features) + 4 * row * features.shape[1]
    elif vector.target == IN_PIXELS:
        out = address(pixels) + row * pixels.shape[1]
    own, mask = address(vector.states) + 8 * n * vector.states.shape[1], address(masks) + row * masks.shape[1]
    result = _enter(vector.entry, starting, own, address(vector.action), out, mask)
    if vector.target == BY_ELEMENT:
        _take_elements(vector, features, pixels, row)
    for option in range(0 if vector.masked else masks.shape[1]):
        masks[row, option] = True
    return result


@inlined
def _decode(vector: VectorEnvState, actions: np.ndarray, row: int, env_actions: np.ndarray, n: int) -> None:
    for k in range(len(vector.firsts)):
        vector.action[k] = int(actions[row, k]) + vector.firsts[k]
    bounds = vector.bounds
    for k in range(env_actions.shape[1]):
        number = bounds[0, k] + bounds[1, k] * actions[row, k] if vector.exact else env_actions[n, k]
        number = min(max(np.rint(number) if vector.whole else number, bounds[2, k]), bounds[3, k])
        if vector.whole:
            vector.action[k] = number
        else:
            doubles_at(address(vector.action), 0)[k] = number


@inlined
def _note_choices(vector: VectorEnvState, actions: np.ndarray, offset: int) -> None:
    """Write a whole step's discrete actions in the journal, as bytes."""
    noted, width = vector.journal[vector.progress[NOTED] - 1], len(vector.firsts)
    chosen = floats_at(address(actions) + 4 * offset * width, len(noted))
    for place in range(len(noted)):
        noted[place] = np.int32(chosen[place])


@kernel((VECTOR_ENV_STATE, STEP_ROWS, int64, int64, MATRIX, int64, MATRIX), calls=_CONSTANTS)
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
    noted, width = integers_at(address(vector.journal[vector.progress[NOTED] - 1]), 0), len(vector.action)
    for n in range(first, envs):
        row = t * envs + n
        _decode(vector, actions, offset + n, env_actions, n)
        if not vector.notes_bytes:
            for k in range(width):
                noted[n * width + k] = vector.action[k]
        steps.rewards[row], terminated = _call(vector, steps, False, n, row + envs)
        states[n, ELAPSED] += 1
        for k in range(len(vector.summed)):
            if vector.restarts:
                steps.costs[row, k] = _field(states, n, vector.summed, k)
            else:
                vector.sums[n, k] += _field(states, n, vector.summed, k)
        ended = terminated or states[n, ELAPSED] >= min(states[n, MAX_STEPS], vector.limit)
        if vector.masked and (ended or len(vector.sizes) > 1):
            _settle_mask(vector.sizes, steps.masks, row + envs, ended)
        if ended:
            steps.terminated[row], steps.truncated[row] = terminated, not terminated
            states[n, OUTCOME] = ENDED if terminated else TRUNCATED
            outcome = max(outcome, states[n, OUTCOME])
            vector.progress[EPISODES] += 1
            for k in range(len(vector.logged)):
                vector.totals[k] += _field(states, n, vector.logged, k)
    vector.seconds[0] += now() - started
    return outcome


@kernel((VECTOR_ENV_STATE, STEP_ROWS, int64, int64), calls=_CONSTANTS)
def reset_ended(vector: VectorEnvState, steps: Steps, t: int, first: int) -> int:
    """Do what `Envs.reset` does, from the `first` environment on."""
    envs, started = len(vector.states), now()
    vector.progress[STARTING] = True
    for n in range(first, envs):
        row = t * envs + n
        if steps.terminated[row] or steps.truncated[row]:
            steps.starts[row + envs] = True
            if vector.restarts and vector.states[n, OUTCOME] != RUNNING:  # Otherwise Python has it.
                vector.states[n, ELAPSED], vector.states[n, OUTCOME] = 0, RUNNING
                _call(vector, steps, True, n, row + envs)
                if vector.masked and len(vector.sizes) > 1:
                    _settle_mask(vector.sizes, steps.masks, row + envs, False)
    vector.seconds[0] += now() - started
    return RUNNING


@kernel((int64, boolean, int64, int64, int64, int64))
def call_entry(entry: int, starting: bool, row: int, action: int, out: int, mask: int) -> tuple[float, bool]:
    """Call an `ENTRY` from Python."""
    return _enter(entry, starting, row, action, out, mask)
