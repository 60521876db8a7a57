"""Runners that also write what their agents do into a batch, as ordinary trajectories with values and totals."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from sounder._agent.runner import Runner
from sounder._data import durations
from sounder._data.batch import OBSERVED, Batch
from sounder._data.metrics import AGENT_EPISODES, Metrics
from sounder._envs.base import TRUNCATED, Envs
from sounder._envs.costs import duration_problem, settle_durations
from sounder._envs.games import Games
from sounder._kernels.statistics import follow_episodes
from sounder._rollout.runners import DECISION, PolicyRunner, TurnRunner
from sounder._rollout.selectors import LATEST, PolicySelector
from sounder.errors import EnvError


class TrajectoryBuilder(PolicyRunner, ABC):
    """A builder fills batches, each beginning where the last one ended.

    `critic` values the observations to bootstrap from. `for_replay` keeps the last observation of every episode,
    however it ended, and scores no actions.
    """

    learning = True
    selector: PolicySelector

    def __init__(self, envs: Envs, selector: PolicySelector, critic: Runner, for_replay: bool) -> None:
        super().__init__(envs, selector)
        self.critic, self.for_replay = critic, for_replay
        self._totals = np.zeros((1 + len(selector.interface.costs), self.columns, 5))
        self._time = np.zeros((2, self.columns))

    def open(self, batch: Batch, epsilon: float) -> None:
        """Begin to fill this batch."""
        self.selector.epsilon = epsilon
        self.selector.runner.recheck()
        self.critic.recheck()

    @abstractmethod
    def close(self, gamma: float, relative_gamma: bool, metrics: Metrics) -> None:
        """Complete the batch with its values, log-probabilities and totals."""

    def _discounts(self, batch: Batch, gamma: float, relative_gamma: bool) -> float | np.ndarray:
        """Return each step's discount, once its duration is known to be sound.

        A relative gamma goes by each column's own mean, so that it does not matter how environments are split.
        """
        if (taken := batch.durations) is None:
            return gamma
        steps = taken, batch.valid[:-1], batch.terminated
        for t, column in settle_durations(*steps)[:1]:
            raise self._fault(column, duration_problem(str(batch.interface.duration), taken[t, column]))
        self._time += durations.sums(*steps)
        return durations.discounts(gamma, taken, durations.mean_of(self._time) if relative_gamma else 1.0)

    def _fault(self, column: int, problem: str) -> EnvError:
        n, seat = divmod(column, len(self.places))
        return self.envs.fault(n, problem, agent=self.places[seat])

    def _follow_episodes(self, batch: Batch, gamma: float, relative_gamma: bool) -> bool:
        """Fill the batch's discounted sums and its episodes' totals. Return whether every reward was finite."""
        discounts = np.full(batch.rewards.shape, self._discounts(batch, gamma, relative_gamma), np.float64)
        steps = batch.starts, batch.valid, discounts, self._clip
        totals = (
            batch.discounted,
            batch.episode_returns,
            batch.episode_discounted_returns,
            batch.episode_lengths,
        )
        for k, name in enumerate(batch.interface.costs):  # They borrow the arrays that the rewards fill last.
            costs = np.where(batch.valid[:-1], batch.costs[..., k], 0)
            if not follow_episodes(costs, *steps, self._totals[1 + k], *totals):
                t, column = np.argwhere(~np.isfinite(costs))[0]
                raise self._fault(column, f"a recent {name!r} is {costs[t, column]}.")
            batch.costs[..., k], batch.episode_costs[..., k] = costs, batch.episode_returns
        return follow_episodes(batch.rewards, *steps, self._totals[0], *totals)


class StepBuilder(TrajectoryBuilder):
    """A builder for an agent that acts at every step. Its environments write straight into the batch."""

    def open(self, batch: Batch, epsilon: float) -> None:
        super().open(batch, epsilon)
        batch.continue_from(self.rollout)
        self.rollout, batch.keeps_every_final = batch, self.for_replay

    def close(self, gamma: float, relative_gamma: bool, metrics: Metrics) -> None:
        batch, envs = self.rollout, self.envs
        self.require_finite(batch, batch.steps)
        if not self.for_replay:
            self.critic.value(batch, batch.steps)
            self.selector.runner.score(batch)
        if not self._follow_episodes(batch, gamma, relative_gamma):
            t, n = np.argwhere(~np.isfinite(batch.rewards))[0]
            raise envs.fault(n, f"the reward is {batch.rewards[t, n]}.", envs.steps - batch.steps + t + 1)
        if envs.failures:
            _cut_before_gaps(batch)
        batch.moves[0, 0] = np.count_nonzero(batch.valid[:-1])
        metrics.totals[AGENT_EPISODES] += np.count_nonzero(batch.episode_lengths)

    def _end_episodes(self, t: int, outcome: int) -> None:
        batch = self.rollout
        self.require_finite(batch, t + 1)
        if self.for_replay:
            batch.keep_finals(t, batch.truncated[t] | batch.terminated[t])
        elif outcome == TRUNCATED:
            batch.final_values[t] = self.critic.value(batch, t + 1)
            batch.keep_finals(t, batch.truncated[t])


_Final = dict[str, np.ndarray]
"""The rows of the observation at a time limit, and the memory that goes with it."""


@dataclass
class _Ending:
    """An agent's last step, which stays open for what it may yet be paid. It has a `final` unless it terminated."""

    reward: float
    final: _Final | None
    outlived_rollout: bool = False


