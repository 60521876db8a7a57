"""Workers update shared weights by themselves. The caller hands out steps, and keeps the statistics."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sounder._compiler.engines.optimizer import optimizer_fields
from sounder._config.schedules import Progress
from sounder._data.batch import Batch
from sounder._schemes.actor import WorkerSetup
from sounder._schemes.base import Scheme
from sounder._schemes.hogwild_worker import HogwildWorker, WorkerReport, groups
from sounder._schemes.job import Job, State
from sounder._schemes.supervisor import Listener
from sounder._workers.pool import Pool, Reply

_SLOTS = 2
"""One shift is queued behind another, so that a worker never waits for the caller."""
_SHORTEST_SHIFT, _LONGEST_SHIFT = 512, 32_768
_SHIFT_SHARE = 0.02
"""A round of shifts is this share of the steps so far: statistics move fast early on, and reports cost time."""


class Hogwild(Scheme):
    """Where workers share no memory, each gradient comes here instead, as to a parameter server."""

    def __init__(self, job: Job, state: State, pool: Pool, listener: Listener) -> None:
        super().__init__(job, state, pool, listener)
        size = len(state.policy.weights)
        self._shared = pool.block(optimizer_fields(size, job.workers)) if pool.shares_memory else None
        if self._shared:
            for name, array in state.optimizer.items():
                self._shared[name][: len(array)] = array
        self._server = job.optimizer(state.optimizer, state.metrics)
        self._vectors_of = [
            [pool.block({"vector": ((size,), np.float32)}) for _ in slots] for slots in self.slots
        ]
        self._depth = _SLOTS if pool.shares_memory and not pool.in_process else 1
        self._granted: dict[tuple[int, int], int] = {}

    @classmethod
    def slot_widths(cls, job: Job, rank: int) -> list[int]:
        return [min(map(len, groups(job, rank)))] * _SLOTS

    def advance(self, progress: Progress, steps_left: float) -> list[Batch]:
        self.publish(progress)
        while True:
            self._grant(steps_left)
            event = self.supervisor.receive()
            assert event is not None
            if isinstance(event, Reply):
                return [self._absorb(event.rank, event.value)]
            self._granted = {key: quota for key, quota in self._granted.items() if key[0] != event.rank}

    def settle(self) -> None:
        if self._shared:
            own = self.state.optimizer
            own["first"][:], own["second"][:] = self._shared["first"], self._shared["second"]
            own["counts"][0] = self._shared["counts"].sum()

    def _grant(self, steps_left: float) -> None:
        job = self.job
        quota = min(max(_SHORTEST_SHIFT, self.state.steps * _SHIFT_SHARE / job.workers), _LONGEST_SHIFT)
        quota = min(quota, self.state.algorithm.longest_lag / job.workers)
        if not self._shared or (self.pool.in_process and job.extra_loss and self.state.shared):
            quota = 1  # After one update the gradient, or a value that the loss has set, must come home.
        for slot in range(self._depth):
            for rank in self.supervisor.pending:
                left, batch = steps_left - sum(self._granted.values()), self.slots[rank][slot]
                if (rank, slot) not in self._granted and left > 0:
                    updates = math.ceil(min(quota, left) / batch.rewards.size)
                    steps = self._granted[rank, slot] = updates * batch.rewards.size
                    fetch = [batch.block, self._vectors_of[rank][slot]]
                    self.supervisor.submit(
                        rank, "work", slot, steps, send=[self.broadcast.block], fetch=fetch
                    )

    def _absorb(self, rank: int, report: WorkerReport) -> Batch:
        state, policy, batch = self.state, self.state.policy, self.slots[rank][report.slot]
        del self._granted[rank, report.slot]
        vector = self._vectors_of[rank][report.slot]["vector"]
        if self._shared:
            policy.weights[:] = vector
        elif report.step:
            state.metrics.log("policy_lag", state.updates - int(batch.versions[0, 0]))
            self._server.apply(vector, *report.step)
        self.note(rank, report.metrics.take_notes(), max(report.moments.count, 1))
        state.metrics.merge(report.metrics)
        state.algorithm.scalars = report.scalars  # Each worker has its own. A new one starts from the latest.
        state.count(report.moments.count, report.updates)
        policy.moments.merge(report.moments)
        self.gather(batch, report.moments.count)
        policy.scaling.fit_inputs(policy.moments)
        self.fit_rewards()
        return batch

    def _vectors(self) -> dict[str, np.ndarray]:
        return {} if self.pool.shares_memory else super()._vectors()

    def _worker(self, setup: WorkerSetup) -> Callable[[], Any]:
        lock = self.pool.lock() if self._shared and self.job.algorithm._parallelism().lock else None
        vectors, scalars = self._vectors_of[setup.rank], dict(self.state.algorithm.scalars)
        in_caller = self.pool.in_process
        return functools.partial(HogwildWorker, setup, self._shared, vectors, lock, in_caller, scalars)
