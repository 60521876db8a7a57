"""The main program of a local worker."""

import contextlib
import gc
import pickle
import selectors
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from sounder._imports import without_collection
from sounder._process import streams
from sounder._process.save_signal import SAVE, SaveSignal
from sounder._system import system
from sounder._workers.local.channel import Channel
from sounder._workers.pool import Dismissed, load_ahead, portable_error
from sounder._workers.watch import watch

REPLY, ERROR, HUNG = range(3)
GRACE_SECONDS = 1.0
"""How long a worker has to close its environments once the caller is done or gone."""


def _dismiss(*signal_arguments: object) -> None:
    signal.signal(system.INTERRUPTION, _ignore)
    raise Dismissed


def _ignore(*signal_arguments: object) -> None:
    """Unlike SIG_IGN, a handler is not inherited by the processes that an environment starts."""


class _Sentry(threading.Thread):
    """Shows the caller a pulse, reports a hang, raises the signals that it asks for, and ends the worker after it."""

    def __init__(self, rank: int, caller: Channel, timeout: float | None, end: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self._rank, self._caller, self._timeout, self._end = rank, caller, timeout, end
        self.pulses: Any = None

    def pulse(self) -> None:
        if self.pulses is not None:
            self.pulses["time"][self._rank] = time.monotonic()

    def run(self) -> None:
        with contextlib.suppress(EOFError), selectors.DefaultSelector() as selector:
            selector.register(self._caller.socket, selectors.EVENT_READ)
            while True:
                if selector.select(None if self._timeout is None else min(self._timeout / 4, 0.25)):
                    for number in self._caller.read():
                        system.signal_main_thread(number)
                self.pulse()
                if self._timeout is not None and (place := watch.overdue(self._timeout)):
                    self._caller.send((HUNG, place))
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline:
            # A signal that arrives just before a blocking call does not interrupt it, so it is repeated.
            if signal.getsignal(system.INTERRUPTION) is _dismiss:
                system.signal_main_thread(system.INTERRUPTION)
            time.sleep(0.02)
        self._end()


def _messages(calls: Channel) -> Iterator[Any]:
    try:
        while True:
            yield from calls.read()
    except EOFError:
        raise Dismissed from None


@streams.forgiving()
def main(rank: int, timeout: float | None, preload: list[str]) -> None:
    end = system.found_family()
    calls, replies = map(Channel, system.take_sockets())
    # A scheduler signals every process of a job; the caller acts on these.
    signal.signal(signal.SIGINT, _ignore)
    if SAVE:
        signal.signal(SAVE, SaveSignal())  # It gives way to a whole run in this worker, which saves.
    signal.signal(system.INTERRUPTION, _dismiss)
    sentry, messages = _Sentry(rank, replies, timeout, end), _messages(calls)
    worker = None
    try:
        with contextlib.suppress(Dismissed):
            try:
                sentry.start()
                with without_collection():
                    load_ahead(preload)
                    gc.freeze()
                sentry.pulses, factory = next(messages)
                sentry.pulse()  # Silence counts from the first pulse, so it must come before any work.
                worker = pickle.loads(factory)()
                for method, args in messages:
                    replies.send((REPLY, getattr(worker, method)(*args)))
            except Exception as error:
                replies.send((ERROR, portable_error(error, rank)))
                with contextlib.suppress(ConnectionError):
                    while calls.socket.recv(1 << 16):  # Unanswered, until the caller has done.
                        pass
            finally:
                signal.signal(system.INTERRUPTION, _ignore)
    finally:
        if worker is not None:
            worker.close()
    sys.stdout.flush()
    sys.stderr.flush()
    end()  # Tearing down an interpreter takes longer than a short run, and this also ends any child left behind.
