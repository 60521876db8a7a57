"""What algorithms with a replay buffer share. Each adds its settings, its heads and its losses."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from sounder._algorithms.base import Algorithm, Parallelism, Task
from sounder._algorithms.ppo import PPO
from sounder._algorithms.state import AlgorithmState
from sounder._config.schema import flag, inherit, integer, number, setting
from sounder._models.architecture import Architecture, is_bounded
from sounder.errors import ConfigError

if TYPE_CHECKING:
    import numpy as np

    from sounder._compiler.values import Value
    from sounder._config.schedules import Progress
    from sounder._models.transitions import Transitions

_FIRST_ANCHOR, _ANCHOR_HALVINGS = 0.5, 12


class Terms(NamedTuple):
    """Losses of each step, by the group of parameters that each trains; and what to log the means of."""

    losses: dict[str, Value]
    reports: dict[str, Value]


@dataclass(frozen=True, kw_only=True, repr=False)
class OffPolicy(Algorithm):
    """Workers collect into a replay buffer, and the caller's process learns from it."""

    scheme = "replay"  # type: ignore[assignment]  # Not for the user's own algorithms.

    replay_size: int = setting(integer(), "observations that the replay buffer holds")
    minibatch: int = inherit(PPO, "minibatch")
    updates_per_step: float = setting(number(1e-6, 1e6), "gradient steps for each step of an environment")
    warmup: int = setting(integer(0), "steps before learning begins")
    random_warmup: bool = setting(flag, "act at random during the warm-up (with init, false)")
    n_step: int = setting(integer(), "rewards in a target, before it is bootstrapped")
    tau: float = setting(number(1e-9, 1), "the share by which a target network follows each gradient step")
    sequence: int = setting(integer(), "with memory, the steps of a minibatch that follow each other", 16)
    burn_in: int = setting(integer(0), "with memory, the steps before those that only refresh it", 8)

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "envs": 4,
            "rollout": 8,
            "max_grad_norm": 10.0,
            "optimizer_epsilon": 1e-8,
            "replay_size": 200_000 if task.pixels or task.memory else 1_000_000,
            "minibatch": 32 if task.pixels and not task.memory else 128,
            "updates_per_step": 0.25 if task.pixels else 1.0,
            "warmup": 2000,
            "random_warmup": True,
            "n_step": 3,
            "tau": 0.01,
        }

    def _check(self, architecture: Architecture) -> None:
        if type(self).update is not Algorithm.update:
            raise ConfigError(
                f"{type(self).__name__} defines update, which an algorithm that learns from a replay buffer never "
                "calls. Remove it and use on_update= to follow the run, or subclass sounder.Algorithm."
            )

    def _terms(self, steps: Transitions) -> Terms:
        raise NotImplementedError

    def _epsilon(self, progress: Progress) -> float | None:
        """Outside a random warm-up, as `AlgorithmState.epsilon`."""
        return None

    def _policy_delay(self) -> int:
        return 1

    def _anchor(self, gradient_steps: float) -> float:
        """Return the weight that holds the policy to the replayed actions. If it is infinite, the policy is frozen."""
        return 0.0

    def _fixed_parameters(self) -> dict[str, float]:
        """Those that a setting gives, and no gradient changes."""
        return {}

    def _relabels(self) -> bool:
        return False

    def _new_state(self, weights: np.ndarray) -> AlgorithmState:
        from sounder._algorithms.replay_state import ReplayState  # Settings must load without the kernels.

        return ReplayState(self, weights)

    def _parallelism(self) -> Parallelism:
        """Each worker's rollout is taken as it comes."""
        return Parallelism(envs_per_update=1)


@dataclass(frozen=True, kw_only=True, repr=False)
class QLearning(OffPolicy):
    """Learns the values of actions."""

    _activation = _continuous_activation = "relu"

    hindsight: bool = setting(
        flag, "also replay steps as if a goal that was reached later had been set", False
    )

    def defaults(self, task: Task) -> dict[str, Any]:
        if self.hindsight and task.memory:
            raise ConfigError(
                "hindsight=True changes the goal of a step, and memory was formed under the old one."
            )
        # Later steps were aimed at the old goal, so they say little about the new one.
        return super().defaults(task) | ({"n_step": 1} if self.hindsight else {})

    def _relabels(self) -> bool:
        return self.hindsight


@dataclass(frozen=True, kw_only=True, repr=False)
class TwinCritics(QLearning):
    """A policy climbs the lesser of two critics."""

    normalize_critics: bool = setting(flag, "give the critics layer norm, as DroQ does", True)
    policy_delay: int = setting(integer(), "gradient steps of the critics for each of the policy", 2)
    critic_warmup: int = setting(
        integer(0),
        "gradient steps before the policy learns too (2,000 if init brings a policy without such critics)",
    )

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "n_step": 1,
            "tau": 0.02,
            "critic_warmup": 0,
            "grow_horizon": self.gamma is None,
        }

    def _check(self, architecture: Architecture) -> None:
        super()._check(architecture)
        if not is_bounded(actions := architecture.interface.actions):
            raise ConfigError(
                f"{architecture.heads.family} needs two bounds for each continuous action, and {actions.space} "
                "lacks some. Give it bounds, or use ppo."
            )

    def _policy_delay(self) -> int:
        return self.policy_delay

    def _anchor(self, gradient_steps: float) -> float:
        """New critics know little of what a trained policy avoids, so it is let go by degrees.

        The anchor is that of TD3+BC (Fujimoto and Gu 2021).
        """
        if gradient_steps < self.critic_warmup:
            return math.inf
        if gradient_steps >= (1 + _ANCHOR_HALVINGS) * self.critic_warmup:
            return 0.0
        return _FIRST_ANCHOR / 2 ** (gradient_steps // self.critic_warmup - 1)


def squared_errors(values: list[Value], target: Value) -> Value:
    """Summed over the critics."""
    first, *others = ((value - target) * (value - target) for value in values)
    return sum(others, first)
