"""The sources that draw from a log: alone, or beside the steps that the run collects."""

import math
from typing import Any

import numpy as np

from sounder._data.batch import Batch
from sounder._data.dataset import Dataset
from sounder._data.doubts import Doubts
from sounder._data.log_batches import batch_of
from sounder._data.normaliser import Moments
from sounder._data.replay import Replay
from sounder._health.history import LogFacts
from sounder._learning import centring, horizon
from sounder._learning.base import Offline
from sounder._learning.sources import ReplaySource, Source
from sounder.errors import ConfigError

_WEIGHT_OF_A_LOG = 1000
"""In steps, for the normalisers. The agent's own play must soon set the scale of rewards."""
_SHORTEST_HORIZON, _PAYOFFS_AHEAD = 100, 10
_MISLEADING = -0.5
"""A horizon misleads if the episodes' returns under it have this correlation with their real ones."""


class Log(Source):
    """A log alone, which also sets the normalisers, the horizon and the offset of values."""

    def _open(self, saved: dict[str, Any] | None) -> None:
        algorithm, policy, data = self._algorithm, self._run.policy, self._run.data
        assert isinstance(algorithm, Offline)
        assert data is not None
        buffer, moments, _ = read_log(self, algorithm.needs_rewards)
        self.buffers.append(buffer)
        if not saved:
            policy.moments.merge(moments)
            policy.scaling.fit_inputs(policy.moments)
            if algorithm.normalize_rewards:
                policy.scaling.fit_rewards(policy.moments)
        actions, rewards, terminated = map(buffer.of_steps, ("actions", "rewards", "terminated"))
        if data.rewards is not None and algorithm.limit_horizon:
            self.gamma = min(self.gamma, 1 - 1 / horizon_of(data, bool(terminated.any())))
        if algorithm.center_rewards and centring.OFFSET not in self._scalars:
            self._scalars[centring.OFFSET] = centring.offset_of(rewards, terminated, self.gamma)
        only_reward = float(rewards[0]) if algorithm.needs_rewards and not np.ptp(rewards) else None
        self.facts = LogFacts(not np.ptp(actions, axis=0).any(), only_reward, bool(terminated.any()))


class LogAndPlay(ReplaySource):
    """Half of each minibatch is from a log, and half from the run's own steps (Ball et al. 2023)."""

    needs_rewards = True

    def _open(self, saved: dict[str, Any] | None) -> None:
        super()._open(saved)
        buffer, moments, self._doubts = read_log(self, self.needs_rewards)
        self.buffers.insert(0, buffer)
        algorithm, policy, data = self._algorithm, self._run.policy, self._run.data
        assert data is not None
        self._least_gamma = 0.0
        if self.needs_rewards and algorithm.limit_horizon and not algorithm.grow_horizon:
            self._least_gamma = 1 - 1 / horizon_of(data, bool(buffer.of_steps("terminated").any()))
        if not policy.moments.count:  # A trained agent's normalisers stay as they are.
            weight = min(moments.count, _WEIGHT_OF_A_LOG)
            policy.moments.merge(Moments(weight, moments.mean, moments.squares * weight / moments.count))
            policy.scaling.fit_inputs(policy.moments)

    def discount(self, gamma: float) -> float:
        """An agent that comes from the log looks no less far ahead than it did there."""
        return super().discount(max(gamma, self._least_gamma))

    def _store(self, batch: Batch) -> None:
        self._doubts.compare_with(batch)
        super()._store(batch)


def read_log(source: Source, needs_rewards: bool) -> tuple[Replay, Moments, Doubts]:
    """Return a buffer of the run's log, and its statistics. `needs_rewards` leaves out steps of unknown outcome."""
    run, algorithm, name = source._run, source._algorithm, type(source._algorithm).__name__
    data, network, interface = run.data, run.policy.network, run.policy.architecture.interface
    assert data is not None
    if needs_rewards and data.rewards is None:
        raise ConfigError(
            f"{name} learns from rewards, and the log has none. Give them to Dataset, or clone the log with 'bc'."
        )
    doubts = Doubts(data, interface, run.examples)
    rows = max(piece.frames for piece in source._pieces) * (len(data) + data._pieces)
    buffer, moments = (
        source._new_buffer(rows, "Use less of the log."),
        Moments.empty(len(run.policy.scaling.mean)),
    )
    buffer.demonstrated = True
    for episodes in data._encoded(interface):
        if (
            run.teacher is not None
        ):  # A demonstration seldom says how it ended, and the student's play will show.
            episodes.final_known[:] = False
        batch = batch_of(episodes, interface, network.architecture.feedback, network.state, algorithm.gamma)
        moments.add(batch)
        if needs_rewards:
            batch.valid[:-1] = ~np.isnan(batch.rewards)
        if source._hindsight:  # It reads what even an episode's last step led to.
            batch.valid[episodes.lengths.cumsum() - 1, 0] &= episodes.final_known
        buffer.add(batch)
    if not len(buffer):
        raise ConfigError(
            f"{name} needs to know what an action led to, and each episode of the log is one step with nothing "
            "after it. If a step is a whole episode, give Dataset terminations that are all true."
        )
    if data.rewards is not None:
        source.note_rewards(data.rewards)
    return buffer, moments, doubts


def horizon_of(data: Dataset, some_terminate: bool) -> float:
    """Return how many steps ahead to look: few, since errors add up over them, but enough to see the rewards.

    That is ten times the gap between payoffs, and at most a few episodes. Where some terminate it is at least half an
    episode, or an agent would give up the rest for a small gain. It is all of those few episodes if a shorter horizon
    would rank the log's own backwards, as it does where an early cost is repaid later.
    """
    assert data.rewards is not None
    rewards, lengths = np.asarray(data.rewards, np.float64), data.lengths
    episode = float(lengths @ lengths) / len(rewards)
    longest = horizon.episodes_ahead(episode)
    size = float(np.abs(rewards).mean())
    unevenness = float(rewards @ rewards) / len(rewards) / size**2 if size else math.inf
    short = min(
        longest, max(_SHORTEST_HORIZON, _PAYOFFS_AHEAD * unevenness, episode / 2 if some_terminate else 0)
    )
    firsts = lengths.cumsum() - lengths
    times = np.arange(len(rewards)) - np.repeat(firsts, lengths)
    early, real = (np.add.reduceat(x, firsts) for x in (rewards * (1 - 1 / short) ** times, rewards))
    early, real = early - early.mean(), real - real.mean()
    misleads = early @ real < _MISLEADING * math.sqrt((early @ early) * (real @ real))
    return longest if misleads else short
