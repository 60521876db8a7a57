"""Rate control: only as much of the learning rate is used as keeps an update's KL near a target, if one is set."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sounder.learning import Learner

_FIRST_SHARE, _LEAST_SHARE = 1 / 32, 1e-3
"""Shares of `lr`. The first is small: a wide network, or a policy that is already sure, cannot bear a full step."""
_GAIN = 0.3


def limit(learner: Learner, target: float | None) -> None:
    if target:
        learner.lr *= learner.state.get("rate_share", _FIRST_SHARE)


def follow(learner: Learner, kl: float, target: float | None) -> None:
    if target:
        change = min(max((target / max(kl, 1e-12)) ** _GAIN, 0.5), 2)
        share = change * learner.state.get("rate_share", _FIRST_SHARE)
        learner.state["rate_share"] = min(max(share, _LEAST_SHARE), 1)
