"""The synchronous scheme with the gradients computed by the workers, each on its own data, and averaged by a chief."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sounder import _shared_values
from sounder._agent.runner import Runner
from sounder._algorithms.learner import Learner, edges, minibatch_count, sequences
from sounder._algorithms.objectives import Objectives
from sounder._compiler.engines.optimizer import optimizer_fields
from sounder._config.schedules import Progress
from sounder._data.batch import Batch
from sounder._data.metrics import STATISTICS, Metrics
from sounder._models.loss import POLICY_TERMS, Loss
from sounder._schemes.actor import Actor, PolicyReplica, WorkerSetup
from sounder._schemes.base import TrainedPolicy
from sounder._schemes.broadcast import Broadcast
from sounder._schemes.governor import Governor
from sounder._schemes.lockstep import Lockstep, copy_arrays, weighted_mean
from sounder._schemes.synchronous import Synchronous
from sounder._workers.block import Block
from sounder._workers.machine import usable_cores
from sounder._workers.pool import Lost, Reply

_ORDER_FIELDS = 6 + len(dataclasses.fields(Loss))
"""An order is a ticket, the minibatch's index, then the plan: seed, epochs, parts of each, minibatch size, loss."""


class _Channel(NamedTuple):
    """What joins one worker to the chief of one policy."""

    orders: Broadcast
    targets: Block
    result: Block
    lockstep: Lockstep | None


class GradientWorker(Actor):
    """A worker that also computes gradients, for the policy whose number a call gives."""

    def __init__(self, setup: WorkerSetup, channels: Sequence[_Channel]) -> None:
        self._channels = channels
        super().__init__(setup)

    def _prepare(self) -> None:
        super()._prepare()
        self._shards = [_Shard(self, *pair) for pair in zip(self.policies, self._channels, strict=True)]

    def differentiate(self, policy: int) -> tuple[float, int, Any]:
        return self._shards[policy].differentiate()

    def finish_epochs(self, policy: int, rate: float) -> tuple[np.ndarray, np.ndarray] | None:
        return self._shards[policy].finish_epochs(rate)


class _Shard:
    """A worker's part of one policy's batch. It follows the newest order, so a late one rejoins on fresh weights."""

    def __init__(self, worker: Actor, policy: PolicyReplica, channel: _Channel) -> None:
        self.rank, self.values, self.metrics = worker.rank, worker.values, worker.metrics
        self.job, self.weights, self.slots = policy.job, policy.weights, policy.slots
        self._orders, self._targets, self._result, self._lockstep = channel
        self._order = {"weights": self.weights, "order": np.zeros(_ORDER_FIELDS)}
        self._plan: list[float] = []
        self._runner = self.job.learning_runner(self.weights, policy.scaling)
        self._objectives = Objectives(self._runner, self.job.extra_loss, self.metrics.log)

    def differentiate(self) -> tuple[float, int, Any]:
        ticket, index = self._read_order()
        rows, sums = self._parts[index], self._result["sums"]
        sums[:] = 0
        with _shared_values.showing(self.values):
            count = self._runner.engine.differentiate(
                self._objective, self._arguments, rows, self._length, sums
            )
        self._result["gradient"][:] = self._runner.engine.gradient
        return ticket, count, self.metrics.take_notes() if self.metrics.means else None

    def finish_epochs(self, rate: float) -> tuple[np.ndarray, np.ndarray] | None:
        """Take the order's step and all later ones in lockstep. Returns their statistics, or None on giving up."""
        assert self._lockstep
        _, first = self._read_order()
        engine, metrics = self._runner.engine, Metrics()
        own = Block(optimizer_fields(len(self.weights))).arrays | {"weights": self.weights}
        copy_arrays(own, self._lockstep.optimizer.arrays)
        optimizer = self.job.optimizer(own, metrics)
        for turn, rows in enumerate(self._parts[first:]):
            count = engine.differentiate(self._objective, self._arguments, rows, self._length, metrics.losses)
            try:
                mean = self._lockstep.average(self.rank, turn, engine.gradient, count)
            except TimeoutError:
                return None
            if mean is not None:
                optimizer.apply(mean, str(self._objective.group), rate)
        if self.rank == 0:
            copy_arrays(self._lockstep.optimizer.arrays, own)
        return metrics.losses, metrics.descent

    def _read_order(self) -> tuple[float, int]:
        self._orders.read(self._order, -1)
        ticket, index, *plan = self._order["order"].tolist()
        if plan != self._plan:
            self._adopt(plan)
        return ticket, int(index)

    def _adopt(self, plan: list[float]) -> None:
        self._plan, batch = plan, self.slots[0]
        seed, repeats, parts, minibatch, policy, *weights = plan
        self._runner.recheck()
        with _shared_values.showing(self.values):
            self._arguments = self._runner.arguments(batch)
        self._objective = self._objectives.of(Loss(POLICY_TERMS[int(policy)], *weights), batch)  # type: ignore[arg-type]
        batch.set_targets(self._targets["advantages"], self._targets["returns"])
        rows, self._length = sequences(batch, int(minibatch))
        rng, cuts = np.random.default_rng([int(seed), self.rank]), edges(rows, int(parts)).tolist()
        shuffles = (rng.permutation(rows) for _ in range(int(repeats)))
        self._parts = [shuffled[begin:end] for shuffled in shuffles for begin, end in pairwise(cuts)]