class TurnBuilder(TrajectoryBuilder, TurnRunner):
    """A builder for agents that fill their columns at their own pace. The rest of a column is not `valid`.

    A step whose result has not come when the rollout ends opens the next one. So does the last step of an agent that
    has left, unless its game has been seen to leave such an agent unpaid, and never to pay one. Nothing is recorded of
    a column that an earlier version plays.
    """

    def __init__(self, games: Games, selector: PolicySelector, critic: Runner, for_replay: bool) -> None:
        super().__init__(games, selector, critic, for_replay)
        if identity := selector.interface.observations.identity:
            one_hot = np.tile(np.eye(len(self.places)), (len(games.games), 1))
            self.rollout.features[:, :, identity.columns] = one_hot
        self._times = np.zeros(self.columns, np.int64)
        self._recorded = np.ones(self.columns, bool)
        self._costs = np.zeros_like(self.rollout.costs[0])
        """The costs of each agent's step that is still open."""
        self._live = np.zeros(self.columns, bool)
        """Whether an agent is in the middle of an episode."""
        self._waiting = np.zeros(self.columns, bool)
        """Whether it has acted, and not yet seen the result."""
        self._endings: dict[int, _Ending] = {}
        self._closed_early: dict[int, _Ending] = {}
        """The endings that went with an earlier rollout, although their games go on."""
        self._pays_late: dict[int, bool] = {}
        """Whether a game pays agents after they have left, once that has been seen."""
        self._unvalued: list[tuple[int, int, _Final]] = []
        """The time and column of each of this rollout's time limits. A batch may have room for only some."""
        self._finals = selector.blank_batch(1, self.columns)

    def stand_in(self, column: int, version: int) -> None:
        """Have an earlier version play this column's next episode or, with `LATEST`, the policy itself."""
        self._recorded[column], self.selector.versions[column] = version == LATEST, version

    def full_games(self) -> np.ndarray:
        """Return whether, in each game, an agent is due for which the batch has no more room."""
        full = self.due & self._recorded & (self._times == self._batch.steps)
        return full.reshape(-1, len(self.places)).any(1)

    def open(self, batch: Batch, epsilon: float) -> None:
        super().open(batch, epsilon)
        self._batch, self._times[:], self._moves_before = batch, 0, self.envs.moves
        batch.valid[:] = batch.starts[:] = batch.terminated[:] = batch.truncated[:] = False
        batch.starts[0], batch.masks[:], batch.rewards[:], batch.costs[:] = True, True, 0, 0
        if len(waiting := np.flatnonzero(self._waiting)):
            if not self.selector.searches:
                self.selector.runner.think(self.rollout, waiting)  # By the new weights, as the learner will.
            self._record_steps(waiting)

    def act(self, t: int) -> None:
        super().act(t)
        if len(columns := (self.rollout.valid[0] & self._recorded).nonzero()[0]):
            self._record_steps(columns)

    def observe(self, t: int, outcome: int) -> None:
        super().observe(t, outcome)
        now = self.rollout
        rewards, shown = now.rewards[0], now.valid[1]
        for column in np.greater(rewards != 0, self._live).nonzero()[0].tolist():
            self._pay_late(column, rewards.item(column))
        if now.costs.size:
            columns = (self._waiting & (shown | now.terminated[0] | now.truncated[0])).nonzero()[0]
            self._costs[columns] = now.costs[0, columns]
        for column in (now.terminated[0] | now.truncated[0]).nonzero()[0].tolist():
            self._live[column] = False
            if self._waiting[column]:
                final = self._final(column) if now.truncated[0, column] else None
                self._endings[column] = _Ending(rewards.item(column), final)
        for column in [column for column in (*self._endings, *self._closed_early) if shown[column]]:
            self._settle(column)
        if len(columns := (shown & self._waiting).nonzero()[0]):
            self._close_steps(columns, rewards[columns])
        self._live |= shown

    def restart(self, t: int) -> None:
        batch, count = self._batch, len(self.places)
        for column in (n * count + k for n in self.envs.ended for k in range(count)):
            self._settle(column)
            self._live[column] = False
            if self._waiting[column]:  # Its game raised, so nothing is learnt from this step.
                last = self._close_steps(column, 0.0)
                batch.valid[last, column], batch.starts[last + 1, column] = False, True
        super().restart(t)

    def close(self, gamma: float, relative_gamma: bool, metrics: Metrics) -> None:
        batch, runner = self._batch, self.selector.runner
        for column, ending in list(self._endings.items()):
            ending.outlived_rollout = True
            if not self._pays_late.get(column // len(self.places), True):
                self._close_episode(column)  # With its own rollout, so that traces run through it.
                self._closed_early[column] = ending
        self._record(np.flatnonzero(self.due & self._recorded), row=1)
        for t, column in np.argwhere(~np.isfinite(batch.features).all(2))[:1]:
            raise self.cannot_act(batch, t, column)
        if self.selector.searches and not self.for_replay:
            unsearched = ~batch.valid
            batch.values[unsearched] = self.critic.predict(batch)[1][unsearched]
            runner.score(batch)
            self._value_finals()
        elif not self.for_replay:
            batch.log_probs[:], batch.values[:] = runner.predict(batch)
            batch.outputs[:] = (
                runner.arguments(batch).arrays["predicted_outputs"].reshape(batch.outputs.shape)
            )
            if self.critic is not runner:
                batch.values[:] = self.critic.predict(batch)[1]
            self._value_finals()
        _cut_before_gaps(batch)
        self._follow_episodes(batch, gamma, relative_gamma)
        batch.moves[0, 0] = self.envs.moves - self._moves_before

    def _record(self, columns: np.ndarray, row: int) -> np.ndarray:
        """Copy these agents' decisions into the batch, and return their times there."""
        times = self._times[columns]
        for name in DECISION:
            if (array := self._batch.block[name]).size:
                array[times, columns] = self.rollout.block[name][row, columns]
        return times

    def _record_steps(self, columns: np.ndarray) -> None:
        batch, now, times = self._batch, self.rollout, self._record(columns, row=0)
        batch.actions[times, columns] = self.chosen[columns]
        if self.selector.searches:
            batch.outputs[times, columns], batch.values[times, columns] = (
                now.outputs[0, columns],
                now.values[0, columns],
            )
        self._waiting[columns] = True

    def _close_steps(self, columns: int | np.ndarray, rewards: float | np.ndarray) -> np.ndarray:
        times = self._times[columns]
        self._batch.rewards[times, columns], self._batch.valid[times, columns] = rewards, True
        if self._costs.size:
            self._batch.costs[times, columns], self._costs[columns] = self._costs[columns], 0
        self._times[columns], self._waiting[columns] = times + 1, False
        return times

    def _pay_late(self, column: int, reward: float) -> None:
        self._pays_late[column // len(self.places)] = True
        if column in self._closed_early:  # This step is learnt from again, so that the payment is not lost.
            self._endings[column] = self._closed_early.pop(column)
            self.rollout.starts[0, column] = True
            self._record_steps(np.array([column]))
        if ending := self._endings.get(column):
            ending.reward += reward

    def _settle(self, column: int) -> None:
        """Close the last step of an agent that has left, since it can be paid no more for it."""
        self._closed_early.pop(column, None)
        if column in self._endings:
            self._close_episode(column)

    def _close_episode(self, column: int) -> None:
        batch, ending = self._batch, self._endings.pop(column)
        if ending.outlived_rollout:
            self._pays_late.setdefault(column // len(self.places), False)
        t = int(self._close_steps(column, ending.reward))
        batch.starts[t + 1, column] = True
        if ending.final is None:
            batch.terminated[t, column] = True
            if self.for_replay:  # It reads a successor even there.
                batch.block["final_masks"][t, column] = True
            return
        batch.truncated[t, column] = True
        for name in OBSERVED:
            batch.block[f"final_{name}"][batch.slot_of(t), column] = ending.final[name]
        if not self.for_replay:
            self._unvalued.append((t, column, ending.final))

    def _final(self, column: int) -> _Final:
        if not np.isfinite(self.rollout.features[1, column]).all():
            raise self.cannot_act(self.rollout, 1, column)
        return {name: self.rollout.block[name][1, column].copy() for name in DECISION}

    def _value_finals(self) -> None:
        while self._unvalued:
            some, self._unvalued = self._unvalued[: self.columns], self._unvalued[self.columns :]
            times, columns, finals = zip(*some, strict=True)
            # The row is filled up with repeats, so that the user's module sees only real observations.
            picks = np.arange(self.columns) % len(some)
            for name in DECISION:
                self._finals.block[name][0] = np.array([final[name] for final in finals])[picks]
            self._batch.final_values[times, columns] = self.critic.value(self._finals, 0)[: len(some)]


def _cut_before_gaps(batch: Batch) -> None:
    """Where an episode's next step is missing, as when an environment raised, the step before is like a time limit."""
    cut = batch.valid[:-2] & ~batch.valid[1:-1] & ~batch.starts[1:-1]
    batch.truncated[:-1] |= cut
    np.copyto(batch.final_values[:-1], batch.values[1:-1], where=cut)
