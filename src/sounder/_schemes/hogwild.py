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
from sounder._schemes.base import Scheme, TrainedPolicy
from sounder._schemes.hogwild_worker import HogwildWorker, PolicyLink, ShiftReport, groups
from sounder._schemes.job import Job
from sounder._workers.block import Block
from sounder._workers.pool import Reply

_SLOTS = 2
"""One shift is queued behind another, so that a worker never waits for the caller."""
_SHORTEST_SHIFT, _LONGEST_SHIFT = 512, 32_768
_SHIFT_SHARE = 0.02
"""A round of shifts is this share of the steps so far: statistics move fast early on, and reports cost time."""


class Hogwild(Scheme):
    """Where workers share no memory, each gradient comes here instead, as to a parameter server."""

    def _prepare(self) -> None:
        pool = self.pool
        self._shared = [self._share(policy) for policy in self.policies] if pool.shares_memory else []
        self._servers = [
            each.job.optimizer(each.state.optimizer, each.state.metrics) for each in self.policies
        ]
        fields = {str(each.number): (each.state.policy.weights.shape, np.float32) for each in self.policies}
        self._vectors = [[pool.block(fields) for _ in range(_SLOTS)] for _ in range(self.job.workers)]
        self._depth = _SLOTS if pool.shares_memory and not pool.in_process else 1
        self._granted: dict[tuple[int, int], int] = {}

    @classmethod
    def slot_widths(cls, job: Job, rank: int) -> list[int]:
        return [min(map(len, groups(job, rank))) * job.seats] * _SLOTS

    def advance(self, progress: Progress, steps_left: float) -> list[Batch]:
        self.publish(progress)
        while True:
            self._grant(steps_left)
            event = self.supervisor.receive()
            assert event is not None
            if isinstance(event, Reply):
                batches = self._absorb(event.rank, event.value)
                self.follow_with_opponents(progress.steps)
                return batches
            self._granted = {key: quota for key, quota in self._granted.items() if key[0] != event.rank}

    def settle(self) -> None:
        for policy, shared in zip(self.policies, self._shared, strict=False):
            own = policy.state.optimizer
            own["first"][:], own["second"][:] = shared["first"], shared["second"]
            own["counts"][0] = shared["counts"].sum()

    def _share(self, policy: TrainedPolicy) -> Block:
        """Return the policy's weights and their moments, in memory that the workers update."""
        shared = self.pool.block(optimizer_fields(len(policy.state.policy.weights), self.job.workers))
        for name, array in policy.state.optimizer.items():
            shared[name][: len(array)] = array
        return shared

    def _grant(self, steps_left: float) -> None:
        job = self.job
        quota = min(max(_SHORTEST_SHIFT, self.state.steps * _SHIFT_SHARE / job.workers), _LONGEST_SHIFT)
        quota = min(quota, self.state.algorithm.longest_lag / job.workers)
        if not self._shared or (self.pool.in_process and job.extra_loss and self.state.shared):
            quota = 1  # After one update the gradient, or a value that the loss has set, must come home.
        for slot in range(self._depth):
            for rank in self.supervisor.pending:
                left = steps_left - sum(self._granted.values())
                if (rank, slot) not in self._granted and left > 0:
                    batches = [policy.slots[rank][slot] for policy in self.policies]
                    rollout = batches[0].rewards.size // job.seats
                    steps = self._granted[rank, slot] = math.ceil(min(quota, left) / rollout) * rollout
                    fetch = [self._vectors[rank][slot], *(batch.block for batch in batches)]
                    self.supervisor.submit(rank, "work", slot, steps, send=self.published, fetch=fetch)

    def _absorb(self, rank: int, report: ShiftReport) -> list[Batch]:
        slot = report.collected.slot
        del self._granted[rank, slot]
        self.note_rollout(rank, report.collected, report.steps)
        batches = [policy.slots[rank][slot] for policy in self.policies]
        for policy, learnt, batch in zip(self.policies, report.policies, batches, strict=True):
            state, vector = policy.state, self._vectors[rank][slot][str(policy.number)]
            if self._shared:
                state.policy.weights[:] = vector
            elif learnt.step:
                state.metrics.log("policy_lag", state.updates - int(batch.versions[0, 0]))
                self._servers[policy.number].apply(vector, *learnt.step)
            state.metrics.merge(learnt.metrics)
            state.algorithm.scalars = (
                learnt.scalars
            )  # Each worker has its own. A new one starts from the latest.
            state.count(report.steps, report.updates)
            state.policy.moments.merge(learnt.moments)
            policy.fit_scaling(batch, learnt.moments.count)
        return batches

    def _publishes_weights(self) -> bool:
        return not self.pool.shares_memory

    def _worker(self, setup: WorkerSetup) -> Callable[[], Any]:
        lock = self.pool.lock() if self._shared and self.job.algorithm._parallelism().lock else None
        links = [
            PolicyLink(
                self._shared[each.number] if self._shared else None, dict(each.state.algorithm.scalars)
            )
            for each in self.policies
        ]
        vectors = self._vectors[setup.rank]
        return functools.partial(HogwildWorker, setup, links, vectors, lock, self.pool.in_process)