class Chief(Learner):
    def __init__(self, exchange: "GradientExchange", *arguments: Any) -> None:
        super().__init__(*arguments)
        self._exchange, self._governor = exchange, Governor()
        self._mean = np.zeros_like(self._runner.engine.weights)

    def step(self, batch: Batch, loss: Loss) -> None:
        self._epochs(batch, loss, batch.rewards.size, 1)

    def _epochs(self, batch: Batch, loss: Loss, minibatch: int, repeats: int) -> None:
        rows, length = sequences(batch, minibatch)
        parts = minibatch_count(rows, length, minibatch)
        self._exchange.deal_targets(batch)
        group = str(self._objectives.of(loss, batch).group)
        terms = POLICY_TERMS.index(loss.policy), loss.clip, loss.kl, loss.entropy, loss.value, loss.saturation
        order = np.array([0, 0, self._rng.integers(2**52), repeats, parts, minibatch, *terms], np.float64)

        def direct(indices: range) -> None:
            for order[1] in indices:
                before = self._metrics.losses.copy()
                if self._exchange.average_gradients(order, self._mean):
                    self._runner.engine.optimizer.apply(self._mean, group, self._rate)
                if self._first_step:
                    self._check_first_ratio(loss, before)

        def delegate() -> None:
            order[1] = rest.start
            if not self._exchange.finish_in_lockstep(order, self._rate):
                direct(rest)

        rest = range(repeats * parts)
        while rest and self._first_step:  # The chief checks the first ratio of each update itself.
            direct(rest[:1])
            rest = rest[1:]
        if len(rest) > 1 and self._exchange.lockstep:
            self._governor.run(lambda: direct(rest), delegate, len(rest))
        else:
            direct(rest)


class Distributed(Synchronous):
    def _prepare(self) -> None:
        self.ranks: list[int] = []
        """The workers whose rollouts make up the batch."""
        self.contributors: list[int] = []
        """Those of them that have not been lost since."""
        self._exchanges = [GradientExchange(self, policy) for policy in self.policies]
        super()._prepare()

    def _learner(self, policy: TrainedPolicy, runner: Runner, seed: int) -> Learner:
        return Chief(self._exchanges[policy.number], *self._learner_arguments(policy, runner, seed))

    def _worker(self, setup: WorkerSetup) -> Callable[[], Any]:
        return functools.partial(
            GradientWorker, setup, [each.channel(setup.rank) for each in self._exchanges]
        )

    def learn(self, filled: Sequence[tuple[int, int]], progress: Progress) -> list[Batch]:
        self.ranks[:] = self.contributors[:] = [rank for rank, _ in filled]
        return super().learn(filled, progress)


