"""Asynchronous n-step Q-learning (Mnih et al. 2016)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder.errors import ConfigError
from sounder.learning import (
    ActionValues,
    Asynchronous,
    Heads,
    Linear,
    Loss,
    Progress,
    Spaces,
    TargetNetwork,
    Task,
    integer,
    number,
    setting,
    several,
)

if TYPE_CHECKING:
    from sounder.learning import Batch, Learner


@dataclass(frozen=True, kw_only=True, repr=False)
class NStepQ(Asynchronous):
    """Asynchronous n-step Q-learning, for discrete actions. It has no critic, so it takes no `central_critic`."""

    target_interval: int = setting(integer(), "steps between refreshes of the shared target network")
    first_epsilon: float = setting(
        number(0, 1), "share of random actions at first (default: 1; with init, 0.1)"
    )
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

    def heads(self, spaces: Spaces) -> Heads:
        return Heads(ActionValues())

    def target_network(self) -> TargetNetwork:
        return TargetNetwork(every=self.target_interval, bootstraps=True)

    def exploration(self, worker: int, progress: Progress) -> float:
        last = self.final_epsilons[worker % len(self.final_epsilons)]
        return falling_epsilon(self.first_epsilon, last, self.exploration_steps, progress)

    def update(self, learner: Learner, batch: Batch) -> None:
        # With λ = 1 only the values at the cuts count, and the collector took those from the target network.
        learner.estimate(batch, gae_lambda=1.0, normalize=False)
        learner.step(batch, Loss("q"))


def falling_epsilon(first: float, last: float, steps: int, progress: Progress) -> float:
    first = max(first, last)
    return first + min(1.0, progress.steps / steps) * (last - first)
