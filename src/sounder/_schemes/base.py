"""The caller's side of every scheme."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from sounder import _shared_values
from sounder._agent.gathering import gatherer
from sounder._agent.runner import Runner
from sounder._algorithms.learner import Learner
from sounder._compiler.engines.optimizer import NO_LAG, Lag
from sounder._config.schedules import Progress
from sounder._data.batch import Batch
from sounder._schemes.actor import Actor, Collected, WorkerSetup, context_arrays
from sounder._schemes.broadcast import Broadcast
from sounder._schemes.crew import Crew
from sounder._schemes.job import Job, State
from sounder._schemes.registry import scheme_of
from sounder._schemes.rivals import Rivals
from sounder._schemes.supervisor import Listener, Supervisor
from sounder._seeding import derive
from sounder._workers.block import Block
from sounder._workers.pool import Pool


class Scheme(ABC):
    """Each worker has a few `slots`: batches that it fills and the caller reads.

    In a game each policy has a scheme. The first of that `team` leads: it collects for all, and has all learn.
    """

    def __init__(self, job: Job, state: State, pool: Pool, listener: Listener) -> None:
        self.job, self.state, self.pool = job, state, pool
        # A resumed run must not replay its first episodes.
        self.seed = derive(job.options.seed, "run", state.steps)
        self.supervisor = Supervisor(pool, self._factory, job.options.max_restarts, listener)
        self.slots = [
            [job.batch(pool.block(job.batch_fields(envs))) for envs in self.slot_widths(job, rank)]
            for rank in range(job.workers)
        ]
        self.broadcast = Broadcast(pool, self._publication(Progress(0, 0)))
        self.gather = gatherer(state.policy)
        """It teaches the running statistics of the user's module. Call it before the scaling is fitted again."""
        self.team: Sequence[Any] = [self]
        self.route: tuple[Any, ...] = ()
        """What a call begins with that is for this policy's part of a worker."""
        self._rivals: tuple[Rivals, Broadcast] | None = None

    @classmethod
    def slot_widths(cls, job: Job, rank: int) -> list[int]:
        return [len(job.columns(rank))]

    def lead(self, team: Sequence["Scheme"], rivals: Rivals | None) -> None:
        for number, member in enumerate(team):
            member.team, member.supervisor, member.route = team, self.supervisor, ("of_policy", number)
        if rivals:
            self._rivals = rivals, Broadcast(self.pool, rivals.arrays)
            self._rivals[1].publish(rivals.arrays)

    def start(self) -> None:
        self.supervisor.start(self.job.workers)

    @abstractmethod
    def advance(self, progress: Progress, steps_left: float) -> list[Batch]:
        """Train a little and bring the state up to date. Returns each policy's batch, good until the next call."""

    def settle(self) -> None:  # noqa: B027
        """Bring home any part of the state that lives elsewhere, before it is saved."""

    def publish(self, progress: Progress) -> None:
        for member in self.team:
            member.broadcast.publish(member._publication(progress))

    def ask_for_rollout(self, rank: int, slot: int) -> None:
        send = [member.broadcast.block for member in self.team] + (
            [self._rivals[1].block] if self._rivals else []
        )
        self.supervisor.submit(
            rank, "collect", slot, send=send, fetch=[m.slots[rank][slot].block for m in self.team]
        )

    def note_rollout(self, rank: int, collected: Collected) -> None:
        self.note(rank, collected.notes, self.slots[rank][0].rewards.size)
        if self._rivals:
            self._rivals[0].games += collected.matches

    def fit_rewards(self) -> None:
        if self.job.algorithm.normalize_rewards:
            self.state.policy.scaling.fit_rewards(self.state.policy.moments)

    def note(self, rank: int, notes: Any, steps: int) -> None:
        """Take in what an actor counted while it took these steps."""
        totals, metrics = notes[0], self.state.metrics.run
        metrics.add(*notes)
        metrics.log(f"pace/{rank}", (totals["time_env"] + totals["time_act"]) / steps, steps)

    def _vectors(self) -> dict[str, np.ndarray]:
        return {"weights": self.state.policy.weights}

    def _worker(self, setup: WorkerSetup) -> Callable[[], Any]:
        return functools.partial(Actor, setup)

    def _publication(self, progress: Progress) -> dict[str, np.ndarray]:
        state, values = self.state, _shared_values.snapshots(self.state.shared)
        context = context_arrays(state.policy.scaling, state.algorithm, values, state.updates, progress)
        return context | self._vectors()

    def _factory(self, rank: int, restarts: int) -> Callable[[], Any]:
        if not self.job.cast:
            return self._own_factory(rank, restarts)
        members = [member._own_factory(rank, restarts) for member in self.team]
        return functools.partial(Crew, members, self._rivals[1] if self._rivals else None)

    def _own_factory(self, rank: int, restarts: int) -> Callable[[], Any]:
        seed = derive(self.seed, "envs", restarts)
        slots = [batch.block for batch in self.slots[rank]]
        values = _shared_values.snapshots(self.state.shared)
        return self._worker(WorkerSetup(self.job, rank, seed, self.broadcast, slots, values))


