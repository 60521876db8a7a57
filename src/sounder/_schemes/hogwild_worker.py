"""A worker that both collects and learns: sync, roll out, differentiate, apply."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from sounder import _shared_values
from sounder._compiler.engines.optimizer import Applies
from sounder._compiler.layout import zeros
from sounder._config.schedules import Progress
from sounder._data.batch import Batch
from sounder._data.metrics import Metrics
from sounder._data.normaliser import Moments
from sounder._kernels.cache import clock
from sounder._kernels.jit import declare
from sounder._kernels.optimizer import apply_gradient
from sounder._rollout.referee import Match
from sounder._schemes.actor import Actor, Collected, PolicyReplica, WorkerSetup
from sounder._schemes.job import Job, split
from sounder._schemes.overflow import Overflow
from sounder._seeding import derive
from sounder._specs.lists import Outgrown
from sounder._workers.block import Block

_SHIFT_SECONDS = 0.25
_NO_LOCK = contextlib.nullcontext()
declare(apply_gradient)


def groups(job: Job, rank: int) -> list[range]:
    """Return a worker's environments, in the groups that it takes in turn."""
    indices = job.indices(rank)
    size = job.algorithm._parallelism().envs_per_update or len(indices)
    return split(indices, math.ceil(len(indices) / size))


class PolicyLink(NamedTuple):
    """`shared` holds a policy's weights and their moments. Without it, the caller is a parameter server."""

    shared: Block | None
    scalars: dict[str, float]


class PolicyReport(NamedTuple):
    """What a worker has learnt of one policy in a shift. `step` is for a gradient that it could not apply."""

    metrics: Metrics
    moments: Moments
    scalars: dict[str, float]
    step: tuple[str, float] | None


class ShiftReport(NamedTuple):
    """What a worker reports after a stretch of updates."""

    collected: Collected
    steps: int
    updates: int
    policies: list[PolicyReport]


class _Locked:
    def __init__(self, optimizer: Applies, lock: AbstractContextManager[Any]) -> None:
        self._optimizer, self._lock = optimizer, lock

    def apply(self, gradient: np.ndarray, group: str, rate: float) -> None:
        with self._lock:
            self._optimizer.apply(gradient, group, rate)


class _Outbox:
    """An outbox holds the gradient for a parameter server, with the group and the rate of its step."""

    def __init__(self, size: int) -> None:
        self.gradient = zeros(size)
        self.step: tuple[str, float] | None = None

    def apply(self, gradient: np.ndarray, group: str, rate: float) -> None:
        self.gradient[:] = gradient if self.step is None else self.gradient + gradient
        self.step = group if self.step is None or self.step[0] == group else "all", rate


class _PolicyUpdater:
    """The part of a worker that updates one policy."""

    def __init__(
        self, policy: PolicyReplica, link: PolicyLink, lock: AbstractContextManager[Any], setup: WorkerSetup
    ) -> None:
        job, self._policy, self._shared, self._lock = policy.job, policy, link.shared, lock
        self._metrics, self._moments = Metrics(), Moments.empty(len(policy.scaling.mean))
        runner = job.learning_runner(policy.weights, policy.scaling)
        if job.compiled:
            policy.runner = runner
        runner.engine.optimizer = self._outbox = _Outbox(0 if link.shared else len(policy.weights))
        if link.shared:
            optimizer = job.optimizer(link.shared.arrays, self._metrics, setup.rank)
            runner.engine.optimizer = optimizer if lock is _NO_LOCK else _Locked(optimizer, lock)
        policy.algorithm.scalars |= link.scalars
        self._learner = job.learner(
            runner, policy.algorithm, self._metrics, derive(setup.seed, "learner", setup.rank)
        )

    def pull(self, published_updates: int) -> int:
        """Copy the shared weights, which would otherwise change in the middle of a pass, and count their updates."""
        if not self._shared:
            return published_updates
        with self._lock:
            self._policy.weights[:] = self._shared["weights"]
            return sum(self._shared["counts"].tolist())

    def update(self, batch: Batch, progress: Progress) -> None:
        samples_before = self._moments.count
        self._moments.add(batch)
        if self._moments.count > samples_before:
            self._learner._learn(batch, progress, on_policy=False)
        self._policy.job.mapping.log_episodes(batch, self._metrics)

    def report(self, latest: Batch, slot: int, vector: np.ndarray) -> PolicyReport:
        """End a shift. The slot gets a sample of the latest batch, and the vector the weights or the gradient."""
        policy = self._policy
        for name, array in policy.slots[slot].block.arrays.items():
            array[:] = latest.block[name][:, : array.shape[1]]
        if self._shared:
            self._metrics.log("policy_lag", max(0, self.pull(0) - latest.versions[0, 0] - 1))
        vector[:] = policy.weights if self._shared else self._outbox.gradient
        report = PolicyReport(
            self._metrics.take(), self._moments, dict(policy.algorithm.scalars), self._outbox.step
        )
        self._moments, self._outbox.step = Moments.empty(len(policy.scaling.mean)), None
        return report


class HogwildWorker(Actor):
    """`vectors` has a block for each slot, with a vector for each policy."""

    def __init__(
        self,
        setup: WorkerSetup,
        links: Sequence[PolicyLink],
        vectors: Sequence[Block],
        lock: AbstractContextManager[Any] | None,
        in_caller: bool,
    ) -> None:
        self._links, self._vectors, self._lock, self._in_caller = links, vectors, lock or _NO_LOCK, in_caller
        self.reads_weights = not links[0].shared
        super().__init__(setup)

    def _prepare(self) -> None:
        pairs = zip(self.policies, self._links, strict=True)
        self._updaters = [_PolicyUpdater(policy, link, self._lock, self.setup) for policy, link in pairs]
        parts = groups(self.job, self.rank)
        batches = [
            [job.batch(Block(job.batch_fields(len(part) * job.seats))) for job in self.setup.jobs]
            for part in parts
        ]
        self._groups = itertools.cycle(list(zip(map(self.open, parts), batches, strict=True)))

    def work(self, slot: int, quota: int) -> ShiftReport | Overflow:
        """Update until `quota` steps are taken, or for a quarter of a second. A server takes one gradient."""
        if self.overflow:
            return self.overflow
        deadline = clock() + (0.0 if self.reads_weights else _SHIFT_SECONDS)
        steps, updates, matches = 0, 0, list[Match]()
        with _shared_values.showing(self.values):
            while not updates or (steps < quota and clock() < deadline):
                try:
                    batches = self._update(matches)
                except Outgrown as outgrown:
                    self.overflow = Overflow((0, False), outgrown)
                    return self.overflow
                steps, updates = steps + batches[0].moves.item(0), updates + 1
        reports = [
            updater.report(batches[number], slot, self._vectors[slot][str(number)])
            for number, updater in enumerate(self._updaters)
        ]
        return ShiftReport(Collected(slot, self.metrics.take_notes(), matches), steps, updates, reports)

    def _update(self, matches: list[Match]) -> list[Batch]:
        collector, batches = next(self._groups)
        self.refresh()
        for number, updater in enumerate(self._updaters):
            batches[number].versions[:] = updater.pull(self.updates)
        matches += self.fill(collector, batches)
        started = clock()
        # In the caller's process, a loss reads and sets the shared values themselves.
        with _shared_values.showing(None) if self._in_caller and self.values else _NO_LOCK:
            for number, updater in enumerate(self._updaters):
                updater.update(batches[number], self.progress)
        self.metrics.totals["time_learn"] += clock() - started
        return batches
