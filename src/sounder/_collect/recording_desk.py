"""A learning policy's desk. Each seat's own steps go down its column of a batch, as an ordinary trajectory.

Seats fill their columns at their own pace, and the rest is not `valid`. A step whose result has not come when the
rollout ends opens the next one.
"""

import numpy as np

from sounder._agent.runner import Runner
from sounder._agent.time_limits import TimeLimits
from sounder._collect.collector import cut_before_gaps
from sounder._collect.desks import NetworkDesk
from sounder._data.batch import OBSERVED, Batch
from sounder._envs.games import Games, legal_options
from sounder._envs.structure import Malformed
from sounder._envs.turns import Sight
from sounder._kernels.statistics import follow_episodes


class RecordingDesk(NetworkDesk):
    """A seat with a `stand_in` is played by that earlier version, and nothing of it is recorded."""

    def __init__(self, games: Games, places: list[int], runner: Runner, for_replay: bool) -> None:
        super().__init__(games, places, runner, learning=True)
        self._for_replay, self._time_limits = for_replay, TimeLimits(runner)
        self.stand_ins: list[Runner | None] = [None] * self.columns
        self._waiting = [False] * self.columns
        """Whether a seat has acted, and not yet seen the result."""
        self._times = [0] * self.columns
        self._running = np.zeros((self.columns, 3))

    def begin(self, batch: Batch, epsilon: float) -> None:
        self._batch, self.epsilon, self._times = batch, epsilon, [0] * self.columns
        self.runner.recheck()
        batch.valid[:] = batch.starts[:] = batch.terminated[:] = batch.truncated[:] = False
        batch.starts[0], batch.rewards[:] = True, 0
        if len(waiting := np.flatnonzero(self._waiting)):
            self.runner.think(self.now, waiting)  # By the new weights, as the learner will work it out.
            self._record(waiting, acted=True)

    def is_full(self, column: int) -> bool:
        return self._times[column] == self._batch.steps and self.stand_ins[column] is None

    def show(self, column: int, sight: Sight, reward: float) -> None:
        if self._waiting[column]:
            self._close_step(column, reward)
        super().show(column, sight, reward)

    def act(self, columns: list[int]) -> np.ndarray | list:
        players: dict[Runner | None, list[int]] = {}
        for column in columns:
            players.setdefault(self.stand_ins[column], []).append(column)
        for stand_in, own in players.items():
            self._choose(stand_in or self.runner, np.array(own))
        for column in players.get(None, ()):
            self._waiting[column] = True
        if None in players:
            self._record(np.array(players[None]), acted=True)
        return self._interface.actions.separate(self.chosen[columns], self._commands[columns])

    def leave(self, column: int, sight: Sight, reward: float, terminated: bool) -> None:
        if self._waiting[column]:
            batch, t = self._batch, self._close_step(column, reward)
            batch.terminated[t, column], batch.truncated[t, column] = terminated, not terminated
            batch.starts[t + 1, column] = True
            if not terminated:
                self._keep_final(column, t, sight, reward)
        super().leave(column, sight, reward, terminated)

    def abandon(self, column: int) -> None:
        if self._waiting[column]:
            t = self._close_step(column, 0.0)
            self._batch.valid[t, column], self._batch.starts[t + 1, column] = False, True
        super().abandon(column)

    def finish(self, gamma: float) -> None:
        """Values and log-probabilities are worked out now, for the whole batch at once."""
        batch = self._batch
        shown = [
            c for c, live in enumerate(self.live) if live and not (self._waiting[c] or self.stand_ins[c])
        ]
        self._record(np.array(shown, int), acted=False)
        for t, column in np.argwhere(~np.isfinite(batch.features).all(2))[:1]:
            raise self.fault(batch, t, column)
        cut_before_gaps(batch)
        if not self._for_replay:
            batch.log_probs[:], batch.values[:] = self.runner.predict(batch)
            batch.outputs[:] = (
                self.runner.arguments(batch).arrays["predicted_outputs"].reshape(batch.outputs.shape)
            )
            batch.final_values[:] = self._time_limits.final_values(batch, batch.values)
        episodes = self._running, batch.discounted, batch.episode_returns, batch.episode_lengths
        follow_episodes(batch.rewards, batch.starts, batch.valid, gamma, False, *episodes)

    def _close_step(self, column: int, reward: float) -> int:
        t = self._times[column]
        self._batch.rewards[t, column], self._batch.valid[t, column] = reward, True
        self._times[column], self._waiting[column] = t + 1, False
        return t

    def _record(self, columns: np.ndarray, acted: bool) -> None:
        times = np.array(self._times)[columns]
        for name in (*OBSERVED, "states", "starts"):
            if (array := self._batch.block[name]).size:
                array[times, columns] = self.now.block[name][0, columns]
        if acted:
            self._batch.actions[times, columns] = self.chosen[columns]

    def _keep_final(self, column: int, t: int, sight: Sight, reward: float) -> None:
        if sight.observation is None:
            raise Malformed("an agent was truncated without an observation, from which its future is valued")
        self._write(column, sight, reward, first=False)
        if not np.isfinite(self.now.features[0, column]).all():
            raise self.fault(self.now, 0, column)
        legal = legal_options(self._interface.actions, sight) if self._interface.masks else None
        self.now.masks[0, column] = legal if legal is not None and legal.any() else True
        for name in OBSERVED:
            self._batch.block[f"final_{name}"][t, column] = self.now.block[name][0, column]
