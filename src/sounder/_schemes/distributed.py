"""The synchronous scheme with the gradients computed by the workers, each on its own data, and averaged by a chief."""

import functools
import pickle
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sounder import _shared_values
from sounder._compiler.engines.optimizer import optimizer_fields
from sounder._config.schedules import Progress
from sounder._data.batch import FIELD, Batch, field_shape
from sounder._data.metrics import Metrics
from sounder._kernels.jit import declare
from sounder._kernels.optimizer import apply_gradient
from sounder._learning.base import declared_fields
from sounder._learning.learner import Descend, Epochs
from sounder._learning.objectives import BuiltLoss, Objectives, as_function
from sounder._learning.rollouts import edges, rollout_tables, sequences
from sounder._schemes.actor import Actor, PolicyReplica, WorkerSetup
from sounder._schemes.base import TrainedPolicy
from sounder._schemes.broadcast import Broadcast
from sounder._schemes.governor import Governor
from sounder._schemes.lockstep import Lockstep, copy_arrays, weighted_mean
from sounder._schemes.synchronous import Synchronous
from sounder._workers.block import Block
from sounder._workers.machine import usable_cores
from sounder._workers.pool import Lost, Reply, pack_factory

_ORDER_FIELDS = 3
"""An order is a ticket, the number of a minibatch, and the number of the plan that it belongs to."""
_pack, _unpack = functools.lru_cache(16)(pack_factory), functools.lru_cache(16)(pickle.loads)
declare(apply_gradient)


class _Plan(NamedTuple):
    """What a worker is told once for some epochs. Between processes, their loss is packed."""

    number: int
    seed: int
    epochs: Epochs


class _Channel(NamedTuple):
    """What joins one worker to the chief of one policy."""

    orders: Broadcast
    targets: Block
    gradient: Block
    lockstep: Lockstep | None


class GradientWorker(Actor):
    """A worker that also computes gradients, for the policy whose number a call gives."""

    def __init__(self, setup: WorkerSetup, channels: Sequence[_Channel]) -> None:
        self._channels = channels
        super().__init__(setup)

    def _prepare(self) -> None:
        super()._prepare()
        self._shards = [_Shard(self, *pair) for pair in zip(self.policies, self._channels, strict=True)]

    def differentiate(self, policy: int, plan: _Plan | None) -> tuple[float, list[float], Any]:
        return self._shards[policy].differentiate(plan)

    def finish_epochs(
        self, policy: int, plan: _Plan | None, rate: float
    ) -> tuple[np.ndarray, np.ndarray] | None:
        return self._shards[policy].finish_epochs(plan, rate)


