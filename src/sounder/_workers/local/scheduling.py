"""Advice on where and when to run workers, for the systems that take it. Only their speed depends on it."""

import contextlib
import os
import sys
from collections.abc import Mapping

_NICENESS = 6  # A quarter of the caller's weight. Lower still, they would starve beside other programs.


def lower_priority(pid: int) -> None:
    """Not on Windows, where a process of lower priority runs only when no other wants to."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)


def pin(pids: Mapping[int, int]) -> None:
    """`pids` has the process of each rank. Workers that fill a Linux machine get a core each.

    Only a worker's main thread is affected, and what that starts from then on.
    """
    if not hasattr(os, "SCHED_BATCH"):
        return
    cores = sorted(os.sched_getaffinity(0))
    for rank, pid in pids.items():
        # Otherwise a process that a message woke tends to run on the waker's core, and workers take turns.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(pid, os.SCHED_BATCH, os.sched_param(0))
        if sorted(pids) == list(range(len(cores))):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(pid, {cores[rank]})
