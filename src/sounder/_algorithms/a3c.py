"""Asynchronous advantage actor-critic (Mnih et al. 2016): A2C's update, made by every worker on shared weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sounder._algorithms.a2c import A2C
from sounder.learning import Asynchronous, Task


@dataclass(frozen=True, kw_only=True, repr=False)
class A3C(Asynchronous, A2C):
    """Asynchronous advantage actor-critic."""

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {"envs_per_update": 8}
