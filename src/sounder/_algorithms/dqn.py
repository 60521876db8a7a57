"""Deep Q-learning (Mnih et al. 2015), with double Q-learning, dueling heads and n-step returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder._algorithms.base import Task
from sounder._algorithms.nstep_q import NStepQ
from sounder._algorithms.off_policy import QLearning, Terms, squared_errors
from sounder._config.schedules import Linear, Progress, value_at
from sounder._config.schema import flag, inherit, number, setting
from sounder._models.architecture import Architecture, Heads
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._models.transitions import Transitions


@dataclass(frozen=True, kw_only=True, repr=False)
class DQN(QLearning):
    """Deep Q-learning."""

    double: bool = setting(flag, "the present weights choose the action that the target network values", True)
    dueling: bool = setting(flag, "an action's value is that of the state plus an advantage", True)
    first_epsilon: float = setting(number(0, 1), "the share of random actions at first (with init, 0.1)")
    final_epsilon: float = setting(number(0, 1), "the share of random actions in the end", 0.02)
    exploration_steps: int = inherit(NStepQ, "exploration_steps")

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "rollout": 16,
            "updates_per_step": 0.25,
            "lr": Linear(2.5e-4 if task.pixels else 1e-3),
            "first_epsilon": 1.0,
            "exploration_steps": 200_000 if task.pixels else 20_000,
        }

    def _heads(self) -> Heads:
        return Heads(q_values=True, dueling=self.dueling, width=128, revision=1)

    def _check(self, architecture: Architecture) -> None:
        super()._check(architecture)
        if architecture.interface.actions.continuous:
            raise ConfigError(
                "dqn needs discrete actions, and some of these are continuous. Use sac, td3 or ppo."
            )

    def _epsilon(self, progress: Progress) -> float:
        return value_at(
            Linear(max(self.first_epsilon, self.final_epsilon), self.final_epsilon, self.exploration_steps),
            progress,
        )

    def _terms(self, steps: Transitions) -> Terms:
        assert steps.valuation
        if self.double:
            best = steps.valuation.greedy_value(steps.lagged(steps.action_values))
        else:
            best = steps.lagged(steps.values)
        value = steps.valuation.q_value(steps.actions, steps.action_values)
        loss = squared_errors([value], steps.returns(best))
        return Terms({"all": loss}, {"value_loss": loss, "q_mean": value})
