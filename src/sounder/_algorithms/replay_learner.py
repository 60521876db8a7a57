"""Gradient steps on replayed steps, as many as the steps collected call for."""

import math

import numpy as np

from sounder._agent.runner import Runner
from sounder._algorithms.centring import OFFSET
from sounder._algorithms.off_policy import OffPolicy
from sounder._algorithms.replay_state import ReplayState
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.graph import Graph
from sounder._compiler.objective import TARGET, Objective
from sounder._config.schedules import Progress, value_at
from sounder._data.batch import Batch
from sounder._data.metrics import Metrics
from sounder._data.minibatches import Minibatches, Span, minibatch_fields
from sounder._models.transitions import Transitions
from sounder._workers.block import size_of
from sounder._workers.machine import require_memory

_BYTES_AT_ONCE = 2**23
"""Of the minibatches that are drawn together, and then take one call of the engine."""


class ReplayLearner:
    """`steps` is the size of the batches that it will get."""

    def __init__(
        self,
        algorithm: OffPolicy,
        runner: Runner,
        state: ReplayState,
        metrics: Metrics,
        seed: int,
        steps: int,
    ) -> None:
        self._algorithm, self._runner, self._state, self._metrics = algorithm, runner, state, metrics
        self._rng, network = np.random.default_rng(seed), runner.network
        memory = (algorithm.sequence, algorithm.burn_in) if network.state else (0, 0)
        self._span = span = Span(algorithm.n_step, *memory)
        self._samples = math.ceil(algorithm.minibatch / max(span.sequence, 1))
        shape = network.architecture.interface, network.architecture.features, network.state, span
        size = (
            size_of(minibatch_fields(*shape, self._samples)) + 32 * self._samples * span.n_step * span.times
        )
        require_memory(size, "A minibatch", "Lower minibatch, n_step, sequence or burn_in.")
        self._at_once = max(1, min(math.ceil(steps * algorithm.updates_per_step), _BYTES_AT_ONCE // size))
        self._minibatches = Minibatches(*shape, self._at_once * self._samples)
        self._rows = np.arange(self._minibatches.samples)
        arrays = self._minibatches.tables | runner.shared_arguments() | {TARGET: state.vectors[TARGET]}
        self._arguments = Arguments(arrays, self._minibatches.samples, fixed=())
        self._gamma = algorithm.gamma
        self._objectives: dict[tuple[Graph, float], tuple[Objective, list[str]]] = {}

    def _learn(self, batch: Batch, progress: Progress, on_policy: bool) -> None:
        algorithm, state, scalars = self._algorithm, self._state, self._state.scalars
        state.add(batch, progress)
        self._gamma = algorithm._discount(scalars, batch, progress)
        if algorithm.limit_horizon or algorithm.grow_horizon:
            self._metrics.log("gamma", self._gamma)
        if algorithm.center_rewards:
            state.follow_offset(batch, self._gamma, progress)
        steps = int(np.count_nonzero(batch.valid[:-1]))
        # A resumed run whose buffer was lost waits for a new one.
        if len(state.replay) >= min(algorithm.warmup, state.replay.capacity):
            late = min(steps, max(0, progress.steps + steps - algorithm.warmup))
            scalars["owed"] = scalars.get("owed", 0) + late * algorithm.updates_per_step
        if owed := int(scalars.get("owed", 0) + 1e-9):
            self._descend(owed, value_at(algorithm.lr, progress))

    def _descend(self, owed: int, rate: float) -> None:
        runner, scalars = self._runner, self._state.scalars
        runner.recheck()
        runner.shared_arguments()
        objective, names = self._objective(self._algorithm._anchor(scalars.get("gradient_steps", 0)))
        sums = np.zeros(2 + len(names))
        for done in range(0, owed, self._at_once):
            count = min(self._at_once, owed - done)
            if not self._state.fill(self._minibatches, count * self._samples, self._rng, self._gamma):
                break
            edges = np.arange(count + 1) * self._samples
            runner.engine.train(objective, self._arguments, self._rows, edges, self._span.times, sums, rate)
            scalars["owed"] -= count
            scalars["gradient_steps"] = scalars.get("gradient_steps", 0) + count
        if sums[0]:
            self._report(dict(zip(names, (sums[2:] / sums[0]).tolist(), strict=True)) | {"lr": rate}, owed)

    def _objective(self, anchor: float) -> tuple[Objective, list[str]]:
        """Return the objective, and the names of its reports."""
        graph = self._runner.graph
        if (graph, anchor) not in self._objectives:
            steps = Transitions(self._runner.network.architecture, graph, self._algorithm.n_step)
            losses, reports = self._algorithm._terms(steps)
            if anchor == math.inf:
                losses["policy"] = 0 * losses["policy"]
            elif anchor:
                losses["policy"] = losses["policy"] + anchor * steps.departure()
            objective = Objective(
                tuple(losses.values()), "all", tuple(reports.values()), owners=tuple(losses)
            )
            self._objectives[graph, anchor] = objective, list(reports)
        return self._objectives[graph, anchor]

    def _report(self, means: dict[str, float], weight: int) -> None:
        """Action values are logged in the environment's units, beside the largest that its rewards could justify."""
        if "q_mean" in means:
            scale, gamma = float(self._runner.scaling.reward[0]), self._algorithm.gamma
            bonus = abs(means.get("temperature", 0) * means.get("entropy", 0)) / scale
            horizon = 1 / (1 - gamma) if gamma < 1 else math.inf
            means["q_mean"] = means["q_mean"] / scale + self._state.scalars.get(OFFSET, 0.0)
            means["q_limit"] = (self._state.scalars["largest_reward"] + bonus) * horizon + 1 / scale
        for name, mean in means.items():
            self._metrics.log(name, mean, weight)
