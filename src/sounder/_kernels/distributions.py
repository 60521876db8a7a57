"""Drawing and scoring actions.

A row of `outputs` is the logits of every discrete action, then the Gaussian means, then their log
deviations. A row of `actions` is the discrete choices, then the Gaussian draws. `masks` has a column for
each logit, or none.
"""

import math

import numpy as np
from numba import float64, int64

from sounder._kernels.activations import HALF, ZERO
from sounder._kernels.jit import inlined, inner, kernel
from sounder._kernels.records import COUNTERS, FLAG_ROWS, INDICES, MATRIX, SAMPLES, VECTOR, Samples

LOG_ROOT_TWO_PI = np.float32(0.5 * math.log(2 * math.pi))
_GOLDEN, _MIX_1, _MIX_2 = (
    np.uint64(0x9E3779B97F4A7C15),
    np.uint64(0xBF58476D1CE4E5B9),
    np.uint64(0x94D049BB133111EB),
)


@inner
def _uniform(streams: np.ndarray, n: int) -> float:
    """The next number in [0, 1) of environment `n`'s own SplitMix64 stream."""
    streams[n] += _GOLDEN
    z = streams[n]
    z = (z ^ (z >> np.uint64(30))) * _MIX_1
    z = (z ^ (z >> np.uint64(27))) * _MIX_2
    return float((z ^ (z >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


@inlined
def legal(masks: np.ndarray, row: int, option: int) -> bool:
    return masks.shape[1] == 0 or masks[row, option]


@inner
def _best(logits: np.ndarray, n: int, masks: np.ndarray, row: int, begin: int, end: int) -> int:
    """The legal option with the largest logit, or -1 if none is legal."""
    best = -1
    for j in range(begin, end):
        if legal(masks, row, j) and (best < 0 or logits[n, j] > logits[n, best]):
            best = j
    return best


@inlined
def log_sum_exp(logits: np.ndarray, n: int, masks: np.ndarray, row: int, begin: int, end: int) -> np.float32:
    peak, total = np.float32(-np.inf), ZERO
    for j in range(begin, end):
        if legal(masks, row, j):
            peak = max(peak, logits[n, j])
    for j in range(begin, end):
        if legal(masks, row, j):
            total += np.exp(logits[n, j] - peak)
    return peak + np.log(total)


@inner
def _draw(logits: np.ndarray, n: int, masks: np.ndarray, begin: int, end: int, uniform: float) -> int:
    normaliser, chosen = log_sum_exp(logits, n, masks, n, begin, end), -1
    for j in range(begin, end):
        if (
            legal(masks, n, j) and not logits[n, j] - normaliser < -80
        ):  # Rounding must not pick the impossible.
            chosen = j
            uniform -= np.exp(logits[n, j] - normaliser)
            if uniform < 0:
                break
    return chosen


@inner
def _explore(masks: np.ndarray, n: int, begin: int, end: int, uniform: float) -> int:
    options = 0
    for j in range(begin, end):
        options += legal(masks, n, j)
    skip = int(uniform * options)
    for j in range(begin, end):
        skip -= legal(masks, n, j)
        if skip < 0:
            return j
    return -1


@kernel((MATRIX, SAMPLES, int64, MATRIX, COUNTERS, float64, MATRIX))
def choose(
    features: np.ndarray,
    samples: Samples,
    t: int,
    bounds: np.ndarray,
    streams: np.ndarray,
    epsilon: float,
    commands: np.ndarray,
) -> int:
    """Pick the actions of step `t`: a draw from the policy if `epsilon` is negative, else epsilon-greedy.

    `commands` gets the continuous actions as the environment wants them; `bounds` has rows of centre, half
    range, low and high. Rows that are not `valid` use up no random numbers. Returns the first valid row
    with a non-finite feature or output or with no legal action, and otherwise -1.
    """
    (envs, continuous), sizes = commands.shape, samples.sizes
    now = slice(t * envs, (t + 1) * envs)
    features, outputs, masks = features[now], samples.outputs[now], samples.masks[now]
    actions, valid = samples.actions[now], samples.valid[now]
    for n in range(envs):
        sampling, begin, poison = epsilon < 0 and valid[n], 0, ZERO
        for j in range(features.shape[1]):
            poison += features[n, j] * ZERO
        for k in range(len(sizes)):
            end = begin + sizes[k]
            if sampling:
                chosen = _draw(outputs, n, masks, begin, end, _uniform(streams, n))
            elif epsilon > 0 and valid[n] and _uniform(streams, n) < epsilon:
                chosen = _explore(masks, n, begin, end, _uniform(streams, n))
            else:
                chosen = _best(outputs, n, masks, n, begin, end)
            poison += np.float32(np.nan) if chosen < 0 else outputs[n, chosen] * ZERO
            actions[n, k] = max(chosen - begin, 0)
            begin = end
        for k in range(continuous):
            action = outputs[n, begin + k]
            if sampling:
                radius = math.sqrt(-2 * math.log(1 - _uniform(streams, n)))
                noise = np.float32(radius * math.cos(2 * math.pi * _uniform(streams, n)))
                action += np.exp(outputs[n, begin + continuous + k]) * noise
            poison += action * ZERO
            actions[n, len(sizes) + k] = action
            commands[n, k] = min(max(bounds[0, k] + bounds[1, k] * action, bounds[2, k]), bounds[3, k])
        if valid[n] and poison != ZERO:
            return n
    return -1


@kernel((MATRIX, FLAG_ROWS, INDICES, MATRIX, VECTOR))
def score(
    outputs: np.ndarray, masks: np.ndarray, sizes: np.ndarray, actions: np.ndarray, out: np.ndarray
) -> None:
    """The log-probability of each row of `actions`."""
    continuous = actions.shape[1] - len(sizes)
    for n in range(len(actions)):
        total, begin = ZERO, 0
        for k in range(len(sizes)):
            end = begin + sizes[k]
            total += outputs[n, begin + int(actions[n, k])] - log_sum_exp(outputs, n, masks, n, begin, end)
            begin = end
        for k in range(continuous):
            log_std = outputs[n, begin + continuous + k]
            z = (actions[n, len(sizes) + k] - outputs[n, begin + k]) * np.exp(-log_std)
            total -= HALF * z * z + log_std + LOG_ROOT_TWO_PI
        out[n] = total if math.isfinite(total) else ZERO  # An idle row may have no legal action.


@kernel((MATRIX, FLAG_ROWS, INDICES, INDICES, int64, int64, VECTOR))
def greedy_values(
    outputs: np.ndarray,
    masks: np.ndarray,
    sizes: np.ndarray,
    rows: np.ndarray,
    length: int,
    envs: int,
    out: np.ndarray,
) -> None:
    """Read `outputs` as Q-values. An action of several parts is worth the mean of its parts."""
    for first in rows:
        for row in range(first, first + length * envs, envs):
            total, begin = ZERO, 0
            for size in sizes:
                best = _best(outputs, row, masks, row, begin, begin + size)
                total += outputs[row, best] if best >= 0 else ZERO
                begin += size
            out[row] = total / len(sizes)
