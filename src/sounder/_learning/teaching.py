"""The sources that a student learns from: a teacher's labels, demonstrations, or those beside its own play."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from sounder._config.schedules import Progress
from sounder._data.batch import Batch
from sounder._data.demonstrations import Episode, read_episodes, within_bounds
from sounder._data.doubts import Doubts
from sounder._data.normaliser import Moments
from sounder._data.replay import Replay
from sounder._learning.base import OffPolicy
from sounder._learning.sources import ReplaySource, Source
from sounder._models.network import Network
from sounder._rollout.experts import FunctionExpert, can_be_asked, expert_for
from sounder._specs import feedback
from sounder.errors import ConfigError

_WEIGHT_OF_DEMONSTRATIONS = 1000
"""In steps, for the normalisers. The student's own play must soon set the scale of rewards."""
_SETTLING, _SETTLED_BY = 100, 50_000
"""Half way through, or at this step, the normalisers' statistics get this many times their weight. They come mostly
from early failures, and would otherwise shift under the finished student, which no limit on the KL can see."""


def source_for(algorithm: OffPolicy, teacher: Any) -> type[Source]:
    if teacher is None:
        return ReplaySource
    if algorithm.scheme == "offline":
        return Demonstrations
    return LabelledPlay if can_be_asked(teacher) else DemonstrationsAndPlay


class Demonstrations(Source):
    """Demonstrations alone, which also set the normalisers."""

    def _open(self, saved: dict[str, Any] | None) -> None:
        buffer, moments, _ = _read_demonstrations(self, self._algorithm.gamma)
        self.buffers.append(buffer)
        if not saved:
            self._run.policy.moments.merge(moments)
            self._run.policy.scaling.fit_inputs(self._run.policy.moments)
            if self._algorithm.normalize_rewards:
                self._run.policy.scaling.fit_rewards(self._run.policy.moments)


class _StudentsPlay(ReplaySource):
    def _store(self, batch: Batch, progress: Progress) -> None:
        if "settled" not in self._scalars and (progress.fraction >= 0.5 or progress.steps >= _SETTLED_BY):
            moments, self._scalars["settled"] = self._run.policy.moments, 1.0
            moments.count, moments.squares = _SETTLING * moments.count, _SETTLING * moments.squares


class LabelledPlay(_StudentsPlay):
    """The student's steps, with the actions that the teacher would have taken there."""

    def _open(self, saved: dict[str, Any] | None) -> None:
        super()._open(saved)
        self._expert = expert_for(self._run.teacher, self._run.policy.architecture.interface)
        self.replay.demonstrated = True

    def hear(self, sentences: Iterable[str]) -> None:
        if isinstance(self._expert, FunctionExpert):
            self._expert.hear(sentences)

    def _store(self, batch: Batch, progress: Progress) -> None:
        labels = self._expert.labels(batch)
        self.replay.add(batch.only(~np.isnan(labels[..., 0])), labels)
        super()._store(batch, progress)


class DemonstrationsAndPlay(_StudentsPlay):
    """Half demonstrations, and half the student's own steps, from which only its critic learns."""

    def _open(self, saved: dict[str, Any] | None) -> None:
        super()._open(saved)
        buffer, moments, self._doubts = _read_demonstrations(self, None)
        self.buffers.insert(0, buffer)
        if not saved:
            weight = min(moments.count, _WEIGHT_OF_DEMONSTRATIONS)
            self._run.policy.moments.merge(
                Moments(weight, moments.mean, moments.squares * weight / moments.count)
            )
            self._run.policy.scaling.fit_inputs(self._run.policy.moments)

    def _store(self, batch: Batch, progress: Progress) -> None:
        self._doubts.compare_with(batch)
        self.replay.add(batch)
        super()._store(batch, progress)


def _read_demonstrations(source: Source, gamma: float | None) -> tuple[Replay, Moments, Doubts]:
    """Return a buffer of them, and their statistics. Those of rewards are gathered only under a `gamma`."""
    run, policy = source._run, source._run.policy
    episodes = read_episodes(run.teacher, policy.architecture.interface)
    doubts = Doubts(episodes, policy.architecture.interface, run.examples)
    rows = max(piece.frames for piece in source._pieces) * sum(len(episode.features) for episode in episodes)
    buffer, moments = (
        source._new_buffer(rows, "Use fewer demonstrations."),
        Moments.empty(len(policy.scaling.mean)),
    )
    buffer.demonstrated = True
    for episode in episodes:
        buffer.add(batch := _batch_of(episode, policy.network))
        if gamma is not None:
            rewards = np.nan_to_num(episode.rewards).tolist()
            batch.discounted[:, 0] = list(itertools.accumulate(rewards, lambda total, x: gamma * total + x))
        moments.add(batch)
    return buffer, moments, doubts


def _batch_of(episode: Episode, network: Network) -> Batch:
    """Return an episode as a batch, in which a reward is NaN if it, or what followed it, is unknown."""
    layout, width = network.architecture.interface.actions, network.architecture.feedback
    batch = network.blank_batch(len(episode.actions), 1)
    batch.valid[:] = batch.masks[:] = batch.starts[0] = True
    batch.features[:, 0, : episode.features.shape[1]], batch.pixels[:, 0] = episode.features, episode.pixels
    if episode.masks is not None:
        batch.masks[:-1, 0] = episode.masks[:-1]
    batch.actions[:, 0], batch.rewards[:, 0] = within_bounds(episode.actions, layout), episode.rewards
    if width and np.isnan(batch.rewards).any():
        raise ConfigError(
            f"In {episode.place}, there are no rewards, and feedback=True shows them to the network."
        )
    for t in range(batch.steps if width else 0):
        after = batch.features[t + 1, :, -width:]
        feedback.advance(layout, batch.features[t, :, -width:], batch.actions[t], after)
        after[:, feedback.REWARD] = batch.rewards[t]
    batch.terminated[-1] = episode.terminated
    if not (episode.terminated or episode.truncated):
        batch.rewards[-1] = np.nan
    return batch
