"""The worker's side of every scheme: environments, and a private copy of what the caller publishes."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sounder import _shared_values
from sounder._agent.runner import Runner
from sounder._algorithms.imitation import Imitation
from sounder._algorithms.state import AlgorithmState
from sounder._compiler.layout import zeros
from sounder._config.schedules import Progress
from sounder._data.batch import Batch
from sounder._data.metrics import Metrics
from sounder._data.normaliser import Scaling
from sounder._envs.base import Placement
from sounder._envs.opening import open_envs
from sounder._kernels.jit import load_kernels
from sounder._kernels.sampling import SAMPLE
from sounder._rollout.collector import Collector
from sounder._schemes.broadcast import Broadcast
from sounder._schemes.job import Job
from sounder._schemes.registry import scheme_of
from sounder._seeding import derive, seed_globals
from sounder._shared_values import Snapshot
from sounder._specs import text
from sounder._workers.block import Block
from sounder.errors import ConfigError


@dataclass(frozen=True)
class WorkerSetup:
    """One worker's place in a run. `seed` differs after a restart and after a resume."""

    job: Job
    rank: int
    seed: int
    broadcast: Broadcast
    slots: list[Block]
    values: dict[str, Snapshot]


class Collected(NamedTuple):
    slot: int
    notes: Any
    matches: Sequence[tuple[float, float]] = ()
    """In self-play, as `GameCollector.collect` gives them."""
    sentences: Collection[str] = ()
    """For a teacher to read: those that the batch holds as hashed words."""


def context_arrays(
    scaling: Scaling, algorithm: AlgorithmState, values: dict[str, Snapshot], updates: int, progress: Progress
) -> dict[str, Any]:
    """What travels with the weights. `clock` is the updates, steps and fraction done, then each value's version."""
    clock = np.array([updates, *progress, *(snapshot.version for snapshot in values.values())], np.float64)
    return (
        {"clock": clock, "scaling": scaling.block.bytes}
        | ({} if (bootstrap := algorithm.bootstrap_weights()) is None else {"bootstrap": bootstrap})
        | {f"shared/{name}": snapshot.array for name, snapshot in values.items()}
    )


class Actor:
    """Collects into the slot that it is told to, under the newest weights."""

    def __init__(self, setup: WorkerSetup) -> None:
        job = self.job = setup.job
        self.rank, self.setup, self.values = setup.rank, setup, dict(setup.values)
        load_kernels()
        self.weights = zeros(job.network.graph.layout.size)
        self.scaling = job.network.new_scaling(job.algorithm.normalize_observations)
        self.algorithm, self.metrics = job.algorithm._new_state(self.weights), Metrics()
        self.slots = [job.batch(block) for block in setup.slots]
        context = context_arrays(self.scaling, self.algorithm, self.values, 0, Progress(0, 0))
        self.inbox = {
            name: array if array.flags.writeable else array.copy() for name, array in context.items()
        }
        self.inbox["weights"] = self.weights
        self._seen, self._indices = -1, np.array(job.columns(self.rank))
        self._opened = contextlib.ExitStack()
        try:
            seed_globals(derive(setup.seed, "making", self.rank))
            with _shared_values.showing(self.values):
                self._prepare()
            seed_globals(derive(setup.seed, "worker", self.rank))  # Preparing may have imported PyTorch.
        except BaseException:
            self.close()
            raise

    def _prepare(self) -> None:
        self.runner = self.job.acting_runner(self.weights, self.scaling)
        if not self.job.cast:  # A `Crew` opens a game.
            self._collector = self.open(self.job.indices(self.rank), self.runner)

    def placement(self, indices: range) -> Placement:
        settings = self.job.options
        restart, watched = settings.on_env_error == "restart", settings.step_timeout is not None
        return Placement(indices, self.setup.seed, "train", self.rank, restart, watched)

    def open(self, indices: range, runner: Runner) -> Collector:
        job, placement = self.job, self.placement(indices)
        envs = self._opened.enter_context(contextlib.closing(open_envs(job.source, placement)))
        if problem := job.network.architecture.interface.mismatch(envs.interface):
            raise ConfigError(
                f"Environment {indices[0]} differs from the first, so the agent cannot play it: {problem}."
            )
        bootstrap = self.algorithm.bootstrap_weights()
        critic = None if bootstrap is None else job.acting_runner(bootstrap, self.scaling)
        return Collector(envs, runner, critic, scheme_of(job.algorithm).replays)

    @property
    def epsilon(self) -> float:
        epsilon = self.algorithm.epsilon(self.rank, self.progress)
        return SAMPLE if epsilon is None else float(epsilon)

    def fill(self, collector: Collector, batch: Batch) -> None:
        collector.collect(batch, self.epsilon, self.job.algorithm.gamma, self.metrics)

    def stamped(self, slot: int) -> Batch:
        batch = self.slots[slot]
        batch.versions[:], batch.indices[:] = self.updates, self._indices
        return batch

    def refresh(self) -> None:
        """Adopt the newest publication."""
        seen, self._seen = self._seen, self.setup.broadcast.read(self.inbox, self._seen)
        if seen != self._seen:
            updates, steps, fraction, *versions = self.inbox["clock"].tolist()
            self.updates, self.progress = int(updates), Progress(int(steps), fraction)
            for (name, snapshot), version in zip(self.values.items(), versions, strict=True):
                if snapshot.version != version:
                    self.values[name] = Snapshot.of(self.inbox[f"shared/{name}"], version)

    def ready(self) -> None:
        """Answered once the environments are open."""

    def collect(self, slot: int) -> Collected:
        self.refresh()
        with _shared_values.showing(self.values), self.overhearing() as sentences:
            self.fill(self._collector, self.stamped(slot))
        return Collected(slot, self.metrics.take_notes(), sentences=sentences)

    def overhearing(self) -> contextlib.AbstractContextManager[Collection[str]]:
        """Gather the sentences that are observed meanwhile, if a teacher may want to read them."""
        return text.overhearing() if isinstance(self.job.algorithm, Imitation) else contextlib.nullcontext(())

    def close(self) -> None:
        self._opened.close()
