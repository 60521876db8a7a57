"""A learning policy's desk. Each seat's own steps go down its column of a batch, as an ordinary trajectory.

Seats fill their columns at their own pace, and the rest is not `valid`. A step whose result has not come when the
rollout ends opens the next one. So does the last step of an agent that has left, unless its game has been seen to leave
such an agent unpaid, and never to pay one.
"""

from dataclasses import dataclass

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.batch import OBSERVED, Batch
from sounder._envs.games import Games, legal_options
from sounder._envs.turns import Sight
from sounder._rollout.collector import cut_before_gaps
from sounder._rollout.desks import NetworkDesk
from sounder._rollout.episodes import EpisodeTotals
from sounder._specs.structure import Malformed

_SEEN = (*OBSERVED, "states")
_Final = dict[str, np.ndarray]
"""The rows of the observation at a time limit, and the memory that goes with it."""


@dataclass
class _Ending:
    """An agent's last step, which stays open for what it may yet be paid. It has a `final` unless it terminated."""

    reward: float
    final: _Final | None
    outlived_rollout: bool = False


class RecordingDesk(NetworkDesk):
    """A seat with a `stand_in` is played by that earlier version, and nothing of it is recorded."""

    def __init__(
        self, games: Games, places: list[int], runner: Runner, critic: Runner, for_replay: bool
    ) -> None:
        super().__init__(games, places, runner, learning=True)
        self._critic, self._for_replay = critic, for_replay
        self.stand_ins: list[Runner | None] = [None] * self.columns
        self._waiting = [False] * self.columns
        """Whether a seat has acted, and not yet seen the result."""
        self._endings: dict[int, _Ending] = {}
        self._closed_early: dict[int, _Ending] = {}
        """Those that went with an earlier rollout, although their games go on."""
        self._pays_late: dict[int, bool] = {}
        """Whether a game pays agents after they have left, once that has been seen."""
        self._unvalued: list[tuple[int, int, _Final]] = []
        """The time and column of each of this rollout's time limits. A batch may have room for only some."""
        self._room = runner.network.blank_batch(1, self.columns)
        self._times = [0] * self.columns
        self._totals = EpisodeTotals(self.columns)

    def begin(self, batch: Batch, epsilon: float) -> None:
        self._batch, self.epsilon, self._times = batch, epsilon, [0] * self.columns
        self.runner.recheck()
        self._critic.recheck()
        batch.valid[:] = batch.starts[:] = batch.terminated[:] = batch.truncated[:] = False
        batch.starts[0], batch.masks[:], batch.rewards[:] = True, True, 0
        if len(waiting := np.flatnonzero(self._waiting)):
            self.runner.think(self.now, waiting)  # By the new weights, as the learner will work it out.
            self._record(waiting, acted=True)

    def is_full(self, column: int) -> bool:
        return self._times[column] == self._batch.steps and self.stand_ins[column] is None

    def show(self, column: int, sight: Sight, reward: float) -> None:
        self._closed_early.pop(column, None)
        if column in self._endings:
            self._close_episode(column)
        elif self._waiting[column]:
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
        if self._waiting[column] and column not in self._endings:
            self._endings[column] = _Ending(
                reward, None if terminated else self._final(column, sight, reward)
            )
        super().leave(column, sight, reward, terminated)

    def pay(self, column: int, reward: float) -> None:
        self._pays_late[column // len(self.places)] = True
        if column in self._closed_early:  # This step is learnt from again, so that the payment is not lost.
            self._endings[column], self._waiting[column] = self._closed_early.pop(column), True
            self.now.starts[0, column] = True
            self._record(np.array([column]), acted=True)
        if ending := self._endings.get(column):
            ending.reward += reward

    def clear(self, column: int) -> None:
        self._closed_early.pop(column, None)
        if column in self._endings:
            self._close_episode(column)
        elif self._waiting[column]:
            t = self._close_step(column, 0.0)
            self._batch.valid[t, column], self._batch.starts[t + 1, column] = False, True
        super().clear(column)

    def finish(self, gamma: float) -> None:
        """Values and log-probabilities are worked out now, for the whole batch at once."""
        batch = self._batch
        for column, ending in list(self._endings.items()):
            ending.outlived_rollout = True
            if not self._pays_late.get(column // len(self.places), True):
                self._closed_early[column] = ending
                self._close_episode(column)  # With its own rollout, so that traces run through it.
        shown = [
            c for c, live in enumerate(self.live) if live and not (self._waiting[c] or self.stand_ins[c])
        ]
        self._record(np.array(shown, int), acted=False)
        for t, column in np.argwhere(~np.isfinite(batch.features).all(2))[:1]:
            raise self.fault(batch, t, column)
        if not self._for_replay:
            batch.log_probs[:], batch.values[:] = self.runner.predict(batch)
            batch.outputs[:] = (
                self.runner.arguments(batch).arrays["predicted_outputs"].reshape(batch.outputs.shape)
            )
            if self._critic is not self.runner:
                batch.values[:] = self._critic.predict(batch)[1]
            self._value_finals()
        cut_before_gaps(batch)
        self._totals.follow(batch, gamma)

    def _close_step(self, column: int, reward: float) -> int:
        t = self._times[column]
        self._batch.rewards[t, column], self._batch.valid[t, column] = reward, True
        self._times[column], self._waiting[column] = t + 1, False
        return t

    def _close_episode(self, column: int) -> None:
        batch, ending = self._batch, self._endings.pop(column)
        if ending.outlived_rollout:
            self._pays_late.setdefault(column // len(self.places), False)
        t = self._close_step(column, ending.reward)
        batch.starts[t + 1, column] = True
        if ending.final is None:
            batch.terminated[t, column] = True
            if self._for_replay:  # It reads a successor even there.
                batch.block["final_masks"][t, column] = True
            return
        batch.truncated[t, column] = True
        for name in OBSERVED:
            batch.block[f"final_{name}"][batch.slot_of(t), column] = ending.final[name]
        if not self._for_replay:
            self._unvalued.append((t, column, ending.final))

    def _record(self, columns: np.ndarray, acted: bool) -> None:
        times = np.array(self._times)[columns]
        for name in (*_SEEN, "starts"):
            if (array := self._batch.block[name]).size:
                array[times, columns] = self.now.block[name][0, columns]
        if acted:
            self._batch.actions[times, columns] = self.chosen[columns]

    def _final(self, column: int, sight: Sight, reward: float) -> _Final:
        """Read the observation at a time limit, and leave the seat's last decision as it was."""
        if sight.observation is None:
            raise Malformed("an agent was truncated without an observation, from which its future is valued")
        rows = {name: self.now.block[name][0, column] for name in _SEEN}
        decision = {name: row.copy() for name, row in rows.items()}
        self._write(column, sight, reward, first=False)
        if not np.isfinite(rows["features"]).all():
            raise self.fault(self.now, 0, column)
        legal = legal_options(self._interface.actions, sight) if self._interface.masks else None
        rows["masks"][:] = legal if legal is not None and legal.any() else True
        final = {name: row.copy() for name, row in rows.items()}
        for name, row in rows.items():
            row[:] = decision[name]
        self._state_of = None
        return final

    def _value_finals(self) -> None:
        while self._unvalued:
            some, self._unvalued = self._unvalued[: self.columns], self._unvalued[self.columns :]
            times, columns, finals = zip(*some, strict=True)
            # The row is filled up with repeats, so that the user's module sees only real observations.
            picks = np.arange(self.columns) % len(some)
            for name in _SEEN:
                self._room.block[name][0] = np.array([final[name] for final in finals])[picks]
            self._batch.final_values[times, columns] = self._critic.value(self._room, 0)[: len(some)]
