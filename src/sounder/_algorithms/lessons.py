"""What a student draws its minibatches from: its own play under a teacher's labels, or beside demonstrations."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from sounder._algorithms.replay_state import ReplayState
from sounder._algorithms.state import Circumstances
from sounder._config.schedules import Progress
from sounder._data.batch import Batch
from sounder._data.demonstrations import Episode, read_episodes, within_bounds
from sounder._data.doubts import Doubts
from sounder._data.minibatches import Minibatches
from sounder._data.normaliser import Moments
from sounder._models.network import Network
from sounder._rollout.teachers import FunctionAdviser, adviser_for, can_be_asked
from sounder._specs import feedback
from sounder.errors import ConfigError

_WEIGHT_OF_DEMONSTRATIONS = 1000
"""In steps, for the normalisers. The student's own play must soon set the scale of rewards."""
_SETTLING, _SETTLED_BY = 100, 50_000
"""Half way through, or at this step, the normalisers' statistics get this many times their weight. They come mostly
from early failures, and would otherwise shift under the finished student, which no limit on the KL can see."""


class Lessons(ReplayState):
    def open(self, run: Circumstances, saved: dict[str, Any] | None) -> None:
        super().open(run, saved)
        policy, interface = run.policy, run.policy.architecture.interface
        self._adviser = adviser_for(run.teacher, interface) if can_be_asked(run.teacher) else None
        if self._adviser:
            return
        episodes = read_episodes(run.teacher, interface)
        self._doubts = Doubts(episodes, interface, run.examples)
        frames = max(piece.frames for piece in self.replay.pieces)
        rows = frames * sum(len(episode.features) for episode in episodes)
        self._demonstrations = self._new_replay(self.replay.pieces, rows, "Use fewer demonstrations.")
        moments = Moments.empty(len(policy.scaling.mean))
        for episode in episodes:
            self._demonstrations.add(batch := _batch_of(episode, policy.network))
            moments.add(batch)
        if not saved:
            weight = min(moments.count, _WEIGHT_OF_DEMONSTRATIONS)
            policy.moments.merge(Moments(weight, moments.mean, moments.squares * weight / moments.count))
            policy.scaling.fit_inputs(policy.moments)

    def hear(self, sentences: Iterable[str]) -> None:
        """Learn the sentences of a batch that is to come, for a teacher that reads them."""
        if isinstance(self._adviser, FunctionAdviser):
            self._adviser.hear(sentences)

    def add(self, batch: Batch, progress: Progress, actions: np.ndarray | None = None) -> None:
        if self._adviser:
            labels = self._adviser.labels(batch)
            super().add(_only(batch, ~np.isnan(labels[..., 0])), progress, labels)
        else:
            self._doubts.compare_with(batch)
            super().add(batch, progress, np.full_like(batch.actions, np.nan))
        if "settled" not in self.scalars and (progress.fraction >= 0.5 or progress.steps >= _SETTLED_BY):
            moments, self.scalars["settled"] = self._run.policy.moments, 1.0
            moments.count, moments.squares = _SETTLING * moments.count, _SETTLING * moments.squares

    def fill(self, minibatches: Minibatches, count: int, rng: np.random.Generator, gamma: float) -> bool:
        if self._adviser:
            return super().fill(minibatches, count, rng, gamma)
        halves = (self._demonstrations, slice(0, count, 2)), (self.replay, slice(1, count, 2))
        return all(self._fill_from(replay, minibatches, places, rng, gamma) for replay, places in halves)


def _only(batch: Batch, steps: np.ndarray) -> Batch:
    """Return a view of the batch in which only these `[time, env]` steps are valid."""
    view = copy.copy(batch)
    vars(view)["valid"] = np.concatenate([steps, batch.valid[-1:]])
    return view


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
