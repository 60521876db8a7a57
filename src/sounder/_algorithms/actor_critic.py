"""The settings that the actor-critic algorithms share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder.learning import Algorithm, Schedule, Task, flag, number, read_schedule, setting

if TYPE_CHECKING:
    from sounder.learning import Learner


@dataclass(frozen=True, kw_only=True, repr=False)
class ActorCritic(Algorithm):
    """A policy that learns from advantages, beside a critic of states."""

    gae_lambda: float = setting(number(0, 1), "decay of the advantage's trace; 1 gives n-step returns")
    entropy: Schedule = setting(read_schedule, "weight of the entropy bonus: a number or a schedule")
    saturation_penalty: Schedule = setting(
        read_schedule,
        "weight of a penalty on choices that are all but ruled out, and on means beyond a bound",
    )
    value_weight: float = setting(number(0, 1e6), "weight of the critic's mean squared error")
    normalize_advantages: bool = setting(flag, "standardise the advantages of each batch")

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "gae_lambda": 0.95,
            # An opponent takes play to states that a sure policy would never have learnt about.
            "entropy": 0.0 if task.continuous else 0.1 if task.self_play else 0.01 if task.pixels else 0.0,
            "saturation_penalty": 0.0,
            "value_weight": 0.5,
            "normalize_advantages": True,
        }


def loss_weights(settings: Any, learner: Learner) -> dict[str, float]:
    """Return the present weights of the entropy, the critic's error and the saturation, as a `Loss` names them."""
    entropy, saturation = learner.now(settings.entropy), learner.now(settings.saturation_penalty)
    return {"entropy": entropy, "value": settings.value_weight, "saturation": saturation}
