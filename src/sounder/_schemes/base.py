"""The caller's side of every scheme."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sounder import _shared_values
from sounder._agent.gathering import gatherer
from sounder._config.schedules import Progress
from sounder._data.batch import Batch
from sounder._kernels.cache import clock
from sounder._learning.learner import Shards
from sounder._schemes.actor import Actor, Collected, WorkerSetup, policy_arrays, run_arrays
from sounder._schemes.broadcast import Broadcast
from sounder._schemes.job import Job, State
from sounder._schemes.opponents import OpponentPool
from sounder._schemes.registry import scheme_of
from sounder._schemes.supervisor import Listener, Supervisor
from sounder._seeding import derive
from sounder._workers.block import Block
from sounder._workers.pool import Pool


class TrainedPolicy:
    """One policy of a run. `slots[rank]` are the batches that a worker fills for it, and the caller reads."""

    def __init__(self, number: int, job: Job, state: State, slots: list[list[Batch]]) -> None:
        self.number, self.job, self.state, self.slots = number, job, state, slots
        self._gather = gatherer(state.policy)
        self._joined: Batch | None = None

    def batch_of(self, filled: Sequence[tuple[int, int]]) -> Batch:
        """Return some slots, each named by its worker and its number, side by side in one batch."""
        parts = [self.slots[rank][slot] for rank, slot in filled]
        if len(parts) == 1:
            return parts[0]
        columns = sum(part.envs for part in parts)
        if self._joined is None or self._joined.envs != columns:
            self._joined = self.job.batch(Block(self.job.batch_fields(columns)))
        self._joined.join(parts)
        return self._joined

    def fit_scaling(self, batch: Batch, samples: int) -> None:
        """Bring the normalisers up to date. The batch is all of so many new samples, or a part of them."""
        policy = self.state.policy
        self._gather(batch, samples)
        policy.scaling.fit_inputs(policy.moments)
        self.fit_rewards()

    def fit_rewards(self) -> None:
        if self.job.algorithm.normalize_rewards:
            self.state.policy.scaling.fit_rewards(self.state.policy.moments)


class Scheme(ABC):
    """A scheme trains all of a run's policies with one set of workers.

    The policies share their settings and their count of steps, so `job` and `state` are those of the first.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        states: Sequence[State],
        pool: Pool,
        listener: Listener,
        opponents: OpponentPool | None = None,
    ) -> None:
        self.job, self.state, self.pool, self._opponents = jobs[0], states[0], pool, opponents
        # A resumed run must not replay its first episodes.
        self.seed = derive(self.job.options.seed, "run", self.state.steps)
        self.supervisor = Supervisor(pool, self._factory, self.job.options.max_restarts, listener)
        self.policies = [
            TrainedPolicy(
                number, job, states[number], [self._slots(job, rank) for rank in range(job.workers)]
            )
            for number, job in enumerate(jobs)
        ]
        self._broadcast = Broadcast(pool, self._publication(Progress(0, 0)))
        self.published = [self._broadcast.block]
        """The blocks that a worker reads before it collects."""
        self._versions = None
        if opponents:
            self._versions = Broadcast(pool, opponents.arrays)
            self._versions.publish(opponents.arrays)
            self.published.append(self._versions.block)
        self._prepare()

    def _prepare(self) -> None:  # noqa: B027
        """Set up what this kind of scheme needs, before the workers start."""

    @classmethod
    def slot_widths(cls, job: Job, rank: int) -> list[int]:
        """Return the columns of each slot that this worker has for this policy."""
        return [len(job.columns(rank))]

    def start(self, carry_on: bool = False) -> None:
        self.supervisor.start(self.job.workers, carry_on)

    @abstractmethod
    def advance(self, progress: Progress, steps_left: float) -> list[Batch]:
        """Train a little and bring the states up to date. Return each policy's batch, good until the next call."""

    def settle(self) -> None:  # noqa: B027
        """Bring home any part of the states that lives elsewhere, before they are saved."""

    def publish(self, progress: Progress) -> None:
        self._broadcast.publish(self._publication(progress))

    def ask_for_rollout(self, rank: int, slot: int) -> None:
        fetch = [policy.slots[rank][slot].block for policy in self.policies]
        self.supervisor.submit(rank, "collect", slot, send=self.published, fetch=fetch)

    def note_rollout(self, rank: int, collected: Collected, samples: int | None = None) -> None:
        """Take in what a worker counted while it collected so many samples, by default a slot's."""
        samples = samples or self.policies[0].slots[rank][0].rewards.size
        totals, metrics = collected.notes[0], self.state.metrics.run
        metrics.add(*collected.notes)
        metrics.log(f"pace/{rank}", (totals["time_env"] + totals["time_act"]) / samples, samples)
        if self._opponents:
            self._opponents.games += collected.matches

    def follow_with_opponents(self, steps_before: int) -> None:
        """Add the latest version to the pool of opponents, if that is due after the last update."""
        if self._opponents and self._versions and self._opponents.follow(steps_before, self.state.steps):
            self._versions.publish(self._opponents.arrays)

    def _publishes_weights(self) -> bool:
        return True

    def _worker(self, setup: WorkerSetup) -> Callable[[], Any]:
        return functools.partial(Actor, setup)

    def _slots(self, job: Job, rank: int) -> list[Batch]:
        return [job.batch(self.pool.block(job.batch_fields(width))) for width in self.slot_widths(job, rank)]

    def _publication(self, progress: Progress) -> dict[str, np.ndarray]:
        arrays = run_arrays(_shared_values.snapshots(self.state.shared), self.state.updates, progress)
        for each in self.policies:
            policy = each.state.policy
            weights = policy.weights if self._publishes_weights() else None
            arrays |= policy_arrays(each.number, weights, policy.scaling, each.state.algorithm)
        return arrays

    def _factory(self, rank: int, restarts: int) -> Callable[[], Any]:
        jobs = [policy.job for policy in self.policies]
        slots = [[batch.block for batch in policy.slots[rank]] for policy in self.policies]
        seed, values = derive(self.seed, "envs", restarts), _shared_values.snapshots(self.state.shared)
        return self._worker(WorkerSetup(jobs, slots, rank, seed, self._broadcast, self._versions, values))


