"""Compiling a machine's first kernels on the cores that a run's own workers leave idle."""

import contextlib

from sounder._kernels import cache
from sounder._kernels.jit import count_missing, load_kernels
from sounder._schemes.registry import WORKER_MODULES
from sounder._workers import open_pool
from sounder._workers.machine import usable_cores
from sounder._workers.pool import Pool

_KERNELS_FOR_A_HELPER = 5
"""Fewer are compiled before another process has started."""


def warm_up(pool: Pool) -> None:
    """Make the declared kernels ready. Local workers share in compiling them, or else helpers do."""
    has_local_workers = pool.shares_memory and not pool.in_process
    helpers = 0 if has_local_workers else min(usable_cores() - 1, count_missing() // _KERNELS_FOR_A_HELPER)
    with contextlib.ExitStack() as resources:
        if helpers:
            cache.writable_folder()  # If that is a temporary one, the helpers inherit it.
            with contextlib.suppress(OSError):
                resources.enter_context(open_pool("local", helpers, timeout=60, preload=WORKER_MODULES))
        load_kernels()
