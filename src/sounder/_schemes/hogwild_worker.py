"""A worker that both collects and learns: sync, roll out, differentiate, apply."""

import contextlib
import itertools
import math
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from sounder import _shared_values
from sounder._algorithms.learner import Learner
from sounder._compiler.engines.optimizer import Applies
from sounder._compiler.layout import zeros
from sounder._data.batch import Batch
from sounder._data.metrics import Metrics
from sounder._data.normaliser import Moments
from sounder._schemes.actor import Actor, WorkerSetup
from sounder._schemes.job import Job, split
from sounder._seeding import derive
from sounder._workers.block import Block

_SHIFT_SECONDS = 0.25
_NO_LOCK = contextlib.nullcontext()


def groups(job: Job, rank: int) -> list[range]:
    """A worker's environments, in the groups that it takes in turn."""
    indices = job.indices(rank)
    size = job.algorithm._parallelism().envs_per_update or len(indices)
    return split(indices, math.ceil(len(indices) / size))


class WorkerReport(NamedTuple):
    """What a worker reports after a stretch of updates. `step` is for a gradient that it could not apply."""

    slot: int
    updates: int
    metrics: Metrics
    moments: Moments
    scalars: dict[str, float]
    step: tuple[str, float] | None


class _Locked:
    def __init__(self, optimizer: Applies, lock: AbstractContextManager[Any]) -> None:
        self._optimizer, self._lock = optimizer, lock

    def apply(self, gradient: np.ndarray, group: str, rate: float) -> None:
        with self._lock:
            self._optimizer.apply(gradient, group, rate)


class _Outbox:
    """Holds the gradient for a parameter server, with the group and the rate of its step."""

    def __init__(self, size: int) -> None:
        self.gradient = zeros(size)
        self.step: tuple[str, float] | None = None

    def apply(self, gradient: np.ndarray, group: str, rate: float) -> None:
        self.gradient[:] = gradient if self.step is None else self.gradient + gradient
        self.step = group if self.step is None or self.step[0] == group else "all", rate


class HogwildWorker(Actor):
    """`shared` holds the weights and optimizer state. Without it, the caller is a parameter server.

    At the end of a shift, a slot gets a sample batch and its vector gets the weights or else the gradient.
    """

    def __init__(
        self,
        setup: WorkerSetup,
        shared: Block | None,
        vectors: list[Block],
        lock: AbstractContextManager[Any] | None,
        in_caller: bool,
        scalars: dict[str, float],
    ) -> None:
        self._shared, self._vectors, self._in_caller = shared, vectors, in_caller
        self._lock = lock or _NO_LOCK
        super().__init__(setup)
        self.algorithm.scalars |= scalars

    def _prepare(self) -> None:
        job = self.job
        runner = job.learning_runner(self.weights, self.scaling)
        runner.engine.optimizer = self._outbox = _Outbox(0 if self._shared else len(self.weights))
        if self._shared:
            del self.inbox["weights"]
            optimizer = job.optimizer(self._shared.arrays, self.metrics, self.rank)
            runner.engine.optimizer = optimizer if self._lock is _NO_LOCK else _Locked(optimizer, self._lock)
        scalars, seed = self.algorithm.scalars, derive(self.setup.seed, "learner", self.rank)
        self._learner = Learner(
            job.algorithm, runner, job.extra_loss, scalars, self.metrics, seed, job.clip_rewards
        )
        acting = runner if job.compiled else job.acting_runner(self.weights, self.scaling)
        parts = groups(job, self.rank)
        collectors = [self.open(part, acting) for part in parts]
        batches = [job.batch(Block(job.batch_fields(len(part)))) for part in parts]
        self._groups = itertools.cycle(zip(collectors, batches, strict=True))

    def work(self, slot: int, quota: int) -> WorkerReport:
        """Update until `quota` steps are taken, or for a quarter of a second."""
        moments, updates, deadline = Moments.empty(len(self.scaling.mean)), 0, perf_counter() + _SHIFT_SECONDS
        self._outbox.step = None
        with _shared_values.showing(self.values):
            while not updates or (self._shared and moments.count < quota and perf_counter() < deadline):
                batch = self._update(moments)
                updates += 1
        for name, array in self.slots[slot].block.arrays.items():
            array[:] = batch.block[name][:, : array.shape[1]]
        if self._shared:
            self.metrics.log("policy_lag", max(0, self._pull() - batch.versions[0, 0] - 1))
        self._vectors[slot]["vector"][:] = self.weights if self._shared else self._outbox.gradient
        return WorkerReport(
            slot, updates, self.metrics.take(), moments, dict(self.algorithm.scalars), self._outbox.step
        )

    def _pull(self) -> int:
        """Copy the shared weights, which would otherwise change in the middle of a pass, and count their updates."""
        if not self._shared:
            return self.updates
        with self._lock:
            self.weights[:] = self._shared["weights"]
            return sum(self._shared["counts"].tolist())

    def _update(self, moments: Moments) -> Batch:
        collector, batch = next(self._groups)
        self.refresh()
        batch.versions[:] = self._pull()
        self.fill(collector, batch)
        started = perf_counter()
        if self._in_caller and self.values:
            with _shared_values.showing(None):
                self._learner._learn(batch, self.progress, on_policy=False)
        else:
            self._learner._learn(batch, self.progress, on_policy=False)
        moments.add(batch)
        self.metrics.add_episodes(batch)
        self.metrics.log_discounted_returns(batch)
        self.metrics.totals["time_learn"] += perf_counter() - started
        return batch
