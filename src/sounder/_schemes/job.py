"""The fixed description of a run, which every worker gets, and the changing state, which the caller keeps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sounder._agent.policy import Policy
from sounder._algorithms.base import Algorithm
from sounder._data.metrics import Metrics
from sounder._data.normaliser import Scaling
from sounder._envs.source import Source
from sounder._models.architecture import Architecture
from sounder._models.network import Network
from sounder._models.optimizer import Optimizer, optimizer_fields
from sounder._models.paths import make_network
from sounder._shared_values import SharedValue
from sounder._workers.block import Block


def split(indices: range, parts: int) -> list[range]:
    """Consecutive, near-equal parts, the larger first."""
    edges = [-(-part * len(indices) // parts) for part in range(parts + 1)]
    return [indices[edges[part] : edges[part + 1]] for part in range(parts)]


@dataclass(frozen=True)
class Job:
    source: Source
    architecture: Architecture
    algorithm: Any
    envs: int
    workers: int
    seed: int
    compiled: bool
    device: str
    extra_loss: Callable[[Any], Any] | None
    restart_envs: bool
    watched: bool

    def indices(self, rank: int) -> range:
        return split(range(self.envs), self.workers)[rank]

    @property
    def clip_rewards(self) -> bool:
        return bool(self.source.atari and self.source.atari.clip_rewards)

    def acting_network(self, weights: np.ndarray, scaling: Scaling) -> Network:
        return make_network(self.architecture, weights, scaling, self.compiled)

    def learning_network(self, weights: np.ndarray, scaling: Scaling, device: str = "cpu") -> Network:
        return make_network(self.architecture, weights, scaling, self.compiled, device, self.extra_loss)

    def optimizer(self, arrays: dict[str, np.ndarray], metrics: Metrics, slot: int = 0) -> Optimizer:
        settings: Algorithm = self.algorithm
        rule, epsilon, max_norm = settings.optimizer, settings.optimizer_epsilon, settings.max_grad_norm
        return Optimizer(arrays, rule, epsilon, max_norm, metrics.descent, slot)


class State:
    """`optimizer` holds the policy's weights and their moments. `variables` are the algorithm's own."""

    def __init__(self, policy: Policy, shared: dict[str, SharedValue]) -> None:
        self.optimizer = Block(optimizer_fields(len(policy.weights))).arrays
        self.optimizer["weights"][:] = policy.weights
        policy.weights = self.optimizer["weights"]
        self.policy, self.shared = policy, shared
        self.target = policy.weights.copy() if policy.architecture.q_values else None
        self.variables: dict[str, float] = {}
        self.steps = self.updates = 0
        self.metrics = Metrics()