class CentralScheme(Scheme):
    """A scheme whose updates are made in the caller's process."""

    def __init__(self, job: Job, state: State, pool: Pool, listener: Listener) -> None:
        super().__init__(job, state, pool, listener)
        runner = job.learning_runner(state.policy.weights, state.policy.scaling, job.cores)
        self.engine, self._on_policy = runner.engine, scheme_of(job.algorithm).in_step
        self.engine.optimizer = job.optimizer(state.optimizer, state.metrics, lag=self._lag())
        self.learner = self._learner(runner, derive(self.seed, "learner"))
        self._joined: Batch | None = None

    def _lag(self) -> Lag:
        return NO_LAG

    def _learner(self, runner: Runner, seed: int) -> Any:
        return Learner(*self._learner_arguments(runner, seed))

    def _learner_arguments(self, runner: Runner, seed: int) -> tuple[Any, ...]:
        job, scalars = self.job, self.state.algorithm.scalars
        return job.algorithm, runner, job.extra_loss, scalars, self.state.metrics, seed, job.clip_rewards

    def learn(self, filled: Sequence[tuple[int, int]], progress: Progress) -> list[Batch]:
        """From some slots, each by its worker and its number."""
        batches = [member._update(filled, progress) for member in self.team]
        if self._rivals and self._rivals[0].follow(progress.steps, self.state.steps):
            self._rivals[1].publish(self._rivals[0].arrays)
        return batches

    def _update(self, filled: Sequence[tuple[int, int]], progress: Progress) -> Batch:
        started, state, policy = perf_counter(), self.state, self.state.policy
        parts = [self.slots[rank][slot] for rank, slot in filled]
        batch = parts[0] if len(parts) == 1 else self._join(parts)
        policy.moments.add(batch)
        if state.updates == 0:  # There were no statistics to scale the first rewards by.
            self.fit_rewards()
        if steps := int(np.count_nonzero(batch.valid[:-1])):
            with self.engine.updating():
                self.learner._learn(batch, progress, self._on_policy)
        state.metrics.log("policy_lag", state.updates - sum(batch.versions[0].tolist()) / batch.envs)
        state.metrics.log_discounted_returns(batch)
        if not self.job.cast:  # A game keeps its own score.
            state.metrics.add_episodes(batch)
        state.count(int(batch.moves.sum()) if self.job.cast else steps, updates=1)
        self.gather(batch, steps)
        policy.scaling.fit_inputs(policy.moments)
        self.fit_rewards()
        seconds = perf_counter() - started
        state.metrics.totals["time_learner"] += seconds
        state.metrics.log("learner_seconds_per_rollout", seconds / len(parts), len(parts))
        return batch

    def _join(self, parts: Sequence[Batch]) -> Batch:
        envs = sum(part.envs for part in parts)
        if self._joined is None or self._joined.envs != envs:
            self._joined = self.job.batch(Block(self.job.batch_fields(envs)))
        self._joined.join(parts)
        return self._joined