class CentralScheme(Scheme):
    """A scheme whose updates are made in the caller's process."""

    def _prepare(self) -> None:
        self._on_policy = scheme_of(self.job.algorithm).in_step
        self._learners, seed = [], derive(self.seed, "learner")
        for policy in self.policies:
            job, state = policy.job, policy.state
            runner = job.learning_runner(state.policy.weights, state.policy.scaling, job.cores)
            runner.engine.optimizer = job.optimizer(state.optimizer, state.metrics)
            learner = job.learner(runner, state.algorithm, state.metrics, seed, self._shards(policy))
            self._learners.append((runner.engine, learner))

    def _shards(self, policy: TrainedPolicy) -> Shards | None:
        """Return the workers that compute this policy's gradients, if the caller's process does not."""
        return None

    def learn(self, filled: Sequence[tuple[int, int]], progress: Progress) -> list[Batch]:
        """Update every policy from some slots, each named by its worker and its number."""
        batches = [self._update(policy, filled, progress) for policy in self.policies]
        self.follow_with_opponents(progress.steps)
        return batches

    def _update(self, policy: TrainedPolicy, filled: Sequence[tuple[int, int]], progress: Progress) -> Batch:
        started, state, (engine, learner) = clock(), policy.state, self._learners[policy.number]
        batch = policy.batch_of(filled)
        state.policy.moments.add(batch)
        if state.updates == 0:  # There were no statistics to scale the first rewards by.
            before = state.policy.scaling.reward.item()
            policy.fit_rewards()
            if policy.job.algorithm.search():  # Its values hold real rewards already.
                batch.values *= state.policy.scaling.reward / before
        if samples := int(np.count_nonzero(batch.valid[:-1])):
            with engine.updating():
                learner._learn(batch, progress, self._on_policy)
        state.metrics.log("policy_lag", state.updates - sum(batch.versions[0].tolist()) / batch.envs)
        policy.job.mapping.log_episodes(batch, state.metrics)
        state.count(sum(batch.moves[0].tolist()), updates=1)
        policy.fit_scaling(batch, samples)
        seconds = clock() - started
        state.metrics.totals["time_learner"] += seconds
        state.metrics.log("learner_seconds_per_rollout", seconds / len(filled), len(filled))
        return batch
