"""The sources that a student learns from: a teacher's labels, or demonstrations beside its own play."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sounder._config.schedules import Progress
from sounder._data.batch import Batch
from sounder._learning.logged import LogAndPlay
from sounder._learning.sources import ReplaySource
from sounder._rollout.experts import FunctionExpert, expert_for

_SETTLING, _SETTLED_BY = 100, 50_000
"""Half way through, or at this step, the normalisers' statistics get this many times their weight. They come mostly
from early failures, and would otherwise shift under the finished student, which no limit on the KL can see."""


class _StudentsPlay(ReplaySource):
    def add(self, batch: Batch, progress: Progress) -> int:
        if "settled" not in self._scalars and (progress.fraction >= 0.5 or progress.steps >= _SETTLED_BY):
            moments, self._scalars["settled"] = self._run.policy.moments, 1.0
            moments.count, moments.squares = _SETTLING * moments.count, _SETTLING * moments.squares
        return super().add(batch, progress)


class LabelledPlay(_StudentsPlay):
    """The student's steps, with the actions that the teacher would have taken there."""

    def _open(self, saved: dict[str, Any] | None) -> None:
        super()._open(saved)
        self._expert = expert_for(self._run.teacher, self._run.policy.architecture.interface)
        self.replay.demonstrated = True

    def hear(self, sentences: Iterable[str]) -> None:
        if isinstance(self._expert, FunctionExpert):
            self._expert.hear(sentences)

    def _store(self, batch: Batch) -> None:
        labels = self._expert.labels(batch)
        self.replay.add(batch.only(~np.isnan(labels[..., 0])), labels)


class DemonstrationsAndPlay(_StudentsPlay, LogAndPlay):
    """Half demonstrations, and half the student's own steps, from which only its critic learns."""

    needs_rewards = False
