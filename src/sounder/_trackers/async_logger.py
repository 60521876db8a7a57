"""Calls a tracker from a thread of its own, so that training neither waits for it nor fails with it."""

import queue
import threading
import time
from collections.abc import Callable

from sounder._trackers.base import Tracker

PATIENCE = 60.0
"""Seconds that the end of a run waits for its trackers."""

Call = Callable[[Tracker], object]


class AsyncLogger:
    """A tracker that cannot be opened is dropped. After any other failure it still gets what follows."""

    def __init__(self, name: str, tracker: Tracker, opening: Call, warn: Callable[[str], None]) -> None:
        self._name, self._tracker, self._warn, self._failed = name, tracker, warn, False
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=[opening], name=name, daemon=True)
        self._thread.start()

    def send(self, call: Call | None) -> None:
        """None is the last."""
        if self._thread.is_alive():
            self._calls.put(call)

    def wait(self, since: float) -> None:
        self._thread.join(max(0, since + PATIENCE - time.monotonic()))
        if self._thread.is_alive():
            self._warn(
                f"The tracker {self._name} has not finished after {PATIENCE:g} s, and may lack the run's end."
            )

    def _work(self, opening: Call) -> None:
        if self._attempt(opening, "The run goes on without it."):
            for call in iter(self._calls.get, None):
                self._attempt(call, "The run goes on; later failures are not shown.")

    def _attempt(self, call: Call, outcome: str) -> bool:
        try:
            call(self._tracker)
        except (Exception, SystemExit) as error:
            if not self._failed:
                self._warn(f"The tracker {self._name} failed: {type(error).__name__}: {error}. {outcome}")
            self._failed = True
            return False
        return True
