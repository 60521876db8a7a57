"""Noticing that an observation shows how near its episode is to the time limit."""

import numpy as np

from sounder._data.batch import Batch

_ENOUGH_TIME_LIMITS = 16


class ClockDetector:
    """Looks for an input that has one value at every time limit, and never has it at a step that goes on.

    The critic is asked for the value of such an observation, and is never trained on one. A clock that wraps
    around, as the hour of a day does, is no such input.
    """

    def __init__(self) -> None:
        self._candidates = np.zeros(0, np.int64)
        self._final_values: np.ndarray | None = None
        self._time_limits = 0

    @property
    def clock(self) -> int | None:
        """The first such input, once enough episodes have shown it."""
        found = self._time_limits >= _ENOUGH_TIME_LIMITS and len(self._candidates)
        return int(self._candidates[0]) if found else None

    def watch(self, batch: Batch) -> None:
        if self._time_limits >= _ENOUGH_TIME_LIMITS or (self._time_limits and not len(self._candidates)):
            return
        if self._final_values is None and not np.count_nonzero(batch.truncated):
            return
        times, envs = np.nonzero(batch.truncated & ~batch.terminated & batch.starts[1:])
        layout = batch.interface.observations
        finals = layout.summary(batch.final_features[batch.slot_of(times), envs][:, : layout.features])
        if self._final_values is None:
            if not len(finals):
                return
            self._candidates, self._final_values = np.arange(finals.shape[1]), finals[0]
        finals = finals[:, self._candidates]
        ordinary = layout.summary(batch.features[batch.valid])[:, self._candidates]
        kept = (finals == self._final_values).all(0) & (ordinary != self._final_values).all(0)
        self._candidates, self._final_values = self._candidates[kept], self._final_values[kept]
        self._time_limits += len(finals)
