"""What a student draws its minibatches from: its own play under a teacher's labels, or beside demonstrations."""

from typing import Any

import numpy as np

from sounder._algorithms.replay_state import ReplayState
from sounder._algorithms.state import Circumstances
from sounder._collect.teachers import Adviser, can_be_asked, demonstrated
from sounder._config.schedules import Progress
from sounder._data.batch import Batch
from sounder._data.minibatches import Minibatches
from sounder._data.normaliser import Moments
from sounder.errors import ConfigError

_WEIGHT_OF_DEMONSTRATIONS = 1000
"""In steps, for the normalisers. The student's own play must soon set the scale of rewards."""
_SETTLING, _SETTLED_BY = 100, 50_000
"""Half way through, or at this step, the normalisers' statistics get this many times their weight. They come mostly
from early failures, and would otherwise shift under the finished student, which no limit on the KL can see."""


class Lessons(ReplayState):
    def open(self, run: Circumstances, saved: dict[str, Any] | None) -> None:
        super().open(run, saved)
        policy = run.policy
        self._adviser = (
            Adviser(run.teacher, policy.architecture.interface) if can_be_asked(run.teacher) else None
        )
        if self._adviser:
            return
        if not (episodes := list(demonstrated(run.teacher, policy.network))):
            raise ConfigError("The demonstrations hold no episode.")
        frames = max(piece.frames for piece in self.replay.pieces)
        rows = frames * sum(episode.steps + 1 for episode in episodes)
        self._demonstrations = self._new_replay(self.replay.pieces, rows, "Use fewer demonstrations.")
        moments = Moments.empty(len(policy.scaling.mean))
        for episode in episodes:
            self._demonstrations.add(episode)
            moments.add(episode)
        if not saved:
            weight = min(moments.count, _WEIGHT_OF_DEMONSTRATIONS)
            policy.moments.merge(Moments(weight, moments.mean, moments.squares * weight / moments.count))
            policy.scaling.fit_inputs(policy.moments)

    def add(self, batch: Batch, progress: Progress, actions: np.ndarray | None = None) -> None:
        labels = self._adviser.labels(batch) if self._adviser else np.full_like(batch.actions, np.nan)
        super().add(batch, progress, labels)
        if "settled" not in self.scalars and (progress.fraction >= 0.5 or progress.steps >= _SETTLED_BY):
            moments, self.scalars["settled"] = self._run.policy.moments, 1.0
            moments.count, moments.squares = _SETTLING * moments.count, _SETTLING * moments.squares

    def fill(self, minibatches: Minibatches, count: int, rng: np.random.Generator, gamma: float) -> bool:
        if self._adviser:
            return super().fill(minibatches, count, rng, gamma)
        halves = (self._demonstrations, slice(0, count, 2)), (self.replay, slice(1, count, 2))
        return all(self._fill_from(replay, minibatches, places, rng, gamma) for replay, places in halves)
