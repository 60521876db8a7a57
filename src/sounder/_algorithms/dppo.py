"""Distributed PPO (Heess et al. 2017): PPO's update, with each gradient computed where its data was collected."""

from dataclasses import dataclass
from typing import Any

from sounder._algorithms.base import Task
from sounder._algorithms.ppo import PPO
from sounder._schedules import Linear
from sounder._settings import integer, setting


@dataclass(frozen=True, kw_only=True, repr=False)
class DPPO(PPO):
    """Distributed PPO. The chief averages the workers' gradients by sample count, clips, and steps."""

    scheme = "distributed"

    quorum: int = setting(
        integer(), "workers that the chief waits for (default: all); needs workers to be set"
    )

    def defaults(self, task: Task) -> dict[str, Any]:
        # Every minibatch costs a round trip to the workers, so there are fewer and larger ones.
        small_minibatches = task.continuous and not (task.pixels or task.memory)
        return super().defaults(task) | ({"minibatch": 256, "lr": Linear(1e-3)} if small_minibatches else {})
