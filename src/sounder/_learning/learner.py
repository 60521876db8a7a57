"""The one learner: it minimises an algorithm's losses on rollouts, on replayed steps, or on demonstrations."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from sounder._agent.runner import Runner
from sounder._agent.time_limits import TimeLimits
from sounder._compiler.engines.optimizer import Optimizer, TargetUpdate
from sounder._compiler.objective import TARGET
from sounder._compiler.operations.elementwise import copy
from sounder._compiler.operations.rows import load
from sounder._config.measure import MULTIPLIER
from sounder._config.schedules import Progress, Schedule, value_at
from sounder._data import durations
from sounder._data.batch import Batch
from sounder._data.metrics import Metrics
from sounder._kernels.traces import trace
from sounder._learning import centring, commitments, horizon
from sounder._learning.base import Algorithm, declared_fields
from sounder._learning.declarations import COST_RETURNS, STORED_COSTS, Spaces
from sounder._learning.late_payoffs import LatePayoffs
from sounder._learning.multipliers import Multiplier
from sounder._learning.objectives import BuiltLoss, LossFunction, Objectives, Tables
from sounder._learning.policy import ActionDistribution
from sounder._learning.rollouts import edges, minibatch_count, rollout_tables, sequences
from sounder._learning.sources import Source
from sounder._learning.state import AlgorithmState
from sounder._models.heads import COST_VALUES, Head
from sounder.errors import ConfigError, _unknown

_RATIO_ERROR = "ratio_error"
"""What a loss logs under this name is checked at an update's first step, and is not otherwise reported."""

Descend = Callable[[range, np.ndarray], None]
"""Takes the steps of some minibatches, by their numbers, and adds to the sums."""


Estimator = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From `[time, env]` rewards, and the values before and after each step, to a critic's targets and advantages."""


class Prediction(NamedTuple):
    """The log probabilities of a batch's actions, `[time, env]`, and its values, `[time + 1, env]`."""

    log_probs: np.ndarray
    values: np.ndarray


class Epochs(NamedTuple):
    """So many passes over a rollout, each in `parts` minibatches."""

    loss: LossFunction
    keywords: dict[str, Any]
    minibatch: int
    parts: int
    repeats: int


class Shards(Protocol):
    """Workers that each compute gradients on their own columns of a rollout."""

    def deal(self, batch: Batch, epochs: Epochs, seed: int, built: BuiltLoss, rate: float) -> Descend: ...


