"""What an algorithm with replay keeps: a target network and, in the caller's process, the buffer."""

import contextlib
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from sounder._algorithms import centring
from sounder._algorithms.state import AlgorithmState, Circumstances
from sounder._compiler.layout import zeros
from sounder._compiler.objective import TARGET
from sounder._config.schedules import Progress
from sounder._data import frames
from sounder._data.batch import OBSERVED, Batch
from sounder._data.hindsight import EVIDENCE, Hindsight
from sounder._data.minibatches import Drawn, Minibatches
from sounder._data.replay import Replay, replay_fields
from sounder._envs.goals import GoalRules, require_goals
from sounder._runs.replay_log import ReplayLog
from sounder._workers.block import size_of
from sounder._workers.machine import require_memory, usable_memory
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._algorithms.off_policy import OffPolicy

_FILE_BYTES = 2**23
"""Rows are handed to the disk in about such pieces, so that a checkpoint has little left to write."""


class ReplayState(AlgorithmState):
    def __init__(self, settings: "OffPolicy", weights: np.ndarray) -> None:
        super().__init__()
        self._settings = settings
        self.vectors[TARGET] = zeros(len(weights))
        self.vectors[TARGET][:] = weights

    def epsilon(self, worker: int, progress: Progress) -> float | None:
        if self._settings.random_warmup and progress.steps < self._settings.warmup:
            return 1.0
        return self._settings._epsilon(progress)

    def open(self, run: Circumstances, saved: dict[str, Any] | None) -> None:
        self._run, architecture, size = run, run.policy.architecture, self._settings.replay_size
        pieces = frames.pieces(architecture.interface.observations, architecture.feedback, run.examples)
        pieces = [frames.Piece(*each) for each in saved["pieces"]] if saved else pieces
        if size < (least := 4 * max(piece.frames for piece in pieces)):
            raise ConfigError(f"replay_size must be at least {least}, to hold a whole step.")
        self.replay = self._new_replay(pieces, size, "Lower replay_size.")
        self._rows_in_a_file = max(
            1, _FILE_BYTES * size // sum(x.nbytes for x in self.replay.columns.values())
        )
        self._hindsight = self._open_hindsight() if self._settings._relabels() else None
        self._needed_from: list[int] = []
        """The oldest row of each of the latest checkpoints."""
        self._log = run.folder and run.resources.enter_context(contextlib.closing(ReplayLog(run.folder)))
        if saved:
            self._restore(saved)
        for name, value in self._settings._fixed_parameters().items():
            run.policy.network.graph.layout.views(run.policy.weights)[name][:] = value

    def add(self, batch: Batch, progress: Progress, actions: np.ndarray | None = None) -> None:
        self.replay.add(batch, actions)
        largest = float(np.abs(batch.rewards).max())
        self.scalars["largest_reward"] = max(self.scalars.get("largest_reward", 0), largest)
        if self._log and self.replay.written - self._log.end >= self._rows_in_a_file:
            self._write(self._log)

    def forget_experience(self) -> None:
        """Empty the buffer, whose steps came from another environment. The run then collects a new warm-up."""
        self.replay.oldest = self.replay.written
        for name in ("largest_reward", *EVIDENCE):
            self.scalars.pop(name, None)

    def follow_offset(self, batch: Batch, gamma: float, progress: Progress) -> None:
        rewards = batch.rewards.clip(-1, 1) if self._run.clip_rewards else batch.rewards
        centring.follow_offset(self.scalars, batch, rewards, gamma, progress.steps)

    def fill(self, minibatches: Minibatches, count: int, rng: np.random.Generator, gamma: float) -> bool:
        """The first `count` samples, unless there is nothing to draw."""
        return self._fill_from(self.replay, minibatches, slice(count), rng, gamma)

    def to_saved(self) -> dict[str, Any]:
        assert self._log
        self._write(self._log)
        self._log.wait()
        self._log.keep_only(min(self._needed_from, default=0))
        self._needed_from = [*self._needed_from, self.replay.oldest][-self._run.keep_checkpoints :]
        return {"pieces": self.replay.pieces, "needed_from": self._needed_from, "end": self.replay.written}

    def columns(self) -> dict[str, float]:
        return {"replay_held": len(self.replay), "gradient_steps": int(self.scalars.get("gradient_steps", 0))}

    def _new_replay(self, pieces: list[frames.Piece], size: int, remedy: str) -> Replay:
        shape = self._run.policy.architecture.interface, self._run.policy.network.state, pieces, size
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

    def _fill_from(
        self, replay: Replay, minibatches: Minibatches, places: slice, rng: np.random.Generator, gamma: float
    ) -> bool:
        def prepare(drawn: Drawn, seen: dict[str, np.ndarray]) -> None:
            if self._hindsight:
                self._hindsight.relabel(replay, rng, drawn, {n: seen[n] for n in OBSERVED})
            if self._run.clip_rewards:
                drawn.rewards.clip(-1, 1, out=drawn.rewards)
            if offset := self.scalars.get(centring.OFFSET):
                drawn.rewards[:] = centring.centred(drawn.rewards, drawn.terminated, gamma, offset)
            np.multiply(drawn.rewards, self._run.policy.scaling.reward, out=drawn.rewards)

        return minibatches.fill(replay, places, rng, gamma, prepare)

    def _open_hindsight(self) -> Hindsight:
        run = self._run
        observations = run.policy.architecture.interface.observations
        require_goals(observations.space)
        if run.policy.architecture.feedback:
            raise ConfigError(
                "hindsight=True changes rewards, and feedback=True shows the network the old ones."
            )
        rules = run.resources.enter_context(contextlib.closing(GoalRules(run.source, run.seed)))
        return Hindsight(observations, rules, self.scalars)

    def _write(self, log: ReplayLog) -> None:
        log.wait()
        if (first := max(log.end, self.replay.oldest)) < self.replay.written:
            log.append(first, self.replay.since(first))

    def _restore(self, saved: dict[str, Any]) -> None:
        assert self._log
        replay, self._needed_from, end = self.replay, list(map(int, saved["needed_from"])), int(saved["end"])
        oldest = max(self._needed_from[-1], end - replay.capacity)
        for first, rows in self._log.read(oldest, end, usable_memory()):
            replay.extend(first, rows)
        replay.oldest, replay.written = max(oldest, replay.oldest) if replay.written == end else end, end
        self._log.keep_only(min(self._needed_from))
        if replay.oldest > oldest:
            warnings.warn(
                f"The run goes on with {len(replay):,} of its replay buffer's {end - oldest:,} observations. "
                "Files in its folder replay are missing or damaged.",
                stacklevel=2,
            )
