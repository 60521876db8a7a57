"""The worker's side of every scheme: environments, and a private copy of what the caller publishes."""

import contextlib
import functools
import pickle
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from sounder import _shared_values
from sounder._agent.runner import Runner
from sounder._algorithms.imitation import Imitation
from sounder._compiler.layout import zeros
from sounder._config.schedules import Progress
from sounder._data.batch import Batch
from sounder._data.metrics import Metrics
from sounder._data.normaliser import Scaling
from sounder._envs.base import Envs, Placement
from sounder._envs.keeping import Keeper
from sounder._envs.opening import open_envs
from sounder._kernels.jit import load_kernels
from sounder._kernels.sampling import SAMPLE
from sounder._learning.state import AlgorithmState
from sounder._planning.player import SearchingPolicy, Thinking
from sounder._rollout.collector import Collector, training_collector
from sounder._rollout.referee import Match
from sounder._rollout.selectors import PolicySelector
from sounder._schemes.broadcast import Broadcast
from sounder._schemes.job import Job
from sounder._schemes.opponents import PoolReplica
from sounder._schemes.overflow import Overflow
from sounder._schemes.registry import scheme_of
from sounder._seeding import derive, seed_globals
from sounder._shared_values import Snapshot
from sounder._specs import text
from sounder._specs.lists import Outgrown
from sounder._workers.block import Block


@dataclass(frozen=True)
class WorkerSetup:
    """One worker's place in a run, with a job and some slots for each policy.

    `seed` differs after a restart and after a resume. Under self-play, `opponents` carries the earlier versions.
    """

    jobs: Sequence[Job]
    slots: list[list[Block]]
    rank: int
    seed: int
    broadcast: Broadcast
    opponents: Broadcast | None
    values: dict[str, Snapshot]


class Collected(NamedTuple):
    """A worker's answer when it has filled a slot."""

    slot: int
    notes: Any
    matches: Sequence[Match] = ()
    sentences: Collection[str] = ()
    """The sentences that the batch holds as hashed words, for a teacher to read."""


def run_arrays(values: dict[str, Snapshot], updates: int, progress: Progress) -> dict[str, np.ndarray]:
    """Return what is published for the whole run. `clock` has the updates, the progress and each value's version."""
    clock = np.array([updates, *progress, *(snapshot.version for snapshot in values.values())], np.float64)
    return {"clock": clock} | {f"shared/{name}": snapshot.array for name, snapshot in values.items()}


def policy_arrays(
    number: int, weights: np.ndarray | None, scaling: Scaling, algorithm: AlgorithmState
) -> dict[str, np.ndarray]:
    """Return what is published for one policy."""
    arrays = {"weights": weights, "scaling": scaling.block.bytes, "target": algorithm.published_target()}
    return {f"{number}/{name}": array for name, array in arrays.items() if array is not None}


class PolicyReplica:
    """A worker's copy of one policy, and the slots that it fills for that policy."""

    def __init__(self, job: Job, slots: Sequence[Block], rank: int) -> None:
        self.job, self.slots = job, [job.batch(block) for block in slots]
        self.weights = zeros(job.network.graph.layout.size)
        self.scaling = job.network.new_scaling(job.algorithm.normalize_observations)
        self.algorithm = AlgorithmState(job.algorithm, self.weights)
        self.columns = np.array(job.columns(rank))

    @cached_property
    def runner(self) -> Runner:
        return self.job.acting_runner(self.weights, self.scaling)

    @cached_property
    def critic(self) -> Runner:
        """The runner that values the observations at which a rollout is cut."""
        bootstrap = self.algorithm.bootstrap_weights()
        return self.runner if bootstrap is None else self.job.acting_runner(bootstrap, self.scaling)


