"""Settings of PPO that follow what the run shows. What they remember is in `learner.state`, and so is saved."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sounder._algorithms.learner import Learner
    from sounder._data.batch import Batch

_FIRST_SHARE, _LEAST_SHARE = 1 / 32, 1e-3
"""Of `lr`. The first is small because a wide network, or a policy that is already sure, cannot bear a full step."""
_GAIN = 0.3
_FULL_BONUS, _RAMP = 0.01, 0.2
"""The entropy bonus of a policy whose mean log deviation is this far under the floor, or further."""


def rate_share(learner: Learner) -> float:
    return learner.state.get("rate_share", _FIRST_SHARE)


def follow_kl(learner: Learner, kl: float, target: float) -> None:
    change = min(max((target / max(kl, 1e-12)) ** _GAIN, 0.5), 2)
    learner.state["rate_share"] = min(max(change * rate_share(learner), _LEAST_SHARE), 1)


def entropy_bonus(batch: Batch, floor: float) -> float:
    """Above 0 only while the deviation of continuous actions is under the `floor`."""
    if not (floor and (count := batch.interface.actions.continuous) and batch.valid[:-1].any()):
        return 0.0
    log_std = float(batch.outputs[:-1, :, -count:][batch.valid[:-1]].mean())
    return _FULL_BONUS * min(max((math.log(floor) - log_std) / _RAMP, 0), 1)
