"""Gradient clipping and an optimizer step, in two passes over ranges of the flat vector."""

import math
from typing import NamedTuple

import numpy as np
from numba import float64, int64

from sounder._kernels.jit import (
    DOUBLES,
    INDEX_ROWS,
    INDICES,
    VECTOR,
    ZERO,
    inlined,
    inner,
    kernel,
    record_type,
)
from sounder._kernels.muon import TINY, call_muon

ADAM, RMSPROP, SGD = range(3)
RULES = {"adam": ADAM, "rmsprop": RMSPROP, "sgd": SGD, "muon": ADAM}
"""The rule of each optimizer, for all but its `matrices`."""
BETA_1, BETA_2, RMSPROP_DECAY = 0.9, 0.999, 0.99
NORM_EPSILON = 1e-6
_NONE = np.zeros(0, np.float32)


class OptimizerState(NamedTuple):
    """An optimizer, as kernels take it. Each writer counts its steps in its own `slot` of `counts`, so none is lost.

    `totals` collects this writer's steps taken, their gradient norms, and the steps refused as non-finite.
    `segments` divides the weights into rows of a beginning, an end and a period: those weights take one step in so
    many, at the rate times their entry in `scales`. A `target`, unless it is empty, follows them by the share `tau`.
    Each segment has a row of `matrices`: zeros, or its rows, columns and place in `scratch`, if it is a matrix that
    the kernel at the address `muon` steps. Its entry in `sparsities` is that of `Rates`.
    """

    rule: int
    epsilon: float
    max_norm: float
    weight_decay: float
    weights: np.ndarray
    first: np.ndarray
    second: np.ndarray
    counts: np.ndarray
    slot: int
    totals: np.ndarray
    segments: np.ndarray = np.array([[0, 1 << 62, 1]])
    scales: np.ndarray = np.ones(1)
    sparsities: np.ndarray = np.zeros(1)
    target: np.ndarray = _NONE
    tau: float = 0.0
    matrices: np.ndarray = np.zeros((1, 3), np.int64)
    scratch: np.ndarray = _NONE
    muon: int = 0


OPTIMIZER = record_type(
    OptimizerState,
    *(int64, *[float64] * 3, *[VECTOR] * 3, INDICES, int64, DOUBLES),
    *(INDEX_ROWS, DOUBLES, DOUBLES, VECTOR, float64),
    *(INDEX_ROWS, VECTOR, int64),
)
NO_OPTIMIZER = OptimizerState(SGD, 0.0, 0.0, 0.0, _NONE, _NONE, _NONE, np.zeros(0, np.int64), 0, np.zeros(0))
"""A kernel that may take steps gets this when it is to take none."""


@inner
def overlap(segments: np.ndarray, k: int, begin: int, end: int) -> tuple[int, int]:
    """Return the part of a range that is in segment `k`. If there is none, it ends before it begins."""
    return max(begin, segments[k, 0]), min(end, segments[k, 1])


@inner
def squared_norm(
    segments: np.ndarray, gradient: np.ndarray, begin: int, end: int, taken: int | np.int64
) -> float:
    """Return the squared norm of those parts of a range whose turn it is after `taken` steps."""
    total = 0.0
    for k in range(len(segments)):
        first, last = overlap(segments, k, begin, end)
        if first < last and taken % segments[k, 2] == 0:
            square, vector = ZERO, gradient[first:last]
            for i in range(len(vector)):
                square += vector[i] * vector[i]
            total += float(square)
    return total


@inner
def count_step(optimizer: OptimizerState, square: float) -> None:
    if square < math.inf:
        optimizer.totals[0] += 1
        optimizer.totals[1] += math.sqrt(square)
        optimizer.counts[optimizer.slot] += 1
    else:
        optimizer.totals[2] += 1


class Rates(NamedTuple):
    """What every rule has. It steps on `scale * gradient + decay * weight`, from the share `kept` of the weight.

    The weight then moves towards zero, and no further, by `sparsity` times the rate.
    """

    rate: float
    scale: float
    decay: float
    kept: float
    sparsity: float


@inlined
def _singles(rates: Rates) -> tuple[np.float32, np.float32, np.float32]:
    return np.float32(rates.rate), np.float32(rates.scale), np.float32(rates.decay)


@inlined
def _moved(weight: np.float32, step: np.float32, rates: Rates) -> np.float32:
    moved, pull = np.float32(rates.kept) * weight - step, np.float32(rates.rate * rates.sparsity)
    return moved - min(max(moved, -pull), pull)


@inner
def adam(
    weights: np.ndarray,
    gradient: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    rates: Rates,
    beta_1: float,
    beta_2: float,
    epsilon: float,
    count: float,
) -> None:
    _, scale, decay = _singles(rates)
    size, correction = np.float32(rates.rate / (1 - beta_1**count)), np.float32(1 / (1 - beta_2**count))
    fade_1, fade_2, least = np.float32(1 - beta_1), np.float32(1 - beta_2), np.float32(epsilon)
    for i in range(len(gradient)):
        g = scale * gradient[i] + decay * weights[i]
        m, v = first[i] + fade_1 * (g - first[i]), second[i] + fade_2 * (g * g - second[i])
        first[i], second[i] = ZERO if abs(m) < TINY else m, ZERO if v < TINY else v
        weights[i] = _moved(weights[i], size * m / (np.sqrt(v * correction) + least), rates)


