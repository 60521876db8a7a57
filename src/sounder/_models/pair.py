"""Running the actor's and the critic's halves of an epoch on two threads, for as long as that is faster."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

from sounder._kernels.epoch import GONE, MEETING_SHAPE

Work = Callable[[np.ndarray], None]
"""Runs the epoch kernel with the given meeting place."""

_LONGEST_PAUSE = 1024


class Pair:
    """The threads spin when they meet, which is slow if other work wants their cores.

    Both ways give the same weights, so each loss against one thread just starts a longer pause.
    """

    def __init__(self) -> None:
        self._partner = ThreadPoolExecutor(1, "sounder-critic")
        self._alone_seconds, self._pause, self._wait = math.inf, 1, 1

    def run(self, whole: Work, actor: Work, critic: Work, steps: int) -> None:
        meeting, started = np.zeros(MEETING_SHAPE), perf_counter()
        if self._wait:
            whole(meeting)
            self._wait, self._alone_seconds = self._wait - 1, (perf_counter() - started) / steps
            return
        try:
            partner = self._partner.submit(critic, meeting)
            actor(meeting)
            partner.result()
        finally:
            meeting[0, 0] = GONE  # In case an interrupt came before this thread's half began.
        lost_by = (perf_counter() - started) / steps / self._alone_seconds
        if lost_by > 1:
            self._wait = self._pause = min(int(2 * self._pause * lost_by), _LONGEST_PAUSE)
        else:
            self._pause = 1