class GradientExchange:
    """The chief's end of one policy's traffic with the workers."""

    def __init__(self, scheme: Distributed, policy: TrainedPolicy) -> None:
        job, pool, weights = policy.job, scheme.pool, policy.state.policy.weights
        self._scheme, self.supervisor, self.contributors = scheme, scheme.supervisor, scheme.contributors
        self._number, self.job, self.state, self.slots = policy.number, job, policy.state, policy.slots
        self._orders = Broadcast(pool, {"weights": weights, "order": np.zeros(_ORDER_FIELDS)})
        result = {"gradient": (weights.shape, np.float32), "sums": ((len(STATISTICS),), np.float64)}
        self._results = [pool.block(result) for _ in self.slots]
        self._targets = [
            pool.block(dict.fromkeys(("advantages", "returns"), (slot.rewards.shape, np.float32)))
            for (slot,) in self.slots
        ]
        everyone = (job.algorithm._parallelism().quorum or job.workers) == job.workers
        side_by_side = pool.shares_memory and everyone and job.workers <= usable_cores()
        # Steps that are given up are made again, so they must not run any of the user's code.
        self.lockstep = Lockstep(pool, job.workers, len(weights)) if job.compiled and side_by_side else None

    def channel(self, rank: int) -> _Channel:
        return _Channel(self._orders, self._targets[rank], self._results[rank], self.lockstep)

    def deal_targets(self, batch: Batch) -> None:
        """Hand each worker its columns of the targets, which were worked out over all of them."""
        first = 0
        for rank in self._scheme.ranks:
            targets, last = self._targets[rank], first + self.slots[rank][0].envs
            targets["advantages"][:] = batch.advantages[:, first:last]
            targets["returns"][:] = batch.returns[:, first:last]
            targets.version += 1
            first = last

    def average_gradients(self, order: np.ndarray, out: np.ndarray) -> int:
        """Set `out` to the mean, by sample count, of a quorum of gradients. Returns the samples behind it."""
        ticket = self._publish(order)
        supervisor, metrics, contributors = self.supervisor, self.state.metrics, self.contributors
        counts: dict[int, int] = {}
        while len(counts) < self._scheme.quorum(len(contributors)):
            for rank in contributors:
                if not supervisor.pending[rank] and rank not in counts:
                    send = [self._orders.block, self._targets[rank]]
                    supervisor.submit(
                        rank, "differentiate", self._number, send=send, fetch=[self._results[rank]]
                    )
            event = supervisor.receive()
            assert event is not None
            if isinstance(event, Lost):
                if event.rank in contributors:
                    contributors.remove(event.rank)  # Its successor has no part in this batch.
                    counts.pop(event.rank, None)
            elif event.rank in contributors and event.value[0] == ticket:
                _, counts[event.rank], notes = event.value
                if notes:
                    metrics.add(*notes)
            else:
                self._scheme.drop(event)
        ranks = sorted(counts)  # Not in order of arrival, so that rounding is the same in every run.
        for rank in ranks:
            metrics.losses += self._results[rank]["sums"]
        return weighted_mean([self._results[r]["gradient"] for r in ranks], [counts[r] for r in ranks], out)

    def finish_in_lockstep(self, order: np.ndarray, rate: float) -> bool:
        """Leave the steps from `order` on to the workers. If they do not all finish, the state is unchanged."""
        if not self.lockstep or len(self.contributors) < self.job.workers:
            return False
        self._publish(order)
        self.lockstep.prepare(self.state.optimizer)
        for rank in self.contributors:
            self.supervisor.submit(rank, "finish_epochs", self._number, rate)
        answers: dict[int, Any] = {}
        while any(self.supervisor.pending.values()):
            event = self.supervisor.receive()
            if isinstance(event, Reply):
                answers[event.rank] = event.value
            elif event and event.rank in self.contributors:
                self.contributors.remove(event.rank)
        if not all(answers.get(rank) for rank in range(self.job.workers)):
            return False
        copy_arrays(self.state.optimizer, self.lockstep.optimizer.arrays)
        self.state.metrics.losses += sum(answers[rank][0] for rank in sorted(answers))
        self.state.metrics.descent += answers[0][1]
        return True

    def _publish(self, order: np.ndarray) -> int:
        """Returns the order's ticket."""
        ticket = order[0] = self._orders.block.version
        self._orders.publish({"weights": self.state.policy.weights, "order": order})
        return ticket
