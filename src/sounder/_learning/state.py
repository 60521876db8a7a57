"""What an algorithm keeps between updates. Schemes carry it and checkpoints save it, without a look inside."""

import math
from typing import Any

import numpy as np

from sounder._compiler.layout import zeros
from sounder._compiler.objective import TARGET
from sounder._config.schedules import Progress
from sounder._learning.base import Algorithm, FromStoredSteps, Offline, OffPolicy
from sounder._learning.declarations import ANCHOR
from sounder._learning.logged import Log, LogAndPlay
from sounder._learning.sources import ReplaySource, RunContext, Source
from sounder._learning.teaching import DemonstrationsAndPlay, LabelledPlay
from sounder._models.heads import Deterministic
from sounder.errors import ConfigError


class AlgorithmState:
    """`scalars` is `learner.state`. Each of the `vectors`, such as a target network, is laid out as the weights are."""

    def __init__(self, algorithm: Algorithm, weights: np.ndarray) -> None:
        self._algorithm, self._target = algorithm, algorithm.target_network()
        self.scalars: dict[str, float] = {}
        self.vectors: dict[str, np.ndarray] = {}
        self.source: Source | None = None
        """Where an off-policy algorithm's minibatches come from. Only the caller's process has it."""
        self.longest_lag = self._target.every / 2 if self._target and self._target.every else math.inf
        """The most steps that workers may take, all together, before `after_steps` has heard of them."""
        self._copies = {
            name: own for name, own in ((TARGET, self._target), (ANCHOR, algorithm.anchor_network())) if own
        }
        on_workers, name = algorithm.scheme in ("hogwild", "distributed"), type(algorithm).__name__
        if on_workers and self._target and not self._target.every:
            raise ConfigError(
                f"Under {algorithm.scheme!r} workers take the steps, so {name}'s TargetNetwork needs every=."
            )
        if (anchor := self._copies.get(ANCHOR)) and (on_workers or not anchor.every):
            raise ConfigError(f"{name}'s anchor network needs every=, and a scheme with a central learner.")
        for copy in self._copies:
            self.vectors[copy] = zeros(len(weights))
            self.vectors[copy][:] = weights

    def open(self, run: RunContext, saved: dict[str, Any] | None) -> None:
        """Open the source, once, in the caller's process. A resumed run has what `to_saved` gave."""
        algorithm, policy = self._algorithm, run.policy
        policy.offline = isinstance(algorithm, Offline)
        if isinstance(algorithm, FromStoredSteps):
            self.source = _source_for(algorithm, run)(algorithm, run, self.scalars, saved)
        if isinstance(head := algorithm._heads(policy.architecture.interface).policy, Deterministic):
            for weights in (policy.weights, *self.vectors.values()):
                policy.network.graph.layout.views(weights)["log_std"][:] = math.log(head.noise)

    def to_saved(self) -> dict[str, Any] | None:
        """Return what a checkpoint needs beside the `scalars` and `vectors`. What is large goes to the run folder."""
        return self.source.to_saved() if self.source else None

    def columns(self) -> dict[str, float]:
        """Return some columns for a row of metrics."""
        return self.source.columns() if self.source else {}

    def forget_experience(self) -> None:
        """Drop the steps that came from another environment."""
        if self.source:
            self.source.forget()

    def after_steps(self, weights: np.ndarray, before: int, after: int) -> None:
        """Move each copy of the weights that is due, now that the run's steps have gone from `before` to `after`."""
        for name, copy in self._copies.items():
            if copy.every and (moves := after // copy.every - before // copy.every) > 0:
                kept = (1 - copy.tau) ** moves
                self.vectors[name][:] = kept * self.vectors[name] + (1 - kept) * weights

    def epsilon(self, worker: int, progress: Progress) -> float | None:
        """Return how often a worker acts at random rather than greedily. With None, it draws from the policy."""
        algorithm = self._algorithm
        if isinstance(algorithm, OffPolicy) and algorithm.random_warmup and progress.steps < algorithm.warmup:
            return 1.0
        return algorithm.exploration(worker, progress)

    def published_target(self) -> np.ndarray | None:
        """Return the target network, if workers may need it."""
        target = self._target
        return self.vectors[TARGET] if target and (target.every or target.bootstraps) else None

    def bootstrap_weights(self) -> np.ndarray | None:
        """Return what values the observations at which a rollout is cut, if not the weights that act."""
        return self.vectors[TARGET] if self._target and self._target.bootstraps else None


def _source_for(algorithm: FromStoredSteps, run: RunContext) -> type[Source]:
    if isinstance(algorithm, Offline):
        return Log
    if run.teacher is None:
        return ReplaySource if run.data is None else LogAndPlay
    return LabelledPlay if run.data is None else DemonstrationsAndPlay
