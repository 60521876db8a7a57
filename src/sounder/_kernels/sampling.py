"""Drawing actions. `_models/distributions.py` has their densities.

A row of `outputs` is the logits of every discrete action, then the means of the continuous ones, then their log
deviations. A row of `actions` is the discrete choices, then the continuous draws, on a scale where -1 to 1 spans
their bounds. `masks` has a column for each logit, or none.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import float64, int64, uint64

from sounder._kernels.jit import FLAG_ROWS, FLAGS, INDICES, MATRIX, ZERO, inlined, inner, kernel, record_type

DISTRIBUTIONS = ("gaussian", "squashed", "beta")
_GAUSSIAN, _SQUASHED, _BETA = range(len(DISTRIBUTIONS))
INSIDE = 1 - 2.0**-22
"""A bounded draw stays this near to zero, so that its density is finite."""
SAMPLE, GREEDY = -1.0, 0.0
"""Values of `epsilon` that draw from the policy, and that take its best action."""
_GOLDEN, _MIX_1, _MIX_2 = (
    np.uint64(0x9E3779B97F4A7C15),
    np.uint64(0xBF58476D1CE4E5B9),
    np.uint64(0x94D049BB133111EB),
)


class Choices(NamedTuple):
    """An action space and its distribution, then a batch's arrays with a row for each step.

    `sizes` has the number of options of each discrete action; `bounds` has rows of centre, half range, low and high.
    """

    sizes: np.ndarray
    bounds: np.ndarray
    distribution: int
    features: np.ndarray
    masks: np.ndarray
    outputs: np.ndarray
    actions: np.ndarray
    valid: np.ndarray


_CHOICES = record_type(Choices, INDICES, MATRIX, int64, MATRIX, FLAG_ROWS, MATRIX, MATRIX, FLAGS)


@inner
def _uniform(streams: np.ndarray, n: int) -> float:
    """The next number in [0, 1) of environment `n`'s own SplitMix64 stream."""
    streams[n] += _GOLDEN
    z = streams[n]
    z = (z ^ (z >> np.uint64(30))) * _MIX_1
    z = (z ^ (z >> np.uint64(27))) * _MIX_2
    return float((z ^ (z >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


@inner
def _normal(streams: np.ndarray, n: int) -> float:
    radius = math.sqrt(-2 * math.log(1 - _uniform(streams, n)))
    return radius * math.cos(2 * math.pi * _uniform(streams, n))


@inner
def _gamma(streams: np.ndarray, n: int, shape: float) -> float:
    """Marsaglia and Tsang's method, for a shape of at least 1."""
    centre = shape - 1 / 3
    while centre < math.inf:
        z = _normal(streams, n)
        root = 1 + z / math.sqrt(9 * centre)
        cube = root * root * root
        if cube > 0 and math.log(1 - _uniform(streams, n)) < z * z / 2 + centre * (1 - cube + math.log(cube)):
            return centre * cube
    return math.nan


@inner
def _number(distribution: int, mean: float, log_std: float, streams: np.ndarray, n: int, draw: bool) -> float:
    """A draw, or else the action that the policy holds to be best."""
    if draw and distribution == _BETA:
        mode, concentration = 1 / (1 + math.exp(-2 * mean)), math.exp(-2 * log_std)
        above = _gamma(streams, n, 1 + concentration * mode)
        number = 2 * above / (above + _gamma(streams, n, 1 + concentration * (1 - mode))) - 1
    else:
        number = mean + math.exp(log_std) * _normal(streams, n) if draw else mean
        if distribution == _GAUSSIAN:
            return number
        number = math.tanh(number) + 0 * number
    return INSIDE if number > INSIDE else -INSIDE if number < -INSIDE else number


@inlined
def _legal(masks: np.ndarray, row: int, option: int) -> bool:
    return masks.shape[1] == 0 or masks[row, option]


@inner
def _best(logits: np.ndarray, masks: np.ndarray, row: int, begin: int, end: int) -> int:
    """The legal option with the largest logit, or -1 if none is legal."""
    best = -1
    for j in range(begin, end):
        if _legal(masks, row, j) and (best < 0 or logits[row, j] > logits[row, best]):
            best = j
    return best


@inner
def _draw(
    logits: np.ndarray, masks: np.ndarray, row: int, begin: int, end: int, best: int, uniform: float
) -> int:
    peak, total, chosen = logits[row, best], ZERO, -1
    for j in range(begin, end):
        if _legal(masks, row, j):
            total += np.exp(logits[row, j] - peak)
    uniform *= total  # type: ignore[assignment]
    for j in range(begin, end):
        if _legal(masks, row, j) and logits[row, j] - peak > -80:  # Rounding must not pick the impossible.
            chosen = j
            uniform -= np.exp(logits[row, j] - peak)
            if uniform < 0:
                break
    return chosen if total < math.inf else -1


@inner
def _explore(masks: np.ndarray, row: int, begin: int, end: int, uniform: float) -> int:
    options = 0
    for j in range(begin, end):
        options += _legal(masks, row, j)
    skip = int(uniform * options)
    for j in range(begin, end):
        skip -= _legal(masks, row, j)
        if skip < 0:
            return j
    return -1


@kernel((_CHOICES, int64, uint64[::1], float64, MATRIX))
def choose(choices: Choices, t: int, streams: np.ndarray, epsilon: float, env_actions: np.ndarray) -> int:
    """Pick the actions of step `t`: a draw from the policy if `epsilon` is negative, else epsilon-greedy.

    `env_actions` gets the continuous actions as the environment wants them. Rows that are not `valid` use up no
    random numbers. Returns the first valid environment with a non-finite feature or output or with no legal
    action, and otherwise -1.
    """
    sizes, bounds, distribution, features, masks, outputs, actions, valid = choices
    envs, continuous = env_actions.shape
    for n in range(envs):
        row = t * envs + n
        sampling, begin, poison = epsilon < 0 and valid[row], 0, ZERO
        for j in range(features.shape[1]):
            poison += features[row, j] * ZERO
        for k in range(len(sizes)):
            end = begin + sizes[k]
            chosen = _best(outputs, masks, row, begin, end)
            if sampling and chosen >= 0:
                chosen = _draw(outputs, masks, row, begin, end, chosen, _uniform(streams, n))
            elif epsilon > 0 and valid[row] and _uniform(streams, n) < epsilon:
                chosen = _explore(masks, row, begin, end, _uniform(streams, n))
            poison += np.float32(np.nan) if chosen < 0 else outputs[row, chosen] * ZERO
            actions[row, k] = max(chosen - begin, 0)
            begin = end
        for k in range(continuous):
            mean, log_std = float(outputs[row, begin + k]), float(outputs[row, begin + continuous + k])
            action = np.float32(_number(distribution, mean, log_std, streams, n, sampling))
            if epsilon > 0 and valid[row] and _uniform(streams, n) < epsilon:
                # Half of these lie at a bound. Uniform pushes mostly cancel, and seldom get a body to a reward.
                action = np.float32(min(max(4 * _uniform(streams, n) - 2, -INSIDE), INSIDE))
            poison += action * ZERO
            actions[row, len(sizes) + k] = action
            env_actions[n, k] = min(max(bounds[0, k] + bounds[1, k] * action, bounds[2, k]), bounds[3, k])
        if valid[row] and poison != ZERO:
            return n
    return -1
