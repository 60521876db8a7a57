"""What keeps a trained policy whole while its critics adjust: a bound on its KL from a slow copy of itself.

Critics that have seen only what a good policy does can lead it astray within a few steps. Under the bound it meets its
errors in small doses, and the critics learn from those (Abdolmaleki et al. 2018).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from sounder.learning import QLearning, TargetNetwork, Task, integer, number, setting

if TYPE_CHECKING:
    from sounder.learning import Batch, Learner, Steps, Tensor

_SPANS_TO_DOUBLE, _WIDEST = 20, 1.0
"""The bound doubles in so many times `anchor_steps`, and is dropped when it is past this KL."""
_STEPS_TO_ADAPT, _LIGHTEST, _HEAVIEST = 200, 1e-6, 1e3
"""The penalty's weight changes by at most a factor of e in so many gradient steps, and stays between the others."""


@dataclass(frozen=True, kw_only=True, repr=False)
class TrustRegion(QLearning):
    """Off-policy learning whose policy may be held near an anchor, which is a slow copy of the network."""

    kl_temperature: ClassVar[float] = 1.0
    """What the network's outputs for discrete actions are divided by, to be logits."""

    trust_region: float = setting(
        number(0, _WIDEST),
        "the policy's mean KL from its anchor at first; 0 for no bound (with init, often 0.1 or 0.02)",
    )
    anchor_steps: int = setting(integer(), "the steps that the anchor lags the policy by")

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {"trust_region": 0.0, "anchor_steps": 2000}

    def anchor_network(self) -> TargetNetwork | None:
        return TargetNetwork(1 / self.anchor_steps, every=1) if self.trust_region else None

    def update(self, learner: Learner, batch: Batch) -> None:
        self.learn(learner, self.loss, learner.remember(batch))

    def learn(self, learner: Learner, loss: Callable[[Steps], Any], count: int) -> None:
        """Take so many gradient steps. The bound widens as the anchor moves on, and in the end is dropped.

        It also widens with the multipliers, so that it does not hold the policy over a limit.
        """
        state = learner.state
        bound = self.trust_region * 2 ** state.get("trust_doublings", 0.0) * (1 + sum(learner.multipliers))
        if not 0 < bound <= _WIDEST:
            learner.replay(loss, count)
        elif means := learner.replay(
            self._held, count, loss=loss, bound=bound, weight=(weight := state.get("kl_weight", 1.0))
        ):
            excess = min(max(means["anchor_kl"] / bound - 1, -1), 1)
            weight *= math.exp(excess * min(1, count / _STEPS_TO_ADAPT))
            state["kl_weight"] = min(max(weight, _LIGHTEST), _HEAVIEST)
            spans = count / self.updates_per_step / self.anchor_steps
            state["trust_doublings"] = state.get("trust_doublings", 0.0) + spans / _SPANS_TO_DOUBLE

    def _held(self, steps: Steps, loss: Callable[[Steps], Any], bound: Tensor, weight: Tensor) -> Any:
        """A mean KL alone would let the policy change at will in rare states, such as an episode's first."""
        losses, kl = loss(steps), steps.kl_from_anchor(self.kl_temperature)
        kl = kl + kl.square() / bound
        steps.log("anchor_kl", kl)
        if isinstance(losses, dict):
            return losses | {"policy": losses["policy"] + weight * kl}
        return losses + weight * kl
