"""The deviation floor: an entropy bonus that sets in only while the deviation of continuous actions is too small."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from sounder.learning import (
    Schedule,
)

if TYPE_CHECKING:
    from sounder.learning import Batch, Learner

_FULL_BONUS, _RAMP = 0.01, 0.2
"""The entropy bonus of a policy whose mean log deviation is this far under the floor, or further."""


def bonus(learner: Learner, batch: Batch, schedule: Schedule | None) -> float:
    floor, count = learner.now(schedule or 0.0), learner.spaces.continuous
    if not (floor and count and batch.valid[:-1].any()):
        return 0.0
    log_std = float(batch.outputs[:-1, :, -count:][batch.valid[:-1]].mean())
    return _FULL_BONUS * min(max((math.log(floor) - log_std) / _RAMP, 0), 1)
