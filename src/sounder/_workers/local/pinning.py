"""Which core each worker runs on, when workers are woken together and the slowest sets the pace. Linux only.

Only a worker's main thread is affected, and what that starts from then on.
"""

import contextlib
import ctypes
import functools
import math
import os
import time
from collections.abc import Mapping

_SHORTEST_SECONDS = 0.01
"""In shorter calls, a trade would come too late to pay for the cold caches."""


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class Seating:
    """`pids` has the process of each rank. Workers that fill the machine get a core each.

    Cores are often unequal: a neighbour shares one, or they are of two kinds. So two workers trade theirs
    halfway through a call, and both finish at the mean pace. More would need the caller to make several
    trades at once, which it cannot: after each, it waits milliseconds for a core.
    """

    def __init__(self) -> None:
        self._cores: list[int] = []
        self.trade_at = math.inf
        """When to call `trade`, by `time.monotonic`."""

    def seat(self, pids: Mapping[int, int]) -> None:
        if not hasattr(os, "SCHED_BATCH"):
            return
        for pid in pids.values():
            # Otherwise a process that a pipe woke tends to run on the waker's core, and workers take turns.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(pid, os.SCHED_BATCH, os.sched_param(0))
        cores = sorted(os.sched_getaffinity(0))
        if sorted(pids) == list(range(len(cores))):
            self._cores = cores
            self._pin(pids)

    def expect(self, seconds: float) -> None:
        pays = len(self._cores) == 2 and seconds >= _SHORTEST_SECONDS
        self.trade_at = time.monotonic() + seconds / 2 if pays else math.inf

    def trade(self, pids: Mapping[int, int]) -> None:
        self.trade_at = math.inf
        self._cores.reverse()
        self._pin(pids)

    def _pin(self, pids: Mapping[int, int]) -> None:
        here = _libc().sched_getcpu()
        for rank in sorted(pids, key=lambda rank: self._cores[rank] == here):  # Give this core away last.
            with contextlib.suppress(OSError):
                os.sched_setaffinity(pids[rank], {self._cores[rank]})
