"""Advantages for a task whose rewards are far apart."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sounder.learning import Batch, Learner

_FAR_APART = 50


def estimation(
    learner: Learner, batch: Batch, gae_lambda: float, normalize: bool, adapt: bool
) -> tuple[float, bool]:
    """Return the decay of the trace and whether to standardise, changed to suit rare rewards if they are to `adapt`.

    Under a trace that is shorter than the gap between rewards, a payoff reaches its cause only through the critic. And
    standardising magnifies the few steps that paid at once. A policy that takes many steps on each batch would settle
    on those before the critic knew better.
    """
    if not adapt:
        return gae_lambda, normalize
    gap = learner.reward_gap(batch)
    return max(gae_lambda, 1 - 1 / gap), normalize and gap < _FAR_APART
