"""What an algorithm keeps between updates. Schemes carry it and checkpoints save it, without a look inside."""

import math

import numpy as np

from sounder._config.schedules import Progress


class AlgorithmState:
    """`scalars` is `learner.state`. Each of the `vectors` is laid out as the weights are."""

    longest_lag: float = math.inf
    """The most steps that workers may take, all together, before `after_steps` has heard of them."""

    def __init__(self) -> None:
        self.scalars: dict[str, float] = {}
        self.vectors: dict[str, np.ndarray] = {}

    def after_steps(self, weights: np.ndarray, before: int, after: int) -> None:
        """Called in the caller's process, when the run's steps have gone from `before` to `after`."""

    def epsilon(self, worker: int, progress: Progress) -> float | None:
        """How often a worker acts at random rather than greedily. With None, it draws from the policy."""
        return None

    def bootstrap_weights(self) -> np.ndarray | None:
        """What values the observations at which a rollout is cut, if not the weights that act."""
        return None
