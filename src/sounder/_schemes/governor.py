"""Choosing between two ways to the same result: a plain one, and one that is faster only on idle cores."""

import math
from collections.abc import Callable

from sounder._kernels.cache import clock

_STAKE, _MOST_CREDIT = 2.0, 8.0
"""In runs of the plain way. The stake covers waking a core and filling its cache."""
_LONGEST_PAUSE = 1024


class Governor:
    """Spinning goes on while it has saved more time than it has lost. Each failure starts a longer pause."""

    def __init__(self) -> None:
        self._plain_seconds, self._credit, self._pause, self._wait = math.inf, _STAKE, 1, 1

    def run(self, plain: Callable[[], None], spinning: Callable[[], None], steps: int) -> None:
        """Call one of the two. Their times are compared for each of the `steps` that they work on."""
        started = clock()
        if self._wait:
            plain()
            self._wait, self._plain_seconds = self._wait - 1, (clock() - started) / steps
            return
        spinning()
        saved = 1 - (clock() - started) / steps / self._plain_seconds
        self._credit = min(self._credit + saved, _MOST_CREDIT)
        if self._credit < 0:
            self._wait = self._pause = min(int(2 * self._pause * (1 - self._credit)), _LONGEST_PAUSE)
            self._credit = _STAKE
        elif self._credit > 2 * _STAKE:
            self._pause = 1
