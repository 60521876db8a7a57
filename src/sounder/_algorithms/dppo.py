"""Distributed PPO (Heess et al. 2017): PPO's update, with each gradient computed where its data was collected."""

from __future__ import annotations

from dataclasses import dataclass

from sounder._algorithms.ppo import PPO
from sounder.learning import (
    integer,
    setting,
)


@dataclass(frozen=True, kw_only=True, repr=False)
class DPPO(PPO):
    """Distributed PPO. The chief averages the workers' gradients by sample count, clips, and steps."""

    scheme = "distributed"

    quorum: int = setting(
        integer(), "workers that the chief waits for (default: all); needs workers to be set"
    )