class Learner:
    """What an algorithm's `update` works with. It applies gradients wherever the scheme keeps the weights.

    A `loss` is a `Loss`, or a function of `Steps` and of the `keywords` that are given beside it.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        runner: Runner,
        extra_loss: Callable[[Any], Any] | None,
        state: AlgorithmState,
        metrics: Metrics,
        seed: int,
        clip_rewards: bool,
        shards: Shards | None = None,
    ) -> None:
        self.spaces = Spaces.of(runner.network.architecture.interface)
        self._gamma = algorithm.gamma
        self._durations: np.ndarray | None = None
        self._reward_gap: float | None = None
        self._multipliers: list[Multiplier] = []
        self.lr = 0.0
        """The learning rate of this update. Setting it changes the steps that follow, until the update ends."""
        self.n_step: int | None = None
        """Setting it shortens the targets of replayed steps to so many rewards, until the update ends."""
        self._algorithm, self._runner, self._state, self._metrics = algorithm, runner, state, metrics
        self._fields = declared_fields(algorithm, runner.network.architecture)
        self._objectives = Objectives(runner, extra_loss, metrics.log, self._fields)
        self._rng, self._clip_rewards, self._shards = np.random.default_rng(seed), clip_rewards, shards
        self._time_limits, self._progress, self._first_step = TimeLimits(runner), Progress(0, 0.0), False
        if (target := algorithm.target_network()) and not target.every:
            optimizer = runner.engine.optimizer
            assert isinstance(optimizer, Optimizer)
            optimizer.configure(algorithm.optimizers(), TargetUpdate(state.vectors[TARGET], target.tau))

    @property
    def state(self) -> dict[str, float]:
        """Floats that last from one update to the next, and are saved in checkpoints."""
        return self._state.scalars

    @property
    def gamma(self) -> Any:
        """The discount of this update, after `limit_horizon` and `grow_horizon`. Assigning a number sets it.

        In a run with `duration` it reads as `[time, env]`, with the discount of each step of the update's batch.
        """
        return durations.discounts(
            self._gamma, self._durations, horizon.unit_of_time(self._algorithm, self.state)
        )

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        if np.ndim(gamma):
            raise ConfigError(
                "learner.gamma must be set to one number, which each step's duration then applies to."
            )
        self._gamma = gamma

    @property
    def reward_scale(self) -> float:
        """The factor from the environment's rewards to those that values are in. It changes between updates."""
        return float(self._runner.scaling.reward[0])

    def reward_gap(self, batch: Batch) -> float:
        """Return the usual number of steps from one reward to the next, in episodes that terminate."""
        if self._reward_gap is None:
            self._reward_gap = horizon.reward_gap(self.state, batch)
        return self._reward_gap

    def now(self, schedule: Schedule) -> float:
        """Return the current value of a setting that may be a schedule."""
        return value_at(schedule, self._progress)

    def log(self, name: str, value: float) -> None:
        """Add a number to the run's metrics, averaged over each row's interval."""
        self._metrics.log(name, float(value))

    # On a rollout.

    def predict(self, batch: Batch) -> Prediction:
        """Return what the current weights make of the batch."""
        log_probs, values = self._runner.predict(batch)
        batch.latest_final_values = self._time_limits.final_values(batch, values)
        return Prediction(log_probs, values)

    def head(self, batch: Batch, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return what a declared head gives for each step's observation, and for the one that the step led to."""
        heads = [
            each.name
            for each in self._runner.network.architecture.heads.extra
            if isinstance(each, Head) and each.on != "action"
        ]
        if name not in heads:
            raise _unknown("head", name, heads)
        values = self._runner.head(batch, name)
        following = values[1:].copy()
        following[batch.truncated] = self._time_limits.final_values(batch, values, name)[batch.truncated]
        return values[:-1], following

    def estimate(
        self, batch: Batch, gae_lambda: float, normalize: bool, values: np.ndarray | None = None
    ) -> None:
        """Set the batch's advantages and returns by GAE, from `values` or those recorded while acting."""
        values = batch.values if values is None else values
        if values.shape != batch.values.shape:
            raise ConfigError(f"values must have the shape {batch.values.shape}, not {values.shape}.")

        def gae(rewards: np.ndarray, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Do what `returns.gae` does without its checks, which cost a small batch more than the sum does."""
            before, after = np.ascontiguousarray(before, np.float32), np.ascontiguousarray(after, np.float32)
            advantages, unweighted = np.empty_like(before), before[:0]
            steps = rewards, before, after, batch.terminated, batch.truncated
            trace(
                *steps,
                np.full(before.shape, self.gamma, np.float64),
                gae_lambda,
                unweighted,
                unweighted,
                advantages,
            )
            return advantages + before, advantages

        returns, advantages = gae(batch.scaled_rewards, values[:-1], batch.next_values(values))
        batch.set_targets(self.less_costs(batch, advantages, gae), returns, normalize)

    @property
    def multipliers(self) -> list[float]:
        """The Lagrange multiplier of each limit."""
        return [each.value for each in self._multipliers]

    def less_costs(self, batch: Batch, advantages: np.ndarray, estimator: Estimator) -> np.ndarray:
        """Return the advantages of the Lagrangian, and set the targets of the costs' critics. `estimate` calls this.

        With no limits they are the `advantages` of the reward.
        """
        if not self._multipliers:
            return advantages
        before, after = (x.reshape(*batch.rewards.shape, -1) for x in self.head(batch, COST_VALUES))
        returns = batch[COST_RETURNS].reshape(before.shape)
        for k, multiplier in enumerate(self._multipliers):
            costs = multiplier.scaled(batch.costs[..., k], batch.terminated, self.gamma)
            returns[..., k], of_cost = estimator(costs, before[..., k], after[..., k])
            advantages = advantages - multiplier.weight * of_cost
        return advantages / (1 + sum(self.multipliers))

    def step(self, batch: Batch, loss: LossFunction, /, **keywords: Any) -> dict[str, float]:
        """Take one optimizer step on the whole batch. Return the means of what the loss logs."""
        return self._epochs(batch, loss, keywords, None, 1)

    def epoch(
        self, batch: Batch, loss: LossFunction, minibatch: int, repeats: int = 1, **keywords: Any
    ) -> float:
        """Use every step once a repeat, in shuffled minibatches. Return the mean of what the loss logs as "kl"."""
        if repeats < 1:
            raise ConfigError(f"repeats must be at least 1, not {repeats}.")
        return self._epochs(batch, loss, keywords, minibatch, repeats).get("kl", 0.0)

    # On replayed steps.

    def remember(self, batch: Batch) -> int:
        """Add a rollout, with its declared fields, to the replay buffer. Return the gradient steps that are now due."""
        return self._source.add(batch, self._progress)

    def replay(self, loss: LossFunction, count: int, /, **keywords: Any) -> dict[str, float]:
        """Take `count` optimizer steps, each on a new minibatch. Return the means of what the loss logs."""
        if count < 1:
            return {}
        source, engine = self._source, self._runner.engine
        n_step = source.n_step if self.n_step is None else self.n_step
        if n_step not in range(1, source.n_step + 1):
            raise ConfigError(
                f"learner.n_step must be from 1 to the setting's {source.n_step}, not {n_step!r}."
            )
        tables = source.tables(self._runner, self._state.vectors)
        built = self._objectives.of(loss, keywords, tables)
        sums = built.new_sums()
        for rows, cuts, length in source.minibatches(count, self._rng, self._gamma, int(n_step)):
            engine.train(built.objective, tables.arguments, rows, cuts, length, sums, self.lr)
        return self._report(source.in_reward_units(built.means(sums)), sums)

    # For an algorithm that moves the weights itself.

    @property
    def weights(self) -> np.ndarray:
        """A copy of the flat vector of all parameters. Assigning to it sets them."""
        return self._runner.engine.weights.copy()

    @weights.setter
    def weights(self, weights: np.ndarray) -> None:
        self._runner.engine.assign(weights)

    def measure(self, batch: Batch, loss: LossFunction, /, **keywords: Any) -> dict[str, float]:
        """Return the means of what the loss logs on the whole batch, and its own as "loss"."""
        return self._measure(batch, loss, keywords, trains=False)

    def gradient(
        self, batch: Batch, loss: LossFunction, /, **keywords: Any
    ) -> tuple[np.ndarray, dict[str, float]]:
        """Return the gradient of the loss on the whole batch, laid out as `weights` is, and what `measure` gives."""
        means = self._measure(batch, loss, keywords, trains=True)
        return self._runner.engine.gradient.copy(), means

    def fisher(self, batch: Batch) -> Callable[[np.ndarray], np.ndarray]:
        """Return the product of a vector with the policy's Fisher matrix, at the weights that collected the batch."""
        runner, architecture = self._runner, self._runner.network.architecture
        outputs = copy(
            runner.graph.outputs["outputs"]
        )  # So that the KL depends on the network through one value.
        new, old = (ActionDistribution(architecture, x) for x in (outputs, load("outputs", outputs.width)))
        steps = runner.arguments(batch), *sequences(batch, batch.steps)
        return runner.engine.curvature(new.kl_from(old).value, outputs, "policy", *steps)

    def _learn(self, batch: Batch, progress: Progress, on_policy: bool) -> None:
        """Make one update. `on_policy` says that the present weights collected the batch."""
        algorithm, state = self._algorithm, self.state
        rewards = batch.rewards.clip(-1, 1) if self._clip_rewards else batch.rewards
        self._reward_gap, self._durations = None, batch.durations
        if self._durations is not None:
            horizon.follow_durations(state, batch, self._durations)
            self.log(horizon.MEAN_DURATION, state[horizon.MEAN_DURATION])
        if horizon.is_kept_short(algorithm, state) and self._late_payoffs.shown_by(batch):
            state[horizon.PAYS_LATE] = 1.0
        self._gamma = horizon.discount(algorithm, state, batch, progress, self.reward_gap)
        if source := self._state.source:
            self._gamma = source.discount(self._gamma)
        state[horizon.LATEST] = float(self._gamma)
        if algorithm.limit_horizon or algorithm.grow_horizon:
            self.log("gamma", self._gamma)
        if commitments.INPUT in state and horizon.is_kept_short(algorithm, state):
            self.log(commitments.INPUT, state[commitments.INPUT])
            self.log("short_horizon", 1 / (1 - self._of_a_mean_step(self._gamma)))
        if algorithm.center_rewards:
            centring.follow_offset(state, batch, rewards, self._of_a_mean_step(self._gamma), progress.steps)
        if offset := state.get(centring.OFFSET):
            rewards = centring.centred(rewards, batch.terminated, self.gamma, offset)
        np.multiply(rewards, self._runner.scaling.reward, out=batch.scaled_rewards)
        batch.latest_final_values = batch.final_values
        batch.clear_fields(self._fields)
        if self.spaces.limits:
            self._follow_costs(batch, progress)
        self._progress, self._first_step = progress, on_policy
        self._runner.recheck()
        self.lr, self.n_step = self.now(algorithm.lr), None
        algorithm.update(self, batch)
        self.log("lr", self.lr)

    def _follow_costs(self, batch: Batch, progress: Progress) -> None:
        self._multipliers = Multiplier.of(self.state, batch.interface.limits)
        for k, multiplier in enumerate(self._multipliers):
            multiplier.follow(batch, k, self._of_a_mean_step(self._gamma), progress)
            multiplier.save(self.state)
            self.log(MULTIPLIER + multiplier.name, multiplier.value)
        if (stored := batch.fields.get(STORED_COSTS)) is not None:
            stored[..., :-1], stored[..., -1] = batch.costs[..., : self.spaces.limits], 1

    @cached_property
    def _late_payoffs(self) -> LatePayoffs:
        return LatePayoffs(
            self._algorithm.horizon_of_even_rewards, self._of_a_mean_step(self._algorithm.gamma), self.state
        )

    def _of_a_mean_step(self, gamma: float) -> float:
        return gamma ** horizon.units_in_a_step(self._algorithm, self.state)

    @property
    def _source(self) -> Source:
        if self._state.source is None:
            name = type(self._algorithm).__name__
            raise ConfigError(
                f"{name} has no replay buffer. Make it a subclass of sounder.learning.OffPolicy."
            )
        return self._state.source

    def _tables(self, batch: Batch) -> Tables:
        return rollout_tables(self._runner, batch, self._state.vectors)

    def _epochs(
        self, batch: Batch, loss: LossFunction, keywords: dict[str, Any], minibatch: int | None, repeats: int
    ) -> dict[str, float]:
        """Take the steps of some epochs or, with no `minibatch`, one step on the batch as it lies."""
        tables = self._tables(batch)
        built = self._objectives.of(loss, keywords, tables)
        rows, length = sequences(batch, minibatch or batch.steps)
        parts = minibatch_count(rows, length, minibatch) if minibatch else 1
        if self._shards:
            epochs = Epochs(loss, keywords, minibatch or batch.steps, parts, repeats)
            descend = self._shards.deal(batch, epochs, int(self._rng.integers(2**52)), built, self.lr)
        else:
            if minibatch:
                rows = np.concatenate([self._rng.permutation(rows) for _ in range(repeats)])
            cuts, train = edges(rows, repeats * parts), self._runner.engine.train

            def descend(some: range, sums: np.ndarray) -> None:
                own = cuts[some.start : some.stop + 1]
                train(built.objective, tables.arguments, rows, own, length, sums, self.lr)

        sums, rest = built.new_sums(), range(repeats * parts)
        while rest and self._first_step and _RATIO_ERROR in built.names and not sums[0]:
            descend(rest[:1], sums)
            rest = rest[1:]
        if sums[0]:  # The weights that collected the batch took this step, so its ratio must be 1.
            self.log("first_ratio_error", built.means(sums)[_RATIO_ERROR])
        self._first_step = False
        if rest:
            descend(rest, sums)
        return self._report(built.means(sums), sums)

    def _measure(
        self, batch: Batch, loss: LossFunction, keywords: dict[str, Any], trains: bool
    ) -> dict[str, float]:
        tables = self._tables(batch)
        built = self._objectives.of(loss, keywords, tables, trains, logs=False)
        sums, steps = built.new_sums(), sequences(batch, batch.steps)
        count = self._runner.engine.differentiate(built.objective, tables.arguments, *steps, sums)
        return built.means(sums) | {"loss": float(sums[1]) / max(count, 1)}

    def _report(self, means: dict[str, float], sums: np.ndarray) -> dict[str, float]:
        samples = float(sums[0])
        for name, mean in means.items():
            if name != _RATIO_ERROR:
                self._metrics.log(name, mean, samples)
        return means
