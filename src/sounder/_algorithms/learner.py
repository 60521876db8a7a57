"""What an algorithm's update works with."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sounder import returns
from sounder._agent.runner import Runner
from sounder._agent.time_limits import TimeLimits
from sounder._algorithms import centring
from sounder._algorithms.objectives import Objectives
from sounder._config.schedules import Progress, Schedule, value_at
from sounder._data.batch import Batch
from sounder._data.metrics import KL, RATIO_ERROR, SAMPLE_COUNT, Metrics
from sounder._models.loss import Loss
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._algorithms.base import Algorithm


class Prediction(NamedTuple):
    """Of the batch's actions, `[time, env]`, and of its observations, `[time + 1, env]`."""

    log_probs: np.ndarray
    values: np.ndarray


def sequences(batch: Batch, minibatch: int) -> tuple[np.ndarray, int]:
    """The first rows and the length of the pieces that a batch is shuffled in.

    Without memory they are single valid steps. With it they are whole rollouts, or else the shortest equal
    parts of one that fill a minibatch.
    """
    if not batch.states.size:
        return np.flatnonzero(batch.valid[:-1]), 1
    length = next(n for n in range(min(minibatch, batch.steps), batch.steps + 1) if batch.steps % n == 0)
    return batch.rows[:-1:length].ravel(), length


def minibatch_count(rows: np.ndarray, length: int, minibatch: int) -> int:
    return max(1, min(len(rows), math.ceil(len(rows) * length / minibatch)))


def edges(rows: np.ndarray, parts: int) -> np.ndarray:
    """Where to cut `rows` into near-equal parts, both ends included."""
    return np.arange(parts + 1) * len(rows) // parts


class Learner:
    """Computes gradients and applies them, wherever the scheme keeps the weights."""

    def __init__(
        self,
        algorithm: "Algorithm",
        runner: Runner,
        extra_loss: Callable[[Any], Any] | None,
        state: dict[str, float],
        metrics: Metrics,
        seed: int,
        clip_rewards: bool,
    ) -> None:
        self._algorithm, self._runner, self._state, self._metrics = algorithm, runner, state, metrics
        self._objectives, self._time_limits = Objectives(runner, extra_loss, metrics.log), TimeLimits(runner)
        self._rng, self._clip_rewards = np.random.default_rng(seed), clip_rewards
        self._progress, self._rate, self._first_step = Progress(0, 0.0), 0.0, False
        self._gamma = algorithm.gamma

    @property
    def state(self) -> dict[str, float]:
        """Floats that last from one update to the next, and are saved in checkpoints."""
        return self._state

    @state.setter
    def state(self, floats: dict[str, float]) -> None:
        floats = dict(floats)
        self._state.clear()
        self._state.update(floats)

    def now(self, schedule: Schedule) -> float:
        """The current value of a setting that may be a schedule."""
        return value_at(schedule, self._progress)

    def log(self, name: str, value: float) -> None:
        """Add a number to the run's metrics, averaged over each row's interval."""
        self._metrics.log(name, float(value))

    def predict(self, batch: Batch) -> Prediction:
        """What the current weights make of the batch."""
        log_probs, values = self._runner.predict(batch)
        batch.latest_final_values = self._time_limits.final_values(batch, values)
        return Prediction(log_probs, values)

    def estimate(
        self, batch: Batch, gae_lambda: float, normalize: bool, values: np.ndarray | None = None
    ) -> None:
        """Set the batch's advantages and returns by GAE, from `values` or those recorded while acting."""
        values = batch.values if values is None else values
        advantages = returns.gae(
            batch.scaled_rewards,
            values[:-1],
            batch.next_values(values),
            batch.terminated,
            batch.truncated,
            gamma=self._gamma,
            gae_lambda=gae_lambda,
        )
        batch.set_targets(advantages, advantages + values[:-1], normalize)

    def step(self, batch: Batch, loss: Loss) -> None:
        """One optimizer step on the whole batch."""
        rows, length = sequences(batch, batch.steps)
        self._descend(batch, loss, rows, np.array([0, len(rows)]), length)

    def epoch(self, batch: Batch, loss: Loss, minibatch: int, repeats: int = 1) -> float:
        """Use every step once a repeat, in shuffled minibatches of near-equal size. Returns their mean KL."""
        if repeats < 1:
            raise ConfigError(f"repeats must be at least 1, not {repeats}.")
        losses = self._metrics.losses
        kl, samples = losses[KL], losses[SAMPLE_COUNT]
        self._epochs(batch, loss, minibatch, repeats)
        return float((losses[KL] - kl) / max(losses[SAMPLE_COUNT] - samples, 1))

    def _learn(self, batch: Batch, progress: Progress, on_policy: bool) -> None:
        """`on_policy` says that the present weights collected the batch, so that the first ratio must be 1."""
        rewards = batch.rewards.clip(-1, 1) if self._clip_rewards else batch.rewards
        self._gamma = self._algorithm._discount(self._state, batch, progress)
        if self._algorithm.limit_horizon or self._algorithm.grow_horizon:
            self.log("gamma", self._gamma)
        if self._algorithm.center_rewards:
            centring.follow_offset(self._state, batch, rewards, self._gamma, progress.steps)
        if offset := self._state.get(centring.OFFSET):
            rewards = centring.centred(rewards, batch.terminated, self._gamma, offset)
        np.multiply(rewards, self._runner.scaling.reward, out=batch.scaled_rewards)
        batch.latest_final_values = batch.final_values
        self._progress, self._first_step = progress, on_policy
        self._runner.recheck()
        self._rate = self.now(self._algorithm.lr)
        self._algorithm.update(self, batch)
        self.log("lr", self._rate)

    def _epochs(self, batch: Batch, loss: Loss, minibatch: int, repeats: int) -> None:
        rows, length = sequences(batch, minibatch)
        parts = repeats * minibatch_count(rows, length, minibatch)
        rows = np.concatenate([self._rng.permutation(rows) for _ in range(repeats)])
        self._descend(batch, loss, rows, edges(rows, parts), length)

    def _descend(self, batch: Batch, loss: Loss, rows: np.ndarray, cuts: np.ndarray, length: int) -> None:
        objective = self._objectives.of(loss, batch)
        arguments = self._runner.arguments(batch)
        sums = self._metrics.losses
        if self._first_step:
            before = sums.copy()
            self._runner.engine.train(objective, arguments, rows, cuts[:2], length, sums, self._rate)
            self._check_first_ratio(loss, before)
            cuts = cuts[1:]
        if len(cuts) > 1:
            self._runner.engine.train(objective, arguments, rows, cuts, length, sums, self._rate)

    def _check_first_ratio(self, loss: Loss, sums_before: np.ndarray) -> None:
        added = (self._metrics.losses - sums_before).tolist()
        if added[SAMPLE_COUNT]:
            self._first_step = False
            if loss.policy is not None:
                self.log("first_ratio_error", added[RATIO_ERROR] / added[SAMPLE_COUNT])
