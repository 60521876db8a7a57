"""Limits for a policy that climbs critics of actions: SAC-Lagrangian (Ha et al. 2020)."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sounder.learning import Steps, Tensor


def with_limits(
    steps: Steps, action: Tensor | None, value_loss: Tensor, policy_loss: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the losses with a critic for each cost, which the policy descends by that cost's weight.

    `action` is the continuous part of the policy's own draw.
    """
    now, drawn, later = (
        steps.cost_critics(),
        steps.cost_critics(action),
        steps.cost_critics(action, target=True),
    )
    for k, weight in enumerate(steps.cost_weights):
        target = steps.bootstrap(steps.expected(later[k]), cost=k)
        value_loss = value_loss + steps.costed * (steps.chosen(now[k]) - target).square()
        policy_loss = policy_loss + weight * steps.expected(drawn[k])
    return value_loss, policy_loss / sum(steps.cost_weights, 1)
