"""Sources of minibatches for an off-policy algorithm, and the usual one: a replay buffer."""

import contextlib
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sounder._agent.policy import Policy
from sounder._agent.runner import Runner
from sounder._compiler.engines.engine import Arguments
from sounder._config.schedules import Progress
from sounder._data import durations, frames
from sounder._data.batch import FIELD, OBSERVED, Batch
from sounder._data.dataset import Dataset
from sounder._data.hindsight import EVIDENCE, Hindsight
from sounder._data.minibatches import Minibatches, Span, minibatch_fields
from sounder._data.replay import Drawn, Replay, replay_fields, rows_from_file
from sounder._data.replay_kernels import n_step_returns
from sounder._data.symmetries import Symmetry, rearrange, symmetries_of
from sounder._envs import source
from sounder._envs.base import EnvInstances, Placement
from sounder._envs.goals import ACHIEVED, DESIRED, GoalRules, require_goals
from sounder._envs.opening import open_envs
from sounder._learning import centring, horizon
from sounder._learning.base import FromStoredSteps, OffPolicy, QLearning, declared_fields
from sounder._learning.declarations import STORED_COSTS
from sounder._learning.multipliers import Multiplier
from sounder._learning.objectives import Tables
from sounder._runs.replay_log import ReplayLog
from sounder._workers.block import size_of
from sounder._workers.machine import require_memory, usable_memory
from sounder.errors import ConfigError

_BYTES_AT_ONCE = 2**23
"""Minibatches of so many bytes are drawn together, and then take one call of the engine."""
_FILE_BYTES = 2**23
"""Rows are handed to the disk in about such pieces, so that a checkpoint has little left to write."""
_LARGEST = {1: "largest_reward", -1: "largest_penalty"}
_SLACK = 0.05
"""Sound values stray past 0, to the side where no reward lies, by less than this share of their range."""


class RunContext(NamedTuple):
    """What a source needs of its run. `examples` are an episode's first observations.

    `folder` is the source's own place in the run folder, if there is one, and `resources` closes what it opens.
    """

    policy: Policy
    source: source.Source
    examples: np.ndarray
    teacher: Any
    data: Dataset | None
    seed: int
    clip_rewards: bool
    folder: Path | None
    keep_checkpoints: int
    resources: contextlib.ExitStack


def _declared_symmetries(run: RunContext) -> list[Symmetry]:
    with contextlib.closing(
        open_envs(replace(run.source, compiled=False), Placement(range(1), run.seed, "probe"))
    ) as envs:
        assert isinstance(envs, EnvInstances)
        method = getattr(envs.envs[0], "symmetries", None) or getattr(envs.instance(0), "symmetries", None)
        return (
            symmetries_of(method, run.policy.architecture.interface, run.source.name)
            if callable(method)
            else []
        )


