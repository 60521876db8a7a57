"""Action distributions and losses in plain PyTorch: the reference that the kernels are tested against."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sounder._envs.actions import ActionLayout
from sounder._kernels.losses import MAX_LOG_RATIO
from sounder._networks.loss import Loss

IMPOSSIBLE = -1e30
"""The logit of a masked action: finite, so that 0 × log 0 is 0."""
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution:
    """Independent categorical and Gaussian parts, from `[step, output]` outputs and `[step, logit]` masks."""

    def __init__(self, layout: ActionLayout, outputs: Tensor, masks: Tensor) -> None:
        logits, self.mean, self.log_std = outputs.split(
            [layout.logits, layout.continuous, layout.continuous], dim=1
        )
        logits = logits.clamp(min=IMPOSSIBLE)
        logits = logits.masked_fill(~masks, IMPOSSIBLE) if masks.shape[1] else logits
        self.logits = logits.split(layout.sizes.tolist(), dim=1) if layout.logits else ()
        self.log_probs = [part.log_softmax(1) for part in self.logits]

    @staticmethod
    def _chosen(parts: "list[Tensor] | tuple[Tensor, ...]", actions: Tensor) -> list[Tensor]:
        return [part.gather(1, actions[:, k, None].long()).squeeze(1) for k, part in enumerate(parts)]

    def q_value(self, actions: Tensor) -> Tensor:
        return torch.stack(self._chosen(self.logits, actions)).mean(0)

    def log_prob(self, actions: Tensor) -> Tensor:
        terms = self._chosen(self.log_probs, actions)
        if self.mean.shape[1]:
            z = (actions[:, len(self.logits) :] - self.mean) / self.log_std.exp()
            terms.append(-(0.5 * z * z + self.log_std + _LOG_ROOT_TWO_PI).sum(1))
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        terms = [-(part.exp() * part).sum(1) for part in self.log_probs]
        if self.mean.shape[1]:
            terms.append((self.log_std + 0.5 + _LOG_ROOT_TWO_PI).sum(1))
        return sum(terms[1:], terms[0])

    def kl_from(self, old: "Distribution") -> Tensor:
        """KL(old ‖ self)."""
        terms = [
            (was.exp() * (was - now)).sum(1) for was, now in zip(old.log_probs, self.log_probs, strict=True)
        ]
        if self.mean.shape[1]:
            narrowing, shift = old.log_std - self.log_std, (self.mean - old.mean) / self.log_std.exp()
            terms.append((0.5 * ((2 * narrowing).exp() + shift * shift - 1) - narrowing).sum(1))
        return sum(terms[1:], terms[0])


class Steps(NamedTuple):
    """A network's differentiable `outputs` and `values` for some valid steps, beside what was recorded."""

    outputs: Tensor
    values: Tensor
    masks: Tensor
    actions: Tensor
    old_outputs: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    returns: Tensor


def mean_loss(layout: ActionLayout, loss: Loss, steps: Steps) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and the per-step terms that are reported, by their names in `STATISTICS`."""
    policy = Distribution(layout, steps.outputs, steps.masks)
    values = policy.q_value(steps.actions) if loss.policy == "q" else steps.values
    terms = {"value_loss": (values - steps.returns) ** 2}
    total = loss.value * terms["value_loss"]
    if loss.policy in ("likelihood", "ratio"):
        log_probs = policy.log_prob(steps.actions)
        log_ratios = (log_probs - steps.old_log_probs).clamp(max=float(MAX_LOG_RATIO))
        ratios = log_ratios.exp()
        if loss.policy == "likelihood":
            terms["policy_loss"] = -steps.advantages * log_probs
        else:
            clipped = ratios.clamp(1 - loss.clip, 1 + loss.clip)
            terms["policy_loss"] = -torch.minimum(ratios * steps.advantages, clipped * steps.advantages)
        terms["entropy"] = policy.entropy()
        total = total + terms["policy_loss"] - loss.entropy * terms["entropy"]
        if loss.kl:
            terms["kl"] = policy.kl_from(Distribution(layout, steps.old_outputs, steps.masks))
            total = total + loss.kl * terms["kl"]
        with torch.no_grad():
            terms.setdefault("kl", ratios - 1 - log_ratios)
            terms["ratio_error"] = (ratios - 1).abs()
            terms["clip_fraction"] = terms["ratio_error"] > loss.clip
    return total.mean(), terms
