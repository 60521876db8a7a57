"""One stopwatch for every peer, so that all are timed alike."""

import time
from collections.abc import Collection
from typing import Any

EPISODES = 100
"""Returns are the mean of this many latest training episodes."""


class Meter:
    """Times a training loop, which calls `tick` after each update and stops when that returns True.

    The clock starts at the first tick, so start-up and compilation are left out. With a `target` it runs
    until that return or for `cap` seconds. Otherwise it skips `warm` seconds and takes `windows` rates, each
    over whole updates and at least `seconds` long.
    """

    def __init__(
        self,
        windows: int = 3,
        seconds: float = 6,
        warm: float = 1,
        target: float | None = None,
        cap: float = 60,
    ) -> None:
        self._windows, self._seconds, self._warm, self._target, self._cap = (
            windows,
            seconds,
            warm,
            target,
            cap,
        )
        self._start: tuple[float, int] | None = None
        self._mark: tuple[float, int] | None = None
        self._rates: list[float] = []
        self.result: dict[str, Any] = {}

    def tick(self, steps: int, returns: Collection[float]) -> bool:
        """Take the steps trained on so far and the latest episodes' returns, at most EPISODES of them."""
        now = time.perf_counter()
        if self._start is None:
            self._start = (now, steps)
        elapsed = now - self._start[0]
        mean = float(sum(returns)) / len(returns) if returns else None
        self.result = {"steps": int(steps), "seconds": elapsed, "return": mean}
        if self._target is not None:
            reached = mean is not None and len(returns) == EPISODES and mean >= self._target
            self.result |= {"reached": reached, "rate": (steps - self._start[1]) / max(elapsed, 1e-9)}
            return reached or elapsed >= self._cap
        if self._mark is None:
            self._mark = (now, steps) if elapsed >= self._warm else None
        elif now - self._mark[0] >= self._seconds:
            self._rates.append((steps - self._mark[1]) / (now - self._mark[0]))
            self._mark = (now, steps)
        self.result["rates"] = self._rates
        return len(self._rates) >= self._windows
