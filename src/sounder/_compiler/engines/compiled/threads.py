"""Many minibatches without a return to Python, on any number of threads.

The work is cut into tasks, which fixes the arithmetic. A thread takes its own tasks and then any that no other
has begun, so the result does not depend on the threads, and one that is kept from its core holds nobody up.
"""

import math
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from numba import float64, int64
from numba.extending import intrinsic

from sounder._compiler.engines.compiled import interpreter
from sounder._compiler.engines.compiled.interpreter import GRADIENT, SHARD, SHARDS, SUMS, count_valid, play
from sounder._kernels.atomics import acquire, advance_from, release, wait_for
from sounder._kernels.jit import DOUBLES, INDEX_ROWS, INDICES, inner, kernel
from sounder._kernels.numba_internals import call_address
from sounder._kernels.optimizer import OPTIMIZER, OptimizerState, count_step, overlap, squared_norm, step
from sounder._kernels.views import address, doubles_at, floats_at, integers_at
from sounder._workers.machine import usable_cores

PLAY, GATHER, STEP = 1, 2, 4
"""What a task does in a phase: play its tape; add up its ranges of the shards' gradients; step those ranges."""
_BEGUN, _DONE, _VALID_STEPS, _SQUARE, _STEPS_TAKEN = range(5)
_FIELDS = 16
"""A task's progress has so many, which gives it cache lines of its own."""
_FOR_EVER = 1 << 62


