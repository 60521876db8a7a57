"""Marks the stretches of a worker's time that the pool's timeout applies to."""

import sys
import threading
import time
import traceback


class Watch:
    """`with watch:` surrounds the user's code. A thread of the backend asks whether it is `overdue`."""

    def __init__(self) -> None:
        self._entered: tuple[float, int] | None = None

    def __enter__(self) -> None:
        self._entered = (time.monotonic(), threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        self._entered = None

    def overdue(self, timeout: float) -> str | None:
        """Where the watched code is stuck, if it has run for more than `timeout` seconds."""
        entered = self._entered
        if entered is None or time.monotonic() - entered[0] <= timeout:
            return None
        stack = "".join(traceback.format_stack(sys._current_frames()[entered[1]], limit=4))
        return f"hung for more than {timeout:g} s at:\n{stack}"


watch = Watch()
