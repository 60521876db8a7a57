"""Calls a tracker from a thread of its own, so that training neither waits for it nor fails with it."""

import queue
import threading
import time
from collections.abc import Callable

from sounder._trackers.base import Tracker

PATIENCE = 60.0
"""Seconds that the end of a run waits for its trackers."""

Errand = Callable[[Tracker], object]


class Courier:
    """A tracker that cannot be opened is dropped. After any other failure it still gets what follows."""

    def __init__(self, name: str, tracker: Tracker, opening: Errand, warn: Callable[[str], None]) -> None:
        self._name, self._tracker, self._warn, self._failed = name, tracker, warn, False
        self._errands: queue.SimpleQueue[Errand | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._deliver, args=[opening], name=name, daemon=True)
        self._thread.start()

    def send(self, errand: Errand | None) -> None:
        """None is the last."""
        if self._thread.is_alive():
            self._errands.put(errand)

    def wait(self, since: float) -> None:
        self._thread.join(max(0, since + PATIENCE - time.monotonic()))
        if self._thread.is_alive():
            self._warn(
                f"The tracker {self._name} has not finished after {PATIENCE:g} s, and may lack the run's end."
            )

    def _deliver(self, opening: Errand) -> None:
        if self._attempt(opening, "The run goes on without it."):
            for errand in iter(self._errands.get, None):
                self._attempt(errand, "The run goes on; later failures are not shown.")

    def _attempt(self, errand: Errand, outcome: str) -> bool:
        try:
            errand(self._tracker)
        except (Exception, SystemExit) as error:
            if not self._failed:
                self._warn(f"The tracker {self._name} failed: {type(error).__name__}: {error}. {outcome}")
            self._failed = True
            return False
        return True
