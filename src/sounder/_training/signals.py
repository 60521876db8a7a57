"""Signals during a run: stop at once, but never in the middle of writing."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Self

from sounder._process.save_signal import SaveSignal
from sounder._training.results import Terminated


class Signals(SaveSignal):
    """While entered, SIGINT, SIGTERM and SIGHUP raise, and SIGUSR1 sets `save_requested`. The user's handlers stay."""

    def __init__(self) -> None:
        super().__init__()
        self._holding = 0
        self._held: int | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)
                if number and signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._replaced[number] = signal.signal(number, self._handle)
        return super().__enter__()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A signal that arrives in here takes effect at the end."""
        self._holding += 1
        try:
            yield
        finally:
            self._holding -= 1
        if self._held and not self._holding:
            number, self._held = self._held, None
            self._handle(number)

    def _handle(self, number: int, frame: object = None) -> None:
        if self._holding:
            self._held = number
        else:
            raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)
