"""Asynchronous n-step Q-learning (Mnih et al. 2016)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder._algorithms.base import Asynchronous, Task
from sounder._algorithms.state import AlgorithmState
from sounder._config.schedules import Linear, Progress, value_at
from sounder._config.schema import integer, number, setting, several
from sounder._models.architecture import Architecture, Heads
from sounder._models.loss import Loss
from sounder.errors import ConfigError

if TYPE_CHECKING:
    import numpy as np

    from sounder._algorithms.learner import Learner
    from sounder._data.batch import Batch


@dataclass(frozen=True, kw_only=True, repr=False)
class NStepQ(Asynchronous):
    """Asynchronous n-step Q-learning."""

    target_interval: int = setting(integer(), "steps between refreshes of the shared target network")
    first_epsilon: float = setting(number(0, 1), "the share of random actions at first (with init, 0.1)")
    final_epsilons: tuple[float, ...] = setting(several(number(0, 1)), "each worker's last epsilon, in turn")
    exploration_steps: int = setting(integer(), "steps over which epsilon falls")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.final_epsilons == ():
            raise ConfigError("final_epsilons needs at least one number.")

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "envs_per_update": 8,
            "rollout": 20 if task.memory else 16,
            "lr": Linear(1e-3 if task.pixels else 4e-3),
            "target_interval": 10_000 if task.pixels else 500,
            "first_epsilon": 1.0,
            "final_epsilons": (0.1, 0.01, 0.5),
            "exploration_steps": 500_000 if task.pixels else 50_000,
        }

    def _heads(self) -> Heads:
        return Heads(q_values=True, revision=1)

    def _check(self, architecture: Architecture) -> None:
        if architecture.interface.actions.continuous:
            raise ConfigError(
                "n-step Q needs discrete actions, and these are continuous. Use a3c, ppo or sac."
            )

    def _new_state(self, weights: np.ndarray) -> AlgorithmState:
        return _TargetAndEpsilon(self, weights)

    def update(self, learner: Learner, batch: Batch) -> None:
        # With λ = 1 only the values at the cuts count, and the collector took those from the target network.
        learner.estimate(batch, gae_lambda=1.0, normalize=False)
        learner.step(batch, Loss("q"))


class _TargetAndEpsilon(AlgorithmState):
    def __init__(self, settings: NStepQ, weights: np.ndarray) -> None:
        super().__init__()
        self._interval, self.longest_lag = settings.target_interval, settings.target_interval / 2
        self._epsilons = [
            Linear(max(settings.first_epsilon, last), last, settings.exploration_steps)
            for last in settings.final_epsilons
        ]
        self.vectors["target"] = weights.copy()

    def after_steps(self, weights: np.ndarray, before: int, after: int) -> None:
        if after // self._interval > before // self._interval:
            self.vectors["target"][:] = weights

    def epsilon(self, worker: int, progress: Progress) -> float:
        return value_at(self._epsilons[worker % len(self._epsilons)], progress)

    def bootstrap_weights(self) -> np.ndarray:
        return self.vectors["target"]
