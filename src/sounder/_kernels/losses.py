"""The gradient of each loss with respect to one step's outputs. `_models/autograd_loss.py` is the reference."""

import numpy as np

from sounder._kernels import records
from sounder._kernels.activations import HALF, ONE, ZERO
from sounder._kernels.distributions import LOG_ROOT_TWO_PI, legal, log_sum_exp
from sounder._kernels.jit import inlined
from sounder._kernels.records import Samples, Terms

MAX_LOG_RATIO = np.float32(20)


@inlined
def q_loss(
    samples: Samples,
    row: int,
    head: np.ndarray,
    d_head: np.ndarray,
    n: int,
    scale: np.float32,
    sums: np.ndarray,
) -> None:
    parts, chosen, begin = len(samples.sizes), ZERO, 0
    for k in range(parts):
        chosen += head[n, begin + int(samples.actions[row, k])]
        begin += samples.sizes[k]
    error, begin = chosen / np.float32(parts) - samples.returns[row], 0
    for k in range(parts):
        d_head[n, begin + int(samples.actions[row, k])] = 2 * scale * error / parts
        begin += samples.sizes[k]
    sums[records.VALUE_LOSS] += error * error


@inlined
def _policy_weight(
    terms: Terms, advantage: np.float32, log_prob: np.float32, old: np.float32, sums: np.ndarray
) -> np.float32:
    """Every policy term has the gradient `-weight × ∇log π`."""
    log_ratio = min(log_prob - old, MAX_LOG_RATIO)
    ratio = np.exp(log_ratio)
    sums[records.RATIO_ERROR] += abs(ratio - ONE)
    sums[records.CLIPPED] += abs(ratio - ONE) > terms.clip
    if terms.kl == 0:
        sums[records.KL] += ratio - ONE - log_ratio
    if terms.policy == records.LIKELIHOOD:
        sums[records.POLICY_LOSS] -= advantage * log_prob
        return advantage
    clipped = np.float32(min(max(ratio, 1 - terms.clip), 1 + terms.clip))
    sums[records.POLICY_LOSS] -= min(ratio * advantage, clipped * advantage)
    flat = clipped * advantage < ratio * advantage or log_ratio == MAX_LOG_RATIO
    return ZERO if flat else ratio * advantage


@inlined
def policy_loss(
    samples: Samples,
    row: int,
    terms: Terms,
    head: np.ndarray,
    d_head: np.ndarray,
    n: int,
    spread: np.ndarray,
    scale: np.float32,
    sums: np.ndarray,
) -> None:
    """`spread` has rows for the log deviations, their inverse exponentials, and their gradient."""
    sizes, masks, actions, old = samples.sizes, samples.masks, samples.actions, samples.outputs
    continuous = spread.shape[1]
    bonus, penalty = scale * np.float32(terms.entropy), scale * np.float32(terms.kl)

    log_prob, begin = ZERO, 0
    for k in range(len(sizes)):
        end = begin + sizes[k]
        normaliser = log_sum_exp(head, n, masks, row, begin, end)
        for j in range(begin, end):
            head[n, j] -= normaliser
        log_prob += head[n, begin + int(actions[row, k])]
        begin = end
    for k in range(continuous):
        z = (actions[row, len(sizes) + k] - head[n, begin + k]) * spread[1, k]
        log_prob -= HALF * z * z + spread[0, k] + LOG_ROOT_TWO_PI
    weight = scale * _policy_weight(terms, samples.advantages[row], log_prob, samples.log_probs[row], sums)

    begin = 0
    for k in range(len(sizes)):
        end, entropy = begin + sizes[k], ZERO
        for j in range(begin, end):
            if legal(masks, row, j):
                d_head[n, j] = np.exp(head[n, j])
                entropy -= d_head[n, j] * head[n, j]
        for j in range(begin, end):
            d_head[n, j] *= weight + bonus * (head[n, j] + entropy) + penalty
        d_head[n, begin + int(actions[row, k])] -= weight
        sums[records.ENTROPY] += entropy
        if terms.kl != 0:
            normaliser = log_sum_exp(old, row, masks, row, begin, end)
            for j in range(begin, end):
                if legal(masks, row, j):
                    was = np.exp(old[row, j] - normaliser)
                    d_head[n, j] -= penalty * was
                    sums[records.KL] += was * (old[row, j] - normaliser - head[n, j])
        begin = end
    for k in range(continuous):
        log_std, precision = spread[0, k], spread[1, k]
        z = (actions[row, len(sizes) + k] - head[n, begin + k]) * precision
        d_head[n, begin + k] = -weight * z * precision
        spread[2, k] -= weight * (z * z - ONE) + bonus
        sums[records.ENTROPY] += log_std + HALF + LOG_ROOT_TWO_PI
        if terms.kl != 0:
            shift = (head[n, begin + k] - old[row, begin + k]) * precision
            narrowing = old[row, begin + continuous + k] - log_std
            mismatch = np.exp(narrowing + narrowing) + shift * shift - ONE
            d_head[n, begin + k] += penalty * shift * precision
            spread[2, k] -= penalty * mismatch
            sums[records.KL] += HALF * mismatch - narrowing
