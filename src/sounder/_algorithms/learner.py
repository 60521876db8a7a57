"""What an algorithm's update works with."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sounder import returns
from sounder._config.schedules import Progress, Schedule, value_at
from sounder._data.batch import Batch, flat
from sounder._data.metrics import Metrics
from sounder._kernels.distributions import score
from sounder._kernels.records import KL, RATIO_ERROR, SAMPLE_COUNT
from sounder._models.network import Network
from sounder._models.optimizer import Applies
from sounder._networks.loss import Loss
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
    if not batch.architecture.state:
        return np.flatnonzero(batch.valid[:-1]), 1
    length = next(n for n in range(min(minibatch, batch.steps), batch.steps + 1) if batch.steps % n == 0)
    return batch.rows[:-1:length].ravel(), length


def minibatch_count(rows: np.ndarray, length: int, minibatch: int) -> int:
    return max(1, min(len(rows), math.ceil(len(rows) * length / minibatch)))


def edges(rows: np.ndarray, parts: int) -> np.ndarray:
    """Where to cut `rows` into near-equal parts, both ends included."""
    return np.arange(parts + 1) * len(rows) // parts


class Learner:
    """Computes gradients and applies them, wherever the scheme keeps the weights.

    `state` is a dict of floats that lasts from one update to the next, and is saved in checkpoints.
    """

    def __init__(
        self,
        algorithm: "Algorithm",
        network: Network,
        optimizer: Applies,
        metrics: Metrics,
        seed: int,
        clip_rewards: bool,
    ) -> None:
        self.state: dict[str, float] = {}
        self._algorithm, self._network, self._optimizer, self._metrics = (
            algorithm,
            network,
            optimizer,
            metrics,
        )
        self._rng, self._clip_rewards = np.random.default_rng(seed), clip_rewards
        self._progress, self._rate, self._first_step = Progress(0, 0.0), 0.0, False
        network.log = self.log

    def now(self, schedule: Schedule) -> float:
        """The current value of a setting that may be a schedule."""
        return value_at(schedule, self._progress)

    def log(self, name: str, value: float) -> None:
        """Add a number to the run's metrics, averaged over each row's interval."""
        self._metrics.log(name, float(value))

    def predict(self, batch: Batch) -> Prediction:
        """What the current weights make of the batch."""
        outputs, values = np.empty_like(batch.outputs), np.empty_like(batch.values)
        rows, length = (
            (batch.rows[0], batch.steps + 1) if batch.architecture.state else (batch.rows.ravel(), 1)
        )
        self._network.predict(batch, rows, length, flat(outputs), flat(values))
        log_probs, samples = np.empty_like(batch.log_probs), batch.samples
        score(flat(outputs), samples.masks, samples.sizes, samples.actions, flat(log_probs))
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
            gamma=self._algorithm.gamma,
            gae_lambda=gae_lambda,
        )
        batch.set_targets(advantages, advantages + values[:-1], normalize)

    def step(self, batch: Batch, loss: Loss) -> None:
        """One optimizer step on the whole batch."""
        self._descend(batch, loss, *sequences(batch, batch.steps))

    def epoch(self, batch: Batch, loss: Loss, minibatch: int, repeats: int = 1) -> float:
        """Use every step once a repeat, in shuffled minibatches of near-equal size. Returns their mean KL."""
        if repeats < 1:
            raise ConfigError(f"repeats must be at least 1, not {repeats}.")
        losses = self._metrics.losses
        kl, samples = losses[KL], losses[SAMPLE_COUNT]
        self._epochs(batch, loss, minibatch, repeats)
        return float((losses[KL] - kl) / max(losses[SAMPLE_COUNT] - samples, 1))

    def _learn(self, batch: Batch, progress: Progress) -> None:
        rewards = batch.rewards.clip(-1, 1) if self._clip_rewards else batch.rewards
        np.multiply(rewards, self._network.scaling.reward, out=batch.scaled_rewards)
        self._progress, self._first_step = progress, self._algorithm.scheme in ("synchronous", "distributed")
        self._rate = self.now(self._algorithm.lr)
        self._algorithm.update(self, batch)

    def _epochs(self, batch: Batch, loss: Loss, minibatch: int, repeats: int) -> None:
        rows, length = sequences(batch, minibatch)
        parts = repeats * minibatch_count(rows, length, minibatch)
        rows = np.concatenate([self._rng.permutation(rows) for _ in range(repeats)])
        cuts = edges(rows, parts)
        if self._first_step:
            self._descend(batch, loss, rows[: cuts[1]], length)
            cuts = cuts[1:]
        self._network.train(
            batch, loss, rows, cuts, length, self._metrics.losses, self._optimizer, self._rate
        )

    def _descend(self, batch: Batch, loss: Loss, rows: np.ndarray, length: int) -> None:
        before = self._metrics.losses[RATIO_ERROR] if self._first_step else 0.0
        if count := self._network.differentiate(batch, loss, rows, length, self._metrics.losses):
            self._apply(loss, count, before)

    def _apply(self, loss: Loss, samples: int, ratio_error_before: float) -> None:
        if self._first_step and loss.policy is not None:
            self.log("first_ratio_error", (self._metrics.losses[RATIO_ERROR] - ratio_error_before) / samples)
        self._first_step = False
        self._optimizer.apply(self._network.gradient, self._rate)
