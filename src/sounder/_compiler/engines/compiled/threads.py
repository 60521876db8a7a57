"""Many minibatches without a return to Python, on any number of threads.

The work is cut into tasks, which fixes the arithmetic. A thread takes its own tasks and then any that no other
has begun, so the result does not depend on the threads, and one that is kept from its core holds nobody up.
"""

import math
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from numba import float64, int64
from numba.extending import intrinsic

from sounder._compiler.engines.compiled.interpreter import GRADIENT, SHARD, SHARDS, SUMS, play
from sounder._kernels.atomics import acquire, advance_from, release, wait_for
from sounder._kernels.descent import DESCENT, Descent, count_step, squared_norm, step
from sounder._kernels.jit import DOUBLES, INDEX_ROWS, INDICES, inner, kernel
from sounder._kernels.numba_internals import call_address
from sounder._kernels.views import address, doubles_at, floats_at, integers_at
from sounder._workers.machine import usable_cores

PLAY, GATHER, STEP = 1, 2, 4
"""What a task does in a phase: play its tape; add up its ranges of the shards' gradients; step those ranges."""
_BEGUN, _DONE, _VALID_STEPS, _SQUARE, _STEPS_TAKEN = range(5)
_FIELDS = 16
"""Of a task's progress, so that each has cache lines of its own."""
_FOR_EVER = 1 << 62


@intrinsic
def _play(typing: Any, player: Any, task: Any, rows: Any, length: Any, envs: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call_address(context, builder, arguments[0], int64(*play.signatures[0]), arguments[1:])

    return int64(int64, *play.signatures[0]), generate


@inner
def _gather(tasks: np.ndarray, j: int, ranges: np.ndarray) -> float:
    """Returns the squared norm of the sum, which is left with the first shard."""
    first, square = j - tasks[j, SHARD], 0.0
    for r in range(len(ranges)):
        if ranges[r, 0] == j:
            begin, end = ranges[r, 1], ranges[r, 2]
            total = floats_at(tasks[first, GRADIENT] + 4 * begin, end - begin)
            for other in range(first + 1, first + tasks[j, SHARDS]):
                more = floats_at(tasks[other, GRADIENT] + 4 * begin, end - begin)
                for i in range(end - begin):
                    total[i] += more[i]
            square += squared_norm(floats_at(tasks[first, GRADIENT], end), begin, end)
    return square


@inner
def _step(
    tasks: np.ndarray,
    j: int,
    ranges: np.ndarray,
    progress: np.ndarray,
    optimizer: Descent,
    rate: float,
    period: int,
) -> None:
    square = 0.0
    for each in range(len(tasks)):
        square += doubles_at(address(progress), 0)[_FIELDS * each + _SQUARE]
    if j == 0:
        count_step(optimizer, square)
    if square < math.inf:
        taken = progress[_FIELDS * j + _STEPS_TAKEN]
        progress[_FIELDS * j + _STEPS_TAKEN] += 1
        gradient = floats_at(tasks[0, GRADIENT], len(optimizer.weights))
        for r in range(len(ranges)):
            if ranges[r, 0] == j and taken % period == 0:
                step(optimizer, gradient, ranges[r, 1], ranges[r, 2], square, taken // period + 1, rate)


@kernel(
    (int64, int64, int64, INDICES, *[INDEX_ROWS] * 2, *[INDICES] * 4, int64, int64, DOUBLES, DESCENT, float64)
)
def work(
    thread: int,
    threads: int,
    player: int,
    progress: np.ndarray,
    tasks: np.ndarray,
    ranges: np.ndarray,
    delayed: np.ndarray,
    phases: np.ndarray,
    rows: np.ndarray,
    edges: np.ndarray,
    length: int,
    envs: int,
    sums: np.ndarray,
    optimizer: Descent,
    rate: float,
) -> int:
    """Take every task through the `phases` of each minibatch, `rows[edges[k] : edges[k + 1]]`.

    `ranges` has rows of a task, and the beginning and end of a part of the flat vector that is its to look after.
    A `delayed` task sits out all but one minibatch in the optimizer's `delay`, and its sums count that many times.
    Returns the valid steps of the last minibatch.
    """
    count, turn = len(tasks), 0
    own = (count - thread + threads - 1) // threads
    for k in range(len(edges) - 1):
        minibatch = integers_at(address(rows) + 8 * edges[k], edges[k + 1] - edges[k])
        for phase in range(len(phases)):
            for attempt in range(own + count):
                j = thread + attempt * threads if attempt < own else attempt - own
                at = _FIELDS * j
                if acquire(progress, at + _BEGUN) == turn and advance_from(progress, at + _BEGUN, turn):
                    period = optimizer.delay if delayed[j] else 1
                    due = progress[at + _STEPS_TAKEN] % period == 0
                    if phases[phase] & PLAY and due:
                        task = integers_at(address(tasks) + 8 * j * tasks.shape[1], tasks.shape[1])
                        progress[at + _VALID_STEPS] = _play(player, task, minibatch, length, envs)
                        doubles_at(task[SUMS], 1)[0] += progress[at + _VALID_STEPS] * (j == 0)
                    if phases[phase] & GATHER:
                        doubles_at(address(progress), 0)[at + _SQUARE] = (
                            _gather(tasks, j, ranges) if due else 0.0
                        )
                    if phases[phase] & STEP and progress[_VALID_STEPS]:
                        _step(tasks, j, ranges, progress, optimizer, rate, period)
                    release(progress, at + _DONE, turn + 1)
            turn += 1
            for j in range(count):
                wait_for(progress, _FIELDS * j + _DONE, turn, np.int64(_FOR_EVER))
    for j in range(count if thread == 0 else 0):
        added = doubles_at(tasks[j, SUMS], len(sums))
        for i in range(len(sums)):
            sums[i] += added[i] * (optimizer.delay if delayed[j] else 1)
            added[i] = 0
    return progress[_VALID_STEPS]


class Threads:
    """The caller's thread, and helpers that sleep between calls."""

    def __init__(self, cores: int) -> None:
        self.count = min(cores, usable_cores()) if cores > 1 else 1
        self._helpers = ThreadPoolExecutor(max(1, self.count - 1), "sounder-learner")

    def run(self, threads: int, steps_taken: int, tasks: np.ndarray, *rest: Any) -> int:
        """Call `work`. A helper that wakes when all is done finds nothing to take, so none is waited for."""
        progress = np.zeros(_FIELDS * len(tasks), np.int64)
        progress[_STEPS_TAKEN::_FIELDS] = steps_taken
        arguments, helping = (threads, play.address, progress, tasks, *rest), []
        try:
            for thread in range(1, threads):
                helping.append(self._helpers.submit(work.unchecked, thread, *arguments))
            return work.unchecked(0, *arguments)
        except BaseException:  # Ctrl-C must not leave helpers changing the weights while they are saved.
            wait(helping)
            raise