class Actor:
    """A worker that collects into the slot that it is told to, under every policy's newest weights."""

    reads_weights = True
    """Whether the weights come with each publication."""
    overflow: Overflow | None = None
    """Once a step has been left half written, this is its answer to every call for more."""

    @cached_property
    def _keeper(self) -> Keeper:
        return Keeper()

    def __init__(self, setup: WorkerSetup) -> None:
        self.setup, self.job, self.rank, self.values = setup, setup.jobs[0], setup.rank, dict(setup.values)
        load_kernels()
        self.metrics = Metrics()
        self.policies = [
            PolicyReplica(job, slots, self.rank) for job, slots in zip(setup.jobs, setup.slots, strict=True)
        ]
        self._inbox = {
            name: array.copy() for name, array in run_arrays(self.values, 0, Progress(0, 0)).items()
        }
        for number, policy in enumerate(self.policies):
            weights = policy.weights if self.reads_weights else None
            self._inbox |= policy_arrays(number, weights, policy.scaling, policy.algorithm)
        self._opponents = PoolReplica(setup.jobs, setup.opponents) if setup.opponents else None
        self._seen, self._opened = -1, contextlib.ExitStack()
        try:
            seed_globals(derive(setup.seed, "making", self.rank))
            with _shared_values.showing(self.values):
                self._prepare()
            seed_globals(derive(setup.seed, "worker", self.rank))  # Preparing may have imported PyTorch.
        except BaseException:
            self.close()
            raise

    def _prepare(self) -> None:
        self._collector = self.open(self.job.indices(self.rank))

    def open(self, indices: range) -> Collector:
        """Open these of the run's environments, and return a collector on them."""
        job, options = self.job, self.job.options
        restart, watched = options.on_env_error == "restart", options.step_timeout is not None
        placement = Placement(
            indices, self.setup.seed, "train", self.rank, restart, watched, keeper=self._keeper
        )
        envs = self._opened.enter_context(
            contextlib.closing(open_envs(job.source, placement, job.mapping.is_game))
        )
        networks = [(policy.runner, policy.critic) for policy in self.policies]
        return training_collector(
            envs, job.mapping, networks, scheme_of(job.algorithm).replays, self._opponents, self._selector
        )

    def _selector(self, envs: Envs, places: Sequence[int], runner: Runner) -> PolicySelector:
        algorithm, teacher = self.job.algorithm, self.job.teacher
        if not ((search := algorithm.search()) or teacher):
            return PolicySelector(envs, places, runner)
        from sounder._rollout.searching import (  # Other runs need not load search.
            SearchSelector,
            TaughtSelector,
        )

        if search:
            return SearchSelector(envs, places, runner, Thinking(search, algorithm.gamma), {})
        return TaughtSelector(envs, places, runner, cast(SearchingPolicy, teacher))

    def fill(self, collector: Collector, batches: Sequence[Batch]) -> Sequence[Match]:
        """Collect a batch for each policy, and return the matches against earlier versions."""
        epsilon = self.policies[0].algorithm.epsilon(self.rank, self.progress)
        epsilon = SAMPLE if epsilon is None else float(epsilon)
        algorithm = self.job.algorithm
        return collector.collect(batches, epsilon, algorithm.gamma, self.metrics, algorithm.relative_gamma)

    def refresh(self) -> None:
        """Adopt the newest publication."""
        seen, self._seen = self._seen, self.setup.broadcast.read(self._inbox, self._seen)
        if seen != self._seen:
            updates, steps, fraction, *versions = self._inbox["clock"].tolist()
            self.updates, self.progress = int(updates), Progress(int(steps), fraction)
            for (name, snapshot), version in zip(self.values.items(), versions, strict=True):
                if snapshot.version != version:
                    self.values[name] = Snapshot.of(self._inbox[f"shared/{name}"], version)
        if self._opponents:
            self._opponents.refresh()

    def ready(self) -> None:
        """Answer, which shows that the environments are open."""

    def carry_on(self, factory: "functools.partial[Actor] | bytes") -> None:
        """Become the worker that a later scheme's factory would make, but keep the environments, which are reset."""
        successor = pickle.loads(factory) if isinstance(factory, bytes) else factory
        with self._keeper.keeping():
            self._opened.close()
        self.overflow = None
        type(self).__init__(self, *successor.args)

    def collect(self, slot: int) -> Collected | Overflow:
        if self.overflow:
            return self.overflow
        self.refresh()
        batches = [policy.slots[slot] for policy in self.policies]
        for policy, batch in zip(self.policies, batches, strict=True):
            batch.versions[:], batch.indices[:] = self.updates, policy.columns
        try:
            with _shared_values.showing(self.values), self._overhearing() as sentences:
                matches = self.fill(self._collector, batches)
        except Outgrown as outgrown:
            self.overflow = Overflow((self._collector.envs.steps, self._collector.restarting), outgrown)
            return self.overflow
        return Collected(slot, self.metrics.take_notes(), matches, sentences)

    def _overhearing(self) -> contextlib.AbstractContextManager[Collection[str]]:
        """Gather the sentences that are observed meanwhile, if a teacher may want to read them."""
        return text.overhearing() if isinstance(self.job.algorithm, Imitation) else contextlib.nullcontext(())

    def close(self) -> None:
        self._opened.close()
        self._keeper.close(self.job.source.release)
