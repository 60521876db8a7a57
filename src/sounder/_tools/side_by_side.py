"""Whole training runs side by side, each in a process of its own."""

import logging
import signal
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cloudpickle

from sounder._process.save_signal import SAVE
from sounder._training.signals import Signals
from sounder._workers.local.pool import LocalPool
from sounder._workers.machine import usable_cores
from sounder._workers.pool import Lost, pack_factory
from sounder.errors import SounderError, WorkerError

_POLL_SECONDS = 0.2


class _Worker:
    def __init__(self) -> None:
        # A warning from here would name no run, and break the caller's live line. Results carry the findings.
        logging.getLogger("sounder").setLevel(logging.ERROR)

    def ready(self) -> None:
        """A job is taken only for a worker that has answered this."""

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
    with LocalPool(width, timeout=None, preload=["sounder._training.callbacks.standard"]) as pool:
        pending, busy = iter(jobs), set[int]()
        for rank in range(width):
            pool.start(rank, _Worker)
            pool.submit(rank, "ready")
        starting = set(range(width))
        with Signals() as signals:
            try:
                while busy or starting:
                    event = pool.receive(_POLL_SECONDS)
                    if isinstance(event, Lost):
                        busy.discard(event.rank)
                        raise WorkerError(f"The process of a run {event.reason}. The others were stopped.")
                    if event is not None:
                        with signals.held():
                            starting.discard(event.rank)
                            if event.rank in busy:
                                busy.remove(event.rank)
                                if isinstance(event.value, SounderError):
                                    raise event.value
                                done(event.value)
                            if (job := next(pending, None)) is not None:
                                pool.submit(event.rank, "call", pack_factory(job))
                                busy.add(event.rank)
                    if SAVE and signals.save_requested:
                        signals.save_requested = False
                        for rank in busy:
                            pool.raise_signal(rank, SAVE)
                    waiting()
            finally:
                _stop(pool, busy)


def _stop(pool: LocalPool, busy: set[int]) -> None:
    """Closing the pool gives a worker one second, and a large checkpoint can take longer."""
    for rank in busy:
        pool.raise_signal(rank, signal.SIGTERM)
    while busy:
        if (event := pool.receive(_POLL_SECONDS)) is not None:
            busy.discard(event.rank)
