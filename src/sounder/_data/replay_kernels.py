"""The loops over a replay buffer's links: laying rows out, following them, and summing rewards along them.

A row's position counts all rows ever written. Its slot in each column is the position modulo the capacity.
"""

import numpy as np
from numba import boolean, float32, float64, int64, uint8

from sounder._kernels.jit import DOUBLES, FLAG_ROWS, FLAGS, INDEX_ROWS, INDICES, MATRIX, VECTOR, ZERO, kernel

FRAME, START, STEP = range(3)
"""A row's kind: it holds only an older frame of a stack; an episode's first observation; or a step and its result."""
_KINDS = uint8[::1]
_LINKS = _KINDS, INDICES, INDEX_ROWS, INDICES


@kernel((*_LINKS, int64, int64, INDICES, FLAG_ROWS, FLAG_ROWS, FLAG_ROWS, INDEX_ROWS), ahead=False)
def link_rows(
    kinds: np.ndarray,
    previous: np.ndarray,
    older: np.ndarray,
    following: np.ndarray,
    written: int,
    frames: int,
    heads: np.ndarray,
    starts: np.ndarray,
    valid: np.ndarray,
    shifted: np.ndarray,
    made: np.ndarray,
) -> int:
    """Link in a batch's rows, one environment after another, move its `heads` on, and return how many there are.

    A step makes one observation, or two if it is an episode's first. An observation takes a row for each of its
    `frames`, unless the step only `shifted` them. `made` gets a column for each row: its slot, the rows of its step
    and of its observation in the batch's tables, its frame, and whether a reset has replaced that observation.
    """
    capacity, envs, count = len(kinds), len(heads), 0
    for n in range(envs):
        for t in range(len(valid) - 1):
            opens = starts[t, n] or (t == 0 and heads[n] < 0)
            for is_step in range(1 - opens, 2 * valid[t, n]):
                linked = frames > 1 and is_step == 1 and shifted[t, n]
                for frame in range(linked * (frames - 1), frames):
                    position, newest = written + count, frame == frames - 1
                    slot, before = position % capacity, heads[n] if newest else -1
                    kinds[slot], previous[slot], following[slot] = newest * (START + is_step), before, -1
                    if frames > 1:
                        older[slot, 0] = before if linked else position - 1
                    if before >= 0 and position - before < capacity:
                        following[before % capacity] = position
                    made[0, count], made[1, count] = slot, t * envs + n
                    made[2, count], made[3, count] = (t + is_step) * envs + n, frame
                    made[4, count] = is_step * starts[t + 1, n]
                    count += 1
                heads[n] = written + count - 1
    return count


@kernel(
    (*_LINKS, VECTOR, FLAGS, int64, int64, boolean, INDICES, int64, INDEX_ROWS, FLAG_ROWS, MATRIX, FLAG_ROWS),
    ahead=False,
)
def follow_paths(
    kinds: np.ndarray,
    previous: np.ndarray,
    older: np.ndarray,
    following: np.ndarray,
    all_rewards: np.ndarray,
    all_terminated: np.ndarray,
    oldest: int,
    frames: int,
    across: bool,
    candidates: np.ndarray,
    found: int,
    path: np.ndarray,
    is_step: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
) -> int:
    """Add a path to the `found` ones for each candidate that is a whole step, while there is room, and count them."""
    capacity = len(kinds)
    for n in range(len(candidates)):
        position = candidates[n]
        slot = position % capacity
        earliest = previous[slot]
        for _ in range(frames - 1):
            if earliest >= oldest:
                earliest = older[earliest % capacity, 0]
        if kinds[slot] != STEP or earliest < oldest or found == path.shape[1]:
            continue
        path[0, found], moved = previous[slot], True
        for k in range(len(is_step)):
            if k:
                after = following[slot]
                moved = after >= 0 and (across or kinds[after % capacity] == STEP)
                if moved:
                    position, slot = after, after % capacity
            path[k + 1, found], is_step[k, found] = position, moved and kinds[slot] == STEP
            rewards[k, found], terminated[k, found] = all_rewards[slot], all_terminated[slot]
        found += 1
    return found


@kernel(
    (FLAG_ROWS, MATRIX, FLAG_ROWS, float64[:, ::1], int64, float32[:, :, :], float32[:, :, :]), ahead=False
)
def n_step_returns(
    is_step: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    discounts: np.ndarray,
    n_step: int,
    totals: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Fill `[time, sample, 1]` discounted rewards, and the `[time, sample, k]` weights of the value `k + 1` steps on.

    A return stops early where its steps do, and is bootstrapped there unless the episode terminated. If `weights` has
    one column, that is for the value wherever the return stopped.
    """
    for t in range(len(totals)):
        for n in range(totals.shape[1]):
            total, discount, steps = ZERO, 1.0, 0
            for k in range(t, min(t + n_step, len(is_step))):
                if not is_step[k, n]:
                    break
                total, discount, steps = (
                    total + np.float32(discount) * rewards[k, n],
                    discount * discounts[k, n],
                    steps + 1,
                )
                if terminated[k, n]:
                    steps = 0
                    break
            totals[t, n, 0] = total
            for k in range(weights.shape[2]):
                weights[t, n, k] = discount if k + 1 == min(steps, weights.shape[2]) else 0.0


@kernel((INDICES, DOUBLES, INDICES, _KINDS, int64), ahead=False)
def walk_ahead(
    positions: np.ndarray, shares: np.ndarray, following: np.ndarray, kinds: np.ndarray, most: int
) -> None:
    """Move each position by its share of the rows that are left in its episode, itself included, or of the `most`."""
    capacity = len(following)
    for n in range(len(positions)):
        left, after = 1, following[positions[n] % capacity]
        while left < most and after >= 0 and kinds[after % capacity] == STEP:
            left, after = left + 1, following[after % capacity]
        for _ in range(int(shares[n] * left)):
            positions[n] = following[positions[n] % capacity]