class Source(ABC):
    """Draws minibatches in equal shares from its `buffers`. `scalars` is the algorithm's state, which is saved."""

    def __init__(
        self,
        algorithm: FromStoredSteps,
        run: RunContext,
        scalars: dict[str, float],
        saved: dict[str, Any] | None,
    ) -> None:
        self._algorithm, self._run, self._scalars = algorithm, run, scalars
        self.buffers: list[Replay] = []
        self.gamma = algorithm.gamma
        """The highest discount that its steps have use for."""
        self.n_step = algorithm.n_step
        """The most rewards that a target has room for."""
        architecture, state = run.policy.architecture, run.policy.network.state
        self._fields = declared_fields(algorithm, architecture)
        pieces = frames.pieces(architecture.interface.observations, architecture.feedback, run.examples)
        self._pieces = [frames.Piece(*each) for each in saved["pieces"]] if saved else pieces
        self._hindsight: Hindsight | None = None
        self._symmetries = _declared_symmetries(run) if algorithm.search() else []
        span = (
            Span(algorithm.n_step, algorithm.sequence, algorithm.burn_in) if state else Span(algorithm.n_step)
        )
        self._span, self._samples = span, math.ceil(algorithm.minibatch / max(span.sequence, 1))
        self._usually_due = algorithm.rollout
        self._interface = architecture.interface
        self.follow_capacities()
        self._digest = run.data._digest() if run.data and run.folder else None
        if saved and saved.get("log", self._digest) != self._digest:
            warnings.warn(
                "This is not the log that the run has learnt from so far. It goes on with this one.",
                stacklevel=2,
            )
        self._open(saved)

    def follow_capacities(self) -> None:
        """Lay all that it holds out for the capacities that the policy now has, unless the memory is too little."""
        network, span = self._run.policy.network, self._span
        architecture, interface = network.architecture, network.architecture.interface
        pieces = frames.fitted_to(self._pieces, interface.observations, architecture.feedback)
        self._fields = declared_fields(self._algorithm, architecture)
        shape = interface, architecture.features, network.state, self._fields, span
        size = (
            size_of(minibatch_fields(*shape, self._samples)) + 32 * self._samples * span.n_step * span.times
        )
        require_memory(size, "A minibatch", "Lower minibatch, n_step, sequence or burn_in.")
        for buffer in self.buffers:
            needed = size_of(replay_fields(interface, network.state, pieces, buffer.capacity, self._fields))
            what = f"A buffer of {buffer.capacity:,} observations, now that their lists have grown,"
            require_memory(needed, what, "Resume with a lower replay_size.")
        for buffer in self.buffers:
            buffer.resize(pieces, self._interface, interface, self._fields)
        self._interface, self._pieces, self._shape, self._bytes = interface, pieces, shape, size
        self._tables: Tables | None = None

    @abstractmethod
    def _open(self, saved: dict[str, Any] | None) -> None:
        """Make the buffers. A resumed run has what `to_saved` gave."""

    def add(self, batch: Batch, progress: Progress) -> int:
        """Take in a rollout, and return the gradient steps that are due. This kind of source needs no rollouts."""
        return self._algorithm.rollout

    def discount(self, gamma: float) -> float:
        """Return the discount to learn under, given the one that the run's own episodes call for."""
        return min(gamma, self.gamma)

    def borrow(self, batch: Batch, lender: str, number: int) -> None:  # noqa: B027
        """Take in the batch of another run's update of this `number`, if that is of use. It earns no gradient steps."""

    def hear(self, sentences: Iterable[str]) -> None:  # noqa: B027
        """Learn the sentences that a coming batch holds only as hashed words, if anyone is to read them."""

    def forget(self) -> None:  # noqa: B027
        """Drop the steps that were collected so far."""

    def to_saved(self) -> dict[str, Any]:
        return {"pieces": self._pieces, "log": self._digest}

    def columns(self) -> dict[str, float]:
        return {"gradient_steps": int(self._scalars.get("gradient_steps", 0))}

    def tables(self, runner: Runner, vectors: dict[str, np.ndarray]) -> Tables:
        """Return the tables that `minibatches` fills, with the algorithm's `vectors`."""
        shared = runner.shared_arguments()
        if self._tables is None:
            at_once = max(1, min(self._usually_due, _BYTES_AT_ONCE // self._bytes))
            self._drawn = drawn = Minibatches(*self._shape, at_once * self._samples)
            arguments = Arguments(drawn.tables | shared | vectors, drawn.samples, fixed=())
            self._tables = Tables(arguments, None, self._span.n_step)
        return self._tables

    def minibatches(
        self, count: int, rng: np.random.Generator, gamma: float, n_step: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Fill the tables with some minibatches at a time, and yield their rows, edges and length."""
        at_once, shares = self._drawn.samples // self._samples, len(self.buffers)
        for done in range(0, count, at_once):
            now = min(at_once, count - done)
            for first, buffer in enumerate(self.buffers):
                if not self._fill(buffer, slice(first, now * self._samples, shares), rng, gamma, n_step):
                    return
            rearrange(self._drawn.arrays, self._symmetries, now * self._samples)
            yield np.arange(self._drawn.samples), np.arange(now + 1) * self._samples, self._span.times
            self._scalars["gradient_steps"] = self._scalars.get("gradient_steps", 0) + now

    def in_reward_units(self, means: dict[str, float]) -> dict[str, float]:
        """Return the means with "q_mean" in the environment's units, and the most that rewards of its sign justify."""
        if "q_mean" not in means:
            return means
        scale = float(self._run.policy.scaling.reward[0])
        gamma = self.gamma ** horizon.units_in_a_step(self._algorithm, self._scalars)
        bonus = abs(means.get("temperature", 0) * means.get("entropy", 0)) / scale
        steps_ahead = 1 / (1 - gamma) if gamma < 1 else math.inf
        q_mean = means["q_mean"] / scale + self._scalars.get(centring.OFFSET, 0.0)
        largest = {sign: self._scalars.get(name, 0) for sign, name in _LARGEST.items()}
        reward = max(largest[1 if q_mean > 0 else -1], _SLACK * max(largest.values()))
        return means | {"q_mean": q_mean, "q_limit": (reward + bonus) * steps_ahead + 1 / scale}

    def note_rewards(self, rewards: np.ndarray) -> None:
        """Keep the size of the largest reward of each sign, which sets a limit to sound values."""
        for sign, name in _LARGEST.items():
            self._scalars[name] = float(
                np.fmax.reduce(sign * rewards, None, initial=self._scalars.get(name, 0))
            )

    def _new_buffer(self, size: int, remedy: str) -> Replay:
        policy = self._run.policy
        shape = policy.architecture.interface, policy.network.state, self._pieces, size, self._fields
        what, needed = f"A buffer of {size:,} observations", size_of(replay_fields(*shape)) + 8 * size
        require_memory(needed, what, remedy)
        try:
            replay = Replay(*shape)
        except MemoryError:
            raise ConfigError(
                f"{what} would take {needed / 1e9:,.1f} GB of memory, more than this process may have. {remedy}"
            ) from None
        self._run.resources.callback(replay.free)
        return replay

    def _fill(
        self, replay: Replay, places: slice, rng: np.random.Generator, gamma: float, n_step: int
    ) -> bool:
        def prepare(drawn: Drawn, seen: dict[str, np.ndarray]) -> np.ndarray:
            unit = horizon.unit_of_time(self._algorithm, self._scalars)
            discounts = durations.discounts(gamma, replay.durations_of(drawn), unit)
            if self._hindsight:
                self._hindsight.relabel(replay, rng, drawn, {n: seen[n] for n in OBSERVED})
                self.note_rewards(drawn.rewards[drawn.is_step])
            if self._run.clip_rewards:
                drawn.rewards.clip(-1, 1, out=drawn.rewards)
            if offset := self._scalars.get(centring.OFFSET):
                drawn.rewards[:] = centring.centred(drawn.rewards, drawn.terminated, discounts, offset)
            np.multiply(drawn.rewards, self._run.policy.scaling.reward, out=drawn.rewards)
            discounts = np.full(drawn.rewards.shape, discounts, np.float64)
            if seen["costs"].size:
                self._fill_costs(replay, drawn, seen, discounts, n_step)
            return discounts

        return self._drawn.fill(replay, places, rng, n_step, prepare)

    def _fill_costs(
        self, replay: Replay, drawn: Drawn, tables: dict[str, np.ndarray], discounts: np.ndarray, n_step: int
    ) -> None:
        """Write each limit's weight, and its costs as a target sums them."""
        stored, limits = (
            replay[FIELD + STORED_COSTS, drawn.path[1:]],
            self._run.policy.architecture.interface.limits,
        )
        for k, multiplier in enumerate(Multiplier.of(self._scalars, limits)):
            steps = (
                drawn.is_step,
                multiplier.scaled(stored[..., k], drawn.terminated, discounts),
                drawn.terminated,
            )
            n_step_returns(*steps, discounts, n_step, tables["costs"][..., k : k + 1], tables["discounts"])
            tables["cost_weights"][..., k] = multiplier.weight


class ReplaySource(Source):
    """The steps that the run collects. They earn `updates_per_step` gradient steps each, after the warm-up."""

    _algorithm: OffPolicy

    def _open(self, saved: dict[str, Any] | None) -> None:
        algorithm, run = self._algorithm, self._run
        if (size := algorithm.replay_size) < (least := 4 * max(piece.frames for piece in self._pieces)):
            raise ConfigError(f"replay_size must be at least {least}, to hold a whole step.")
        self.replay = self._new_buffer(size, "Lower replay_size.")
        self.buffers.append(self.replay)
        if isinstance(algorithm, QLearning) and algorithm.hindsight:
            self._hindsight = self._open_hindsight()
        self._needed_from: list[int] = []
        """The oldest row of each of the latest checkpoints."""
        self._borrowed: dict[str, int] = {}
        """The number of each lender's latest batch."""
        self._log = run.folder and run.resources.enter_context(contextlib.closing(ReplayLog(run.folder)))
        if saved:
            self._restore(saved)

    @property
    def _rows_in_a_file(self) -> int:
        return max(1, _FILE_BYTES // sum(x.strides[0] for x in self.replay.columns.values() if x.size))

    def add(self, batch: Batch, progress: Progress) -> int:
        algorithm, scalars = self._algorithm, self._scalars
        self._store(batch)
        self._after_storing(batch)
        kept = algorithm.replay_window(self.replay.written)
        self.replay.oldest = max(self.replay.oldest, self.replay.written - kept)
        self._usually_due = math.ceil(batch.rewards.size * algorithm.updates_per_step)
        steps, owed = int(np.count_nonzero(batch.valid[:-1])), scalars.get("owed", 0)
        # A resumed run whose buffer was lost waits for a new one.
        if len(self.replay) >= min(algorithm.warmup, self.replay.capacity):
            owed += min(steps, max(0, progress.steps + steps - algorithm.warmup)) * algorithm.updates_per_step
        due = int(owed + 1e-9)
        scalars["owed"] = owed - due
        return due

    def borrow(self, batch: Batch, lender: str, number: int) -> None:
        """A rollout keeps no observation where an episode terminated, which only hindsight would read."""
        if self._hindsight or self._fields:
            return
        steps, layout = batch.only(batch.valid[:-1] & ~batch.lost_finals()), batch.interface.observations
        if layout.capacities != (room := self._interface.observations.capacities):
            if any(np.greater(layout.largest(x), room).any() for x in (batch.features, batch.final_features)):
                return
            steps.resize(self._interface)
        if self._borrowed.get(lender) != number - 1:
            self.replay.interrupt(lender)
        self._borrowed[lender] = number
        self.replay.add(steps, stream=lender)
        self._after_storing(batch)

    def forget(self) -> None:
        self.replay.oldest = self.replay.written
        for name in (*_LARGEST.values(), *EVIDENCE):
            self._scalars.pop(name, None)

    def to_saved(self) -> dict[str, Any]:
        assert self._log
        self._write(self._log)
        self._log.wait()
        self._log.keep_only(min(self._needed_from, default=0))
        self._needed_from = [*self._needed_from, self.replay.oldest][-self._run.keep_checkpoints :]
        return super().to_saved() | {"needed_from": self._needed_from, "end": self.replay.written}

    def columns(self) -> dict[str, float]:
        return {"replay_held": len(self.replay)} | super().columns()

    def _store(self, batch: Batch) -> None:
        self.replay.add(batch)

    def _after_storing(self, batch: Batch) -> None:
        self.note_rewards(batch.rewards)
        if self._log and self.replay.written - self._log.end >= self._rows_in_a_file:
            self._write(self._log)

    def _open_hindsight(self) -> Hindsight:
        run = self._run
        observations = run.policy.architecture.interface.observations
        require_goals(observations.space)
        if any(each.path[0] in (ACHIEVED, DESIRED) for each in observations.lists):
            raise ConfigError("hindsight=True needs goals of a fixed size, and these hold a list or a graph.")
        if run.policy.architecture.feedback:
            raise ConfigError(
                "hindsight=True changes rewards, and feedback=True shows the network the old ones."
            )
        rules = run.resources.enter_context(contextlib.closing(GoalRules(run.source, run.seed)))
        return Hindsight(observations, rules, self._scalars)

    def _write(self, log: ReplayLog) -> None:
        log.wait()
        if (first := max(log.end, self.replay.oldest)) < self.replay.written:
            log.append(
                first, self.replay.since(first), {"capacities": self._interface.observations.capacities}
            )

    def _restore(self, saved: dict[str, Any]) -> None:
        assert self._log
        replay, self._needed_from, end = self.replay, list(map(int, saved["needed_from"])), int(saved["end"])
        oldest = max(self._needed_from[-1], end - replay.capacity)
        for first, file in self._log.read(oldest, end, usable_memory()):
            replay.extend(first, rows_from_file(*file, self._pieces, self._interface, self._fields))
        replay.oldest, replay.written = max(oldest, replay.oldest) if replay.written == end else end, end
        self._log.keep_only(min(self._needed_from))
        if replay.oldest > oldest:
            warnings.warn(
                f"The run goes on with {len(replay):,} of its replay buffer's {end - oldest:,} observations. "
                "Files in its folder replay are missing or damaged.",
                stacklevel=2,
            )