class _Shard:
    """A worker's part of one policy's batch. It follows the newest order, so a late one rejoins on fresh weights."""

    def __init__(self, worker: Actor, policy: PolicyReplica, channel: _Channel) -> None:
        self.rank, self.values, self.metrics = worker.rank, worker.values, worker.metrics
        self.job, self.weights, self.slots = policy.job, policy.weights, policy.slots
        self._orders, self._targets, self._gradient, self._lockstep = channel
        self._order = {"weights": self.weights, "order": np.zeros(_ORDER_FIELDS)}
        self._plan, self._vectors = -1, policy.algorithm.vectors
        self._runner = self.job.learning_runner(self.weights, policy.scaling)
        fields = declared_fields(self.job.algorithm, self.job.network.architecture)
        self.slots[0].clear_fields(fields)
        self._objectives = Objectives(self._runner, self.job.extra_loss, self.metrics.log, fields)

    def differentiate(self, plan: _Plan | None) -> tuple[float, list[float], Any]:
        """Return the order's ticket, the sums, and any notes. An order of a later plan gets no ticket."""
        ticket, index = self._read_order(plan)
        sums, engine = self._built.new_sums(), self._runner.engine
        if ticket >= 0:
            with _shared_values.showing(self.values):
                engine.differentiate(
                    self._built.objective, self._arguments, self._parts[index], self._length, sums
                )
            self._gradient["gradient"][:] = engine.gradient
        return ticket, sums.tolist(), self.metrics.take_notes() if self.metrics.means else None

    def finish_epochs(self, plan: _Plan | None, rate: float) -> tuple[np.ndarray, np.ndarray] | None:
        """Take the order's step and all later ones in lockstep. Return their statistics, or None on giving up."""
        assert self._lockstep
        _, first = self._read_order(plan)
        engine, metrics, objective, sums = (
            self._runner.engine,
            Metrics(),
            self._built.objective,
            self._built.new_sums(),
        )
        own = Block(optimizer_fields(len(self.weights))).arrays | {"weights": self.weights}
        copy_arrays(own, self._lockstep.optimizer.arrays)
        optimizer = self.job.optimizer(own, metrics)
        for turn, rows in enumerate(self._parts[first:]):
            count = engine.differentiate(objective, self._arguments, rows, self._length, sums)
            try:
                mean = self._lockstep.average(self.rank, turn, engine.gradient, count)
            except TimeoutError:
                return None
            if mean is not None:
                optimizer.apply(mean, str(objective.group), rate)
        if self.rank == 0:
            copy_arrays(self._lockstep.optimizer.arrays, own)
        return sums, metrics.descent

    def _read_order(self, plan: _Plan | None) -> tuple[float, int]:
        if plan:
            self._adopt(plan)
        self._orders.read(self._order, -1)
        ticket, index, number = self._order["order"].tolist()
        return ticket if number == self._plan else -1, int(index)

    def _adopt(self, plan: _Plan) -> None:
        self._plan, batch, (loss, keywords, minibatch, parts, repeats) = (
            plan.number,
            self.slots[0],
            plan.epochs,
        )
        self._runner.recheck()
        with _shared_values.showing(self.values):
            tables = rollout_tables(self._runner, batch, self._vectors)
        self._arguments = tables.arguments
        self._built = self._objectives.of(
            _unpack(loss) if isinstance(loss, bytes) else loss, keywords, tables
        )
        copy_arrays(_targets_of(batch), self._targets.arrays)
        rows, self._length = sequences(batch, minibatch)
        rng, cuts = np.random.default_rng([plan.seed, self.rank]), edges(rows, parts).tolist()
        shuffles = (rng.permutation(rows) for _ in range(repeats))
        self._parts = [shuffled[begin:end] for shuffled in shuffles for begin, end in pairwise(cuts)]


def _targets_of(batch: Batch) -> dict[str, np.ndarray]:
    """Return the arrays that an update fills for its loss."""
    fields = {FIELD + name: array for name, array in batch.fields.items()}
    return {"advantages": batch.advantages, "returns": batch.returns} | fields


