"""The reward for each unit of time, in a run whose steps have durations."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from sounder._config.measure import RATE, TERMINATIONS
from sounder._data.metrics import TIMED, Metrics


class RewardRate:
    """It covers at least the latest `window` episodes, and counts those of the whole run that terminated."""

    def __init__(self, window: int) -> None:
        self._window, self._terminations = window, 0
        self._lumps: deque[list[float]] = deque()
        """The number, the summed return and the summed time of the episodes that were reported together."""

    def absorb(self, metrics: Metrics) -> None:
        self._terminations += int(metrics.totals.pop(TERMINATIONS, 0))
        if (lump := [metrics.totals.pop(name, 0.0) for name in TIMED])[0]:
            self._lumps.append(lump)
            surplus = sum(each[0] for each in self._lumps) - self._window
            while surplus >= self._lumps[0][0]:
                surplus -= self._lumps.popleft()[0]

    def columns(self) -> dict[str, Any]:
        earned, time = (math.fsum(lump[k] for lump in self._lumps) for k in (1, 2))
        return {RATE: earned / time if time else None, TERMINATIONS: self._terminations}

    def to_saved(self) -> dict[str, Any]:
        return {"lumps": list(self._lumps), "terminations": self._terminations}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._lumps, self._terminations = deque(saved["lumps"]), int(saved["terminations"])
