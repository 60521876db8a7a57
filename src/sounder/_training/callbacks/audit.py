"""Comparing a lowered graph with the user's code as a run goes on: on what was collected, under the present weights."""

import functools
import time
from collections.abc import Callable

import numpy as np

from sounder._agent import lowering
from sounder._agent.runner import Runner
from sounder._compiler.layout import zeros
from sounder._compiler.tracing.lowered import Lowered
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._data.batch import OBSERVED, Batch, as_table
from sounder._schemes.job import Job, State
from sounder._training.trainer import Callback, Trainer
from sounder.errors import ConfigError

_FEWEST_ROWS, _MOST_ROWS, _NUMBERS = 32, 256, 2**18
"""A sample has as many rows as hold so many numbers, within these limits."""
_PAUSE = 100
"""Between comparisons that nothing has called for, in units of the time that one takes."""
_MOST_SKIPS = 20
"""So many updates that skip a step have their whole batch compared. After that, the code itself is the cause."""
_OF_A_STEP = (*OBSERVED, "states", "starts", "actions", "advantages", "returns")


class Audit(Callback):
    """Holds each lowered graph to the user's code, and moves the run to PyTorch if the two part."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._take_up_jobs()

    def on_growth(self) -> None:
        self._take_up_jobs()

    def _take_up_jobs(self) -> None:
        jobs, states = self._trainer.policies.jobs, self._trainer.policies.states
        self._lowered = [
            each for job in jobs if (each := job.learning_network.lowered or job.network.lowered)
        ]
        self._audits = {
            number: _PolicyAudit(job, state)
            for number, (job, state) in enumerate(zip(jobs, states, strict=True))
            if (lowered := job.learning_network.lowered) and lowered.traces
        }

    def on_update(self) -> None:
        self._look(now=False)

    def on_last_update(self) -> None:
        self._look(now=True)

    def on_save(self) -> None:
        self._look(now=True)

    def after_step(self) -> None:
        for lowered in tuple(self._lowered):
            self._recheck(lowered, is_last=bool(self._trainer.stop_reason))

    def _look(self, now: bool) -> None:
        if batches := self._trainer.batches:
            for number, audit in self._audits.items():
                audit.look(batches[number], now)

    def _recheck(self, lowered: Lowered, is_last: bool) -> None:
        """The runners in this process follow by themselves. Other processes have only the graph, and start anew."""
        if not (failure := lowered.failure()):
            return
        if is_last and not lowered.misleads:  # The graph was right for as long as it was used.
            return
        if self._plan.options.compiled:
            raise ConfigError(f"compiled=True, but the model cannot be compiled: {failure}.")
        self._trainer.display.warn(f"No longer compiled: {failure}. It now runs on PyTorch.")
        self._lowered.remove(lowered)
        if lowered.misleads and not (is_last or self._trainer.pool.in_process):
            self._trainer.release_workers()
            self._trainer.reclaim_workers()


class _PolicyAudit:
    """Audits one policy whose network or extra loss was traced in this process. A difference refutes that trace."""

    def __init__(self, job: Job, state: State) -> None:
        self._job, self._state, self._network = job, state, job.learning_network
        self._weights = zeros(len(state.policy.weights))
        self._rng = np.random.default_rng(0)
        self._due, self._looked_at, self._skips_seen = 0.0, -1, 0
        interface = self._network.architecture.interface
        width = max(1, interface.observations.features + interface.observations.pixels)
        self._sample = self._network.blank_batch(
            1, np.clip(_NUMBERS // width, _FEWEST_ROWS, _MOST_ROWS).item()
        )

    def look(self, batch: Batch, now: bool = False) -> None:
        """Compare at the first update, now and then, and when a gradient was not finite. The code may raise."""
        lowered, skipped = self._network.lowered, self._state.metrics.descent[2] > 0
        suspects = skipped and self._skips_seen < _MOST_SKIPS
        if not (now or suspects or time.monotonic() > self._due) or self._looked_at == self._state.updates:
            return
        if not lowered or lowered.failure() or not len(rows := self._rows(batch)):
            return
        started, size = time.monotonic(), self._sample.envs
        self._looked_at, self._skips_seen = self._state.updates, self._skips_seen + skipped
        self._weights[:] = self._state.policy.weights
        for first in range(0, len(rows) if suspects else 1, size):
            self._fill(batch, np.resize(rows[first : first + size], size))
            for (_, code, trace), compare in zip(lowered.traces, self._comparisons, strict=True):
                try:
                    compare(self._sample)
                except Unsupported as failure:
                    trace.refute(failure)
                    if (own := self._network.architecture.own) and code is not self._job.extra_loss:
                        own.refusal = lowered.failure()
                    return
        self._due = time.monotonic() + _PAUSE * (time.monotonic() - started)

    @functools.cached_property
    def _comparisons(self) -> list[Callable[[Batch], None]]:
        """Return a comparison for each trace."""
        job, scaling = self._job, self._state.policy.scaling
        network = job.network if self._network.refusal else self._network  # Actors may be compiled alone.
        ours, theirs = (Runner(network, self._weights, scaling, compiled) for compiled in (True, False))
        comparisons: list[Callable[[Batch], None]] = []
        if job.network.lowered and job.network.lowered.traces:
            comparisons.append(functools.partial(lowering.compare_networks, ours, theirs))
        if job.extra_loss and network is not job.network:
            from sounder._learning.lowered_loss import compare_losses

            comparisons.append(functools.partial(compare_losses, job.extra_loss, ours, theirs))
        return comparisons

    def _rows(self, batch: Batch) -> np.ndarray:
        """Return the valid steps, shuffled, with some that hold a feature's extremes first.

        A step that reached a time limit is there again, as `-1 - row`, for the observation that it led to.
        """
        rows = np.flatnonzero(batch.valid[:-1])
        if not len(rows):
            return rows
        features = as_table(batch.features)[rows]
        extremes = rows[np.union1d(features.argmin(0), features.argmax(0))]
        finals = -1 - np.flatnonzero(batch.truncated & batch.valid[:-1])
        rare = self._rng.permutation(np.concatenate([extremes, finals]))
        half = self._sample.envs // 2
        return np.concatenate([rare[:half], self._rng.permutation(np.concatenate([rare[half:], rows]))])

    def _fill(self, batch: Batch, rows: np.ndarray) -> None:
        sample, is_final = self._sample, rows < 0
        times, envs = np.divmod(np.where(is_final, -1 - rows, rows), batch.envs)
        for name in _OF_A_STEP:
            sample.block[name][0] = batch.block[name][times, envs]
        for name in OBSERVED:
            finals = batch.block[f"final_{name}"][batch.slot_of(times[is_final]), envs[is_final]]
            sample.block[name][0, is_final] = finals
        sample.valid[:] = True
        if sample.masks.size:
            sample.masks[0, is_final] = sample.interface.actions.present(sample.features[0, is_final])
