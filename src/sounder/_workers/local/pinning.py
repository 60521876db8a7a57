"""Which core each worker runs on, when workers are woken together and the slowest sets the pace. Linux only."""

import contextlib
import os
from collections.abc import Mapping


def pin(pids: Mapping[int, int]) -> None:
    """`pids` has the process of each rank. Workers that fill the machine get a core each.

    Only a worker's main thread is affected, and what that starts from then on.
    """
    if not hasattr(os, "SCHED_BATCH"):
        return
    cores = sorted(os.sched_getaffinity(0))
    for rank, pid in pids.items():
        # Otherwise a process that a pipe woke tends to run on the waker's core, and workers take turns.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(pid, os.SCHED_BATCH, os.sched_param(0))
        if sorted(pids) == list(range(len(cores))):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(pid, {cores[rank]})