@inner
def rmsprop(
    weights: np.ndarray,
    gradient: np.ndarray,
    second: np.ndarray,
    rates: Rates,
    alpha: float,
    inside: float,
    outside: float,
) -> None:
    """The two epsilons are added `inside` the root and `outside` it."""
    rate, scale, decay = _singles(rates)
    fade, within, beyond = np.float32(1 - alpha), np.float32(inside), np.float32(outside)
    for i in range(len(gradient)):
        g = scale * gradient[i] + decay * weights[i]
        v = second[i] + fade * (g * g - second[i])
        second[i] = ZERO if v < TINY else v
        weights[i] = _moved(weights[i], rate * g / (np.sqrt(v + within) + beyond), rates)


@inner
def sgd(weights: np.ndarray, gradient: np.ndarray, rates: Rates) -> None:
    rate, scale, decay = _singles(rates)
    for i in range(len(gradient)):
        weights[i] = _moved(weights[i], rate * (scale * gradient[i] + decay * weights[i]), rates)


@inner
def sgd_with_momentum(
    weights: np.ndarray,
    gradient: np.ndarray,
    velocity: np.ndarray,
    rates: Rates,
    momentum: float,
    dampening: float,
    nesterov: bool,
) -> None:
    rate, scale, decay = _singles(rates)
    carried, taken = np.float32(momentum), np.float32(1 - dampening)
    for i in range(len(gradient)):
        g = scale * gradient[i] + decay * weights[i]
        v = carried * velocity[i] + taken * g
        velocity[i] = ZERO if abs(v) < TINY else v
        weights[i] = _moved(weights[i], rate * (g + carried * v if nesterov else v), rates)


@inner
def _step_alike(
    optimizer: OptimizerState,
    whole: np.ndarray,
    k: int,
    begin: int,
    end: int,
    square: float,
    count: int,
    rate: float,
) -> None:
    """Make step number `count` on a part of segment `k`. RMSprop has epsilon inside the root."""
    rows = optimizer.matrices[k, 0]
    if rows:  # Whoever has the beginning of a matrix steps all of it.
        end = begin + rows * optimizer.matrices[k, 1] if begin == optimizer.segments[k, 0] else begin
    weights, gradient = optimizer.weights[begin:end], whole[begin:end]
    first, second = optimizer.first[begin:end], optimizer.second[begin:end]
    clip = min(1.0, optimizer.max_norm / (math.sqrt(square) + NORM_EPSILON))
    rates = Rates(rate, clip, 0.0, 1 - rate * optimizer.weight_decay, optimizer.sparsities[k])
    if rows:
        if begin < end:
            scratch = optimizer.scratch[optimizer.matrices[k, 2] :]
            call_muon(optimizer.muon, weights, gradient, first, scratch, rows, rate, clip, rates.kept)
    elif optimizer.rule == ADAM:
        adam(weights, gradient, first, second, rates, BETA_1, BETA_2, optimizer.epsilon, float(count))
    elif optimizer.rule == RMSPROP:
        rmsprop(weights, gradient, second, rates, RMSPROP_DECAY, optimizer.epsilon, 0.0)
    else:
        sgd(weights, gradient, rates)
    target, tau = optimizer.target[begin:end], np.float32(optimizer.tau)
    for i in range(len(target)):
        target[i] += tau * (weights[i] - target[i])


@inner
def step(
    optimizer: OptimizerState,
    gradient: np.ndarray,
    begin: int,
    end: int,
    square: float,
    taken: int | np.int64,
    rate: float,
) -> None:
    """Step those parts of a range whose turn it is after `taken` steps. `square` is of the norm of all such parts."""
    for k in range(len(optimizer.segments)):
        first, last = overlap(optimizer.segments, k, begin, end)
        period = optimizer.segments[k, 2]
        if first < last and taken % period == 0:
            own_rate = rate * optimizer.scales[k]
            _step_alike(optimizer, gradient, k, first, last, square, taken // period + 1, own_rate)


@kernel((OPTIMIZER, VECTOR, INDEX_ROWS, float64), ahead=False)
def apply_gradient(optimizer: OptimizerState, gradient: np.ndarray, ranges: np.ndarray, rate: float) -> None:
    """Take one step on the `ranges`, which are rows of a beginning and an end, unless the gradient is not finite."""
    square, taken = 0.0, np.int64(0)
    for slot in range(len(optimizer.counts)):
        taken += optimizer.counts[slot]
    for k in range(len(ranges)):
        square += squared_norm(optimizer.segments, gradient, ranges[k, 0], ranges[k, 1], taken)
    count_step(optimizer, square)
    if square < math.inf:
        for k in range(len(ranges)):
            step(optimizer, gradient, ranges[k, 0], ranges[k, 1], square, taken, rate)
