"""What an algorithm keeps between updates. Schemes carry it and checkpoints save it, without a look inside."""

import contextlib
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sounder._config.schedules import Progress
from sounder._envs.source import Source

if TYPE_CHECKING:
    from sounder._agent.policy import Policy


class Circumstances(NamedTuple):
    """Of a run. `examples` are an episode's first observations. `resources` closes what a state opens.

    `folder` is the state's own place in the run folder, if there is one.
    """

    policy: "Policy"
    source: Source
    examples: np.ndarray
    teacher: Any
    seed: int
    clip_rewards: bool
    folder: Path | None
    keep_checkpoints: int
    resources: contextlib.ExitStack


class AlgorithmState:
    """`scalars` is `learner.state`. Each of the `vectors` is laid out as the weights are."""

    longest_lag: float = math.inf
    """The most steps that workers may take, all together, before `after_steps` has heard of them."""

    def __init__(self) -> None:
        self.scalars: dict[str, float] = {}
        self.vectors: dict[str, np.ndarray] = {}

    def open(self, run: Circumstances, saved: dict[str, Any] | None) -> None:
        """Called once, in the caller's process. A resumed run has what `to_saved` gave."""

    def to_saved(self) -> dict[str, Any] | None:
        """For a checkpoint, beside the `scalars` and `vectors`. What is large goes into the run folder now."""
        return None

    def columns(self) -> dict[str, float]:
        """For a row of metrics."""
        return {}

    def after_steps(self, weights: np.ndarray, before: int, after: int) -> None:
        """Called in the caller's process, when the run's steps have gone from `before` to `after`."""

    def epsilon(self, worker: int, progress: Progress) -> float | None:
        """How often a worker acts at random rather than greedily. With None, it draws from the policy."""
        return None

    def bootstrap_weights(self) -> np.ndarray | None:
        """What values the observations at which a rollout is cut, if not the weights that act."""
        return None