@intrinsic
def _play(typing: Any, player: Any, task: Any, rows: Any, length: Any, envs: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call_address(context, builder, arguments[0], int64(*play.signatures[0]), arguments[1:])

    return int64(int64, *play.signatures[0]), generate


@inner
def _period(tasks: np.ndarray, j: int, ranges: np.ndarray, segments: np.ndarray) -> int:
    """Return in one of how many steps a task's gradient is needed. The shards of a part agree on it."""
    first, period = j - tasks[j, SHARD], 0
    for r in range(len(ranges)):
        if first <= ranges[r, 0] < first + tasks[j, SHARDS]:
            for k in range(len(segments)):
                begin, end = overlap(segments, k, ranges[r, 1], ranges[r, 2])
                other = segments[k, 2] if begin < end else 0
                while other:  # Euclid's greatest common divisor.
                    period, other = other, period % other
    return max(period, 1)


@inner
def _gather(tasks: np.ndarray, j: int, ranges: np.ndarray, segments: np.ndarray, taken: int) -> float:
    """Add up the shards' gradients in the first's, and return the squared norm of what is to be stepped."""
    first, square = j - tasks[j, SHARD], 0.0
    for r in range(len(ranges)):
        if ranges[r, 0] == j:
            begin, end = ranges[r, 1], ranges[r, 2]
            total = floats_at(tasks[first, GRADIENT] + 4 * begin, end - begin)
            for other in range(first + 1, first + tasks[j, SHARDS]):
                more = floats_at(tasks[other, GRADIENT] + 4 * begin, end - begin)
                for i in range(end - begin):
                    total[i] += more[i]
            square += squared_norm(segments, floats_at(tasks[first, GRADIENT], end), begin, end, taken)
    return square


@inner
def _step(
    tasks: np.ndarray,
    j: int,
    ranges: np.ndarray,
    progress: np.ndarray,
    optimizer: OptimizerState,
    rate: float,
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
            if ranges[r, 0] == j:
                step(optimizer, gradient, ranges[r, 1], ranges[r, 2], square, taken, rate)


@kernel(
    (
        int64,
        int64,
        int64,
        INDICES,
        *[INDEX_ROWS] * 2,
        *[INDICES] * 3,
        int64,
        int64,
        DOUBLES,
        OPTIMIZER,
        float64,
    ),
    calls=[Path(interpreter.__file__)],
)
def work(
    thread: int,
    threads: int,
    player: int,
    progress: np.ndarray,
    tasks: np.ndarray,
    ranges: np.ndarray,
    phases: np.ndarray,
    rows: np.ndarray,
    edges: np.ndarray,
    length: int,
    envs: int,
    sums: np.ndarray,
    optimizer: OptimizerState,
    rate: float,
) -> int:
    """Take every task through the `phases` of each minibatch, `rows[edges[k] : edges[k + 1]]`.

    `ranges` has rows of a task, and the beginning and end of a part of the flat vector that is its to look after.
    A task whose weights take one step in several sits out the others, and its sums count that many times.
    Returns the valid steps of the last minibatch.
    """
    count, turn, segments = len(tasks), 0, optimizer.segments
    own = (count - thread + threads - 1) // threads
    for k in range(len(edges) - 1):
        minibatch = integers_at(address(rows) + 8 * edges[k], edges[k + 1] - edges[k])
        for phase in range(len(phases)):
            for attempt in range(own + count):
                j = thread + attempt * threads if attempt < own else attempt - own
                at = _FIELDS * j
                if acquire(progress, at + _BEGUN) == turn and advance_from(progress, at + _BEGUN, turn):
                    taken = progress[at + _STEPS_TAKEN]
                    due = (
                        len(segments) == 1 == segments[0, 2]
                        or taken % _period(tasks, j, ranges, segments) == 0
                    )
                    if phases[phase] & PLAY:
                        task = integers_at(address(tasks) + 8 * j * tasks.shape[1], tasks.shape[1])
                        if due:
                            progress[at + _VALID_STEPS] = _play(player, task, minibatch, length, envs)
                        elif j == 0:
                            progress[_VALID_STEPS] = count_valid(task, minibatch, length, envs)
                        doubles_at(task[SUMS], 1)[0] += progress[at + _VALID_STEPS] * (j == 0)
                    if phases[phase] & GATHER:
                        square = _gather(tasks, j, ranges, segments, taken) if due else 0.0
                        doubles_at(address(progress), 0)[at + _SQUARE] = square
                    if phases[phase] & STEP and progress[_VALID_STEPS]:
                        _step(tasks, j, ranges, progress, optimizer, rate)
                    release(progress, at + _DONE, turn + 1)
            turn += 1
            for j in range(count):
                wait_for(progress, _FIELDS * j + _DONE, turn, np.int64(_FOR_EVER))
    for j in range(count if thread == 0 else 0):
        added, period = doubles_at(tasks[j, SUMS], len(sums)), _period(tasks, j, ranges, segments)
        for i in range(len(sums)):
            sums[i] += added[i] * (period if i else 1)
            added[i] = 0
    return progress[_VALID_STEPS]


def _help(jobs: "SimpleQueue[Callable[[], int] | None]") -> None:
    while job := jobs.get():
        job()
        del job  # Or its arrays would live until the next one.


class Threads:
    """The caller's thread, and helpers that sleep between calls. They end when this object is freed."""

    def __init__(self, cores: int) -> None:
        self.count = min(cores, usable_cores()) if cores > 1 else 1
        self._jobs: SimpleQueue[Callable[[], int] | None] = SimpleQueue()
        self._helpers = 0

    def run(self, threads: int, steps_taken: int, tasks: np.ndarray, *rest: Any) -> int:
        """Call `work`. A helper that wakes when all is done finds nothing to take, so none is waited for."""
        progress = np.zeros(_FIELDS * len(tasks), np.int64)
        progress[_STEPS_TAKEN::_FIELDS] = steps_taken
        arguments, perform = (threads, play.address, progress, tasks, *rest), work.unchecked
        while self._helpers < threads - 1:
            threading.Thread(target=_help, args=(self._jobs,), name="sounder-learner", daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)
            self._helpers += 1
        try:
            for thread in range(1, threads):
                self._jobs.put(partial(perform, thread, *arguments))
        finally:  # Ctrl-C must not leave helpers changing the weights while they are saved.
            valid = perform(0, *arguments)
        return valid
