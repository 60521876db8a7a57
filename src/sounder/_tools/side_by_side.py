"""Whole training runs side by side, each in a process of its own."""

import contextlib
import logging
import os
import signal
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cloudpickle

from sounder._workers.machine import usable_cores
from sounder._workers.pool import Lost, Pool, pack_factory
from sounder.errors import SounderError, WorkerError

_POLL_SECONDS = 0.2


class _Worker:
    def __init__(self) -> None:
        # A warning from here would name no run, and break the caller's live line. Results carry the findings.
        logging.getLogger("sounder").setLevel(logging.ERROR)

    def process_id(self) -> int:
        return os.getpid()

    def call(self, job: bytes) -> Any:
        """An error is returned, not raised, so that the caller knows which worker is free."""
        try:
            return cloudpickle.loads(job)()
        except SounderError as error:
            return error
        except SystemExit:
            return WorkerError("A run was told to exit, so the others were stopped too.")
        except Exception:
            return WorkerError(f"A run raised:\n\n{traceback.format_exc()}")

    def close(self) -> None: ...


def room_for(settings: Mapping[str, Any]) -> int:
    """How many runs with these arguments of `train` the cores can take at once."""
    local_workers = (settings["workers"] or 1) if settings["backend"] == "local" else 1
    return max(1, usable_cores() // local_workers)


def run_all(
    jobs: Iterable[Callable[[], Any]],
    width: int,
    done: Callable[[Any], None],
    waiting: Callable[[], None] = lambda: None,
) -> None:
    """Call the jobs, `width` at a time, and give `done` what each returns.

    Whatever ends this early, the runs under way save themselves first. SIGUSR1 is passed on to them.
    """
    from sounder._workers.local.pool import LocalPool

    with LocalPool(width, timeout=None, preload=["sounder._training.loop"]) as pool:
        from sounder._training.signals import Signals  # It loads the kernels, as the workers now do too.

        pending, busy = iter(jobs), set[int]()
        process_ids: dict[int, int] = {}
        for rank in range(width):
            pool.start(rank, _Worker)
            pool.submit(rank, "process_id")
        with Signals() as signals:
            try:
                while busy or len(process_ids) < width:
                    event = pool.receive(_POLL_SECONDS)
                    if isinstance(event, Lost):
                        busy.discard(event.rank)
                        raise WorkerError(f"The process of a run {event.reason}. The others were stopped.")
                    if event is not None:
                        with signals.held():
                            if event.rank in busy:
                                busy.remove(event.rank)
                                if isinstance(event.value, SounderError):
                                    raise event.value
                                done(event.value)
                            else:
                                process_ids[event.rank] = event.value
                            if (job := next(pending, None)) is not None:
                                pool.submit(event.rank, "call", pack_factory(job))
                                busy.add(event.rank)
                    if signals.save_requested:
                        signals.save_requested = False
                        _send(signal.SIGUSR1, (process_ids[rank] for rank in busy))
                    waiting()
            finally:
                _stop(pool, {rank: process_ids[rank] for rank in busy})


def _send(number: int, process_ids: Iterable[int]) -> None:
    for process_id in process_ids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process_id, number)


def _stop(pool: Pool, process_ids: dict[int, int]) -> None:
    """Closing the pool gives a worker one second, and a large checkpoint can take longer."""
    _send(signal.SIGTERM, process_ids.values())
    while process_ids:
        if (event := pool.receive(_POLL_SECONDS)) is not None:
            process_ids.pop(event.rank, None)
