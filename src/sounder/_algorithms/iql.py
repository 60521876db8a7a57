"""Implicit Q-learning (Kostrikov et al. 2022), for continuous, discrete and mixed actions.

No target asks what an action is worth unless the log has taken it. A state's value is a high expectile of the values of
the logged actions, and the policy clones those actions, each weighted by its advantage. That is taken over the critics'
value of the policy's own action (Nair et al. 2020), so that their errors about the state cancel.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder._algorithms.offline_critics import VALUE_GAIN, OfflineCritics, least
from sounder._algorithms.twin_critics import critic_loss
from sounder.learning import Head, Heads, Spaces, Squashed, Task, number, setting

if TYPE_CHECKING:
    from sounder.learning import Batch, Learner, Steps

_LEAST_LOG_WEIGHT = -40
"""It keeps the weights' mean from being 0."""
_LEAST_DEVIATION = 0.05


@dataclass(frozen=True, kw_only=True, repr=False)
class IQL(OfflineCritics):
    """Implicit Q-learning. Advantages are measured in their own deviation, so `beta` suits any rewards.

    It learns from a log, with no environment (docs/algorithms.md#from-a-log).
    """

    steps_in_a_target = 10

    expectile: float = setting(
        number(0.5, 1), "0.5 values the log's policy, and nearer 1 its best actions", 0.9
    )
    beta: float = setting(number(0, 1e6), "how much an advantage raises an action's weight; 0 clones")
    max_weight: float = setting(number(1, 1e6), "the most that an action may weigh; the paper has 100")

    def defaults(self, task: Task) -> dict[str, Any]:
        usual = super().defaults(task)
        minibatch = 2 * usual["minibatch"]  # Few of its steps weigh much.
        # Under a high cap, the few steps that young critics overrate drag a continuous action far from the log's.
        beta, max_weight = (5.0, 5.0) if task.continuous else (2.0, 100.0)
        return usual | {"minibatch": minibatch, "beta": beta, "max_weight": max_weight}

    def heads(self, spaces: Spaces) -> Heads:
        return Heads(Squashed(), self.critics(spaces), (Head("state_value"),), width=128, activation="relu")

    def update(self, learner: Learner, batch: Batch) -> None:
        variance = learner.state.get("advantage_variance")
        means = learner.replay(
            self.loss, self.rollout, beta=self.beta / math.sqrt(variance) if variance else 0.0
        )
        learner.state["advantage_variance"] = means["advantage_variance"]

    def loss(self, steps: Steps, beta: Any = 0.0) -> Any:
        value = VALUE_GAIN * steps["state_value"]
        logged = list(map(steps.chosen, steps.critics(target=True)))
        excess = least(logged) - value
        expectile_loss = (self.expectile - (excess < 0).float()).abs() * excess.square()
        q_loss = critic_loss(steps, steps.bootstrap(value))
        mode = steps.policy.mode if steps.spaces.continuous else None
        own = list(map(steps.expected, steps.critics(mode, target=True)))
        advantage = (logged[0] - own[0] + logged[1] - own[1]) / 2
        weight = (beta * advantage.detach()).clamp(_LEAST_LOG_WEIGHT, math.log(self.max_weight)).exp()
        policy_loss = weight / weight.mean() * _negative_log_likelihood(steps)
        steps.log("advantage_variance", (advantage - advantage.mean()).square())
        steps.log("policy_loss", policy_loss)
        return {"critic": q_loss + expectile_loss, "policy": policy_loss}


def _negative_log_likelihood(steps: Steps) -> Any:
    """Return that of a Gaussian around the best action. A squashed one would be ruled by actions at the bounds."""
    policy, spaces = steps.policy, steps.spaces
    loss = -policy.choices.log_prob(steps.actions) if policy.choices else 0.0
    if spaces.continuous:
        log_std = steps.action_parameters[:, -spaces.continuous :]
        error = (policy.mode - steps.actions[:, spaces.choices :]).square() + _LEAST_DEVIATION**2
        loss = loss + (0.5 * error * (-2 * log_std).exp() + log_std).sum(1)
    return loss
