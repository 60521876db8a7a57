"""The main program of a local worker."""

import contextlib
import gc
import os
import pickle
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from sounder._imports import without_collection
from sounder._process import streams
from sounder._process.save_signal import SaveSignal
from sounder._workers.local import posix
from sounder._workers.pool import Dismissed, load_ahead, portable_error
from sounder._workers.watch import watch

REPLY, ERROR, HUNG = range(3)
GRACE_SECONDS = 1.0
"""How long a worker has to close its environments once the caller is done or gone."""


def _dismiss(*signal_arguments: object) -> None:
    signal.signal(signal.SIGHUP, _ignore)
    raise Dismissed


def _ignore(*signal_arguments: object) -> None:
    """Unlike SIG_IGN, a handler is not inherited by the processes that an environment starts."""


class _Sentry(threading.Thread):
    """Shows the caller a pulse, reports a hang, and ends the worker when the caller goes."""

    def __init__(self, rank: int, lifeline: int, replies: int, timeout: float | None) -> None:
        super().__init__(daemon=True)
        self._rank, self._lifeline, self._replies, self._timeout = rank, lifeline, replies, timeout
        self.pulses: Any = None

    def pulse(self) -> None:
        if self.pulses is not None:
            self.pulses["time"][self._rank] = time.monotonic()

    def run(self) -> None:
        lifeline = select.poll()
        lifeline.register(self._lifeline, select.POLLIN)
        while not lifeline.poll(None if self._timeout is None else 1000 * min(self._timeout / 4, 0.25)):
            self.pulse()
            if self._timeout is not None and (place := watch.overdue(self._timeout)):
                with contextlib.suppress(BrokenPipeError):
                    posix.write_message(self._replies, (HUNG, place))
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline:
            # A signal that arrives just before a blocking call does not interrupt it, so it is repeated.
            if signal.getsignal(signal.SIGHUP) is _dismiss:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGHUP)
            time.sleep(0.02)
        os.killpg(0, signal.SIGKILL)


def _messages(descriptor: int) -> Iterator[Any]:
    inbox = posix.Inbox(descriptor)
    with contextlib.suppress(EOFError):
        while True:
            yield from inbox.read()


@streams.forgiving()
def main(
    rank: int, calls: int, replies: int, lifeline: int, timeout: float | None, preload: list[str]
) -> None:
    for descriptor in (calls, replies, lifeline):
        os.set_inheritable(descriptor, False)
    # A scheduler signals every process of a job; the caller acts on these.
    signal.signal(signal.SIGINT, _ignore)
    signal.signal(signal.SIGUSR1, SaveSignal())  # It gives way to a whole run in this worker, which saves.
    signal.signal(signal.SIGHUP, _dismiss)
    sentry = _Sentry(rank, lifeline, replies, timeout)
    worker = None
    try:
        with contextlib.suppress(Dismissed):
            sentry.start()
            try:
                with without_collection():
                    load_ahead(preload)
                    gc.freeze()
                messages = _messages(calls)
                sentry.pulses, factory = next(messages)
                sentry.pulse()  # Silence counts from the first pulse, so it must come before any work.
                worker = pickle.loads(factory)()
                for method, args in messages:
                    posix.write_message(replies, (REPLY, getattr(worker, method)(*args)))
            except Exception as error:
                with contextlib.suppress(BrokenPipeError):
                    posix.write_message(replies, (ERROR, portable_error(error, rank)))
            sentry.join()
    finally:
        signal.signal(signal.SIGHUP, _ignore)
        if worker is not None:
            worker.close()
    sys.stdout.flush()
    sys.stderr.flush()
    # Tearing down an interpreter takes longer than a short run, and this also ends any child left behind.
    os.killpg(0, signal.SIGKILL)
