"""Valuing the observations at time limits again, once the weights have moved."""

import math

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.batch import Batch, as_table


class TimeLimits:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._finals: dict[int, Batch] = {}
        """Room to value them in, for each width of batch."""

    def final_values(self, batch: Batch, values: np.ndarray, head: str | None = None) -> np.ndarray:
        """Return `batch.final_values` by the present weights, whose critic or `head` has just predicted `values`."""
        otherwise = batch.final_values if head is None else values[:-1]
        if not np.count_nonzero(batch.truncated):
            return otherwise
        # A step that is cut short by a failure is followed by its own observation, and not by a reset.
        result = np.where(batch.starts[1:].T, otherwise.T, values[1:].T).T
        times, envs = np.nonzero(batch.truncated & batch.starts[1:])
        owners = np.full(batch.final_features.shape[:2], -1)
        np.maximum.at(owners, (batch.slot_of(times), envs), times)
        slots, envs = np.nonzero(owners >= 0)
        rows = math.ceil(len(slots) / batch.envs)
        # The last row is filled up with repeats, so that the user's module sees only real observations.
        picks = np.arange(rows * batch.envs) % max(len(slots), 1)
        slots, envs, count = slots[picks], envs[picks], len(picks)
        times = owners[slots, envs]

        if batch.envs not in self._finals:
            self._finals[batch.envs] = self._runner.network.blank_batch(len(owners), batch.envs)
        finals = self._finals[batch.envs]
        batch.lay_out_finals(slots, envs, finals)
        if batch.states.size:
            remembered = self._runner.arguments(batch).arrays["predicted_states"]
            as_table(finals.states)[:count] = remembered[batch.rows[times, envs]]
        for row, own in enumerate(np.arange(count).reshape(rows, batch.envs)):
            found = self._runner.head(finals, head, row) if head else self._runner.value(finals, row)
            result[times[own], envs[own]] = found
        return result