class Distributed(Synchronous):
    def _prepare(self) -> None:
        self.ranks: list[int] = []
        """The workers whose rollouts make up the batch."""
        self.contributors: list[int] = []
        """Those of them that have not been lost since."""
        self._exchanges = [GradientExchange(self, policy) for policy in self.policies]
        super()._prepare()

    def _shards(self, policy: TrainedPolicy) -> "GradientExchange":
        return self._exchanges[policy.number]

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
        self._gradients = [pool.block({"gradient": (weights.shape, np.float32)}) for _ in self.slots]
        fields = declared_fields(job.algorithm, job.network.architecture)
        widths = {"advantages": 1, "returns": 1} | {FIELD + name: width for name, width in fields.items()}
        self._targets = [
            pool.block(
                {name: (field_shape(slot.rewards.shape, width), np.float32) for name, width in widths.items()}
            )
            for (slot,) in self.slots
        ]
        self._governor, self._mean, self._plans = Governor(), np.zeros_like(weights), 0
        self._optimizer = job.optimizer(self.state.optimizer, self.state.metrics)
        self._untold: dict[int, _Plan] = {}
        """The present plan, for each worker that does not have it yet."""
        everyone = (job.algorithm._parallelism().quorum or job.workers) == job.workers
        side_by_side = pool.shares_memory and everyone and job.workers <= usable_cores()
        # Steps that are given up are made again, so they must not run any of the user's code.
        self.lockstep = Lockstep(pool, job.workers, len(weights)) if job.compiled and side_by_side else None

    def channel(self, rank: int) -> _Channel:
        return _Channel(self._orders, self._targets[rank], self._gradients[rank], self.lockstep)

    def deal(self, batch: Batch, epochs: Epochs, seed: int, built: BuiltLoss, rate: float) -> Descend:
        """Hand each worker its columns of the targets, which were worked out over all of them, and the plan."""
        first = 0
        for rank in self._scheme.ranks:
            targets, last = self._targets[rank], first + self.slots[rank][0].envs
            copy_arrays(targets.arrays, {name: x[:, first:last] for name, x in _targets_of(batch).items()})
            targets.version += 1
            first = last
        loss, keywords = as_function(epochs.loss, epochs.keywords)
        sent: Any = loss if self._scheme.pool.in_process else _pack(loss)
        self._plans += 1
        plan = _Plan(self._plans, seed, epochs._replace(loss=sent, keywords=keywords))
        self._untold = dict.fromkeys(self.contributors, plan)

        def direct(some: range, sums: np.ndarray) -> None:
            for index in some:
                if self._average_gradients(index, sums):
                    self._optimizer.apply(self._mean, str(built.objective.group), rate)

        def delegate(some: range, sums: np.ndarray) -> None:
            if not self._finish_in_lockstep(some.start, rate, sums):
                direct(some, sums)

        def descend(some: range, sums: np.ndarray) -> None:
            if len(some) > 1 and self.lockstep:
                self._governor.run(lambda: direct(some, sums), lambda: delegate(some, sums), len(some))
            else:
                direct(some, sums)

        return descend

    def _average_gradients(self, index: int, sums: np.ndarray) -> int:
        """Average a quorum of gradients of this minibatch by sample count, and return the samples behind them."""
        ticket, supervisor, contributors = self._publish(index), self.supervisor, self.contributors
        found: dict[int, list[float]] = {}
        while len(found) < self._scheme.quorum(len(contributors)):
            for rank in contributors:
                if not supervisor.pending[rank] and rank not in found:
                    send, plan = [self._orders.block, self._targets[rank]], self._untold.pop(rank, None)
                    supervisor.submit(
                        rank, "differentiate", self._number, plan, send=send, fetch=[self._gradients[rank]]
                    )
            event = supervisor.receive()
            assert event is not None
            if isinstance(event, Lost):
                if event.rank in contributors:
                    contributors.remove(event.rank)  # Its successor has no part in this batch.
                    found.pop(event.rank, None)
            elif event.rank in contributors and event.value[0] == ticket:
                _, found[event.rank], notes = event.value
                if notes:
                    self.state.metrics.add(*notes)
            else:
                self._scheme.drop(event)
        ranks = sorted(found)  # Not in order of arrival, so that rounding is the same in every run.
        for rank in ranks:
            sums += found[rank]
        gradients = [self._gradients[rank]["gradient"] for rank in ranks]
        return weighted_mean(gradients, [int(found[rank][0]) for rank in ranks], self._mean)

    def _finish_in_lockstep(self, index: int, rate: float, sums: np.ndarray) -> bool:
        """Leave the steps from this one on to the workers. If they do not all finish, the state is unchanged."""
        if not self.lockstep or len(self.contributors) < self.job.workers:
            return False
        self._publish(index)
        self.lockstep.prepare(self.state.optimizer)
        for rank in self.contributors:
            self.supervisor.submit(rank, "finish_epochs", self._number, self._untold.pop(rank, None), rate)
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
        sums += sum(answers[rank][0] for rank in sorted(answers))
        self.state.metrics.descent += answers[0][1]
        return True

    def _publish(self, index: int) -> int:
        """Publish the weights with an order for this minibatch, and return its ticket."""
        ticket = self._orders.block.version
        self._orders.publish(
            {"weights": self.state.policy.weights, "order": np.array([ticket, index, self._plans])}
        )
        return ticket
