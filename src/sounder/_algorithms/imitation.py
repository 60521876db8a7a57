"""DAgger (Ross et al. 2011): the student plays, and learns what the teacher would have done there.

Its critic learns from that play, so that a policy-gradient algorithm can go on from it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder._algorithms.bc import BC, DEFAULTS, cloning_loss
from sounder.learning import OffPolicy, Task, inherit

if TYPE_CHECKING:
    from sounder.learning import Steps

STEPS = 20_000
"""The length of a run that is given no limit."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Imitation(OffPolicy):
    """Cloning of a teacher, or of demonstrations, while the student plays."""

    noise: float = inherit(BC, "noise")

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | DEFAULTS | {"warmup": 0}

    def loss(self, steps: Steps) -> Any:
        return cloning_loss(steps, self.noise)
