"""SIGUSR1, a scheduler's warning. By default it kills a process; to Sounder it means "save, and go on"."""

import signal
import threading
from typing import Any, Self

SAVE = getattr(signal, "SIGUSR1", None)
"""None on Windows."""


class SaveSignal:
    """While entered, the signal sets `save_requested` on the innermost one. A user's own handler stays."""

    def __init__(self) -> None:
        self.save_requested = False
        self._replaced: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if SAVE and threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(SAVE)
            if handler == signal.SIG_DFL or isinstance(handler, SaveSignal):
                self._replaced[SAVE] = signal.signal(SAVE, self)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, handler)

    def __call__(self, *signal_arguments: object) -> None:
        self.save_requested = True
