"""The fixed description of a run, which every worker gets, and the changing state, which the caller keeps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sounder._agent.policy import Policy
from sounder._agent.runner import Runner
from sounder._compiler.engines.optimizer import Optimizer, Rule, optimizer_fields
from sounder._config.options import Options
from sounder._data.batch import Batch
from sounder._data.metrics import Metrics
from sounder._data.normaliser import Scaling
from sounder._envs.source import Source
from sounder._learning.base import Algorithm
from sounder._learning.centring import OFFSET
from sounder._learning.horizon import LATEST
from sounder._learning.learner import Learner, Shards
from sounder._learning.multipliers import carried_over
from sounder._learning.state import AlgorithmState
from sounder._models.built_in import layers_of_many_inputs
from sounder._models.network import Network
from sounder._planning.player import SearchingPolicy
from sounder._rollout import mask_trees
from sounder._rollout.mapping import ONE_AGENT, PolicyMapping
from sounder._schemes.registry import scheme_of
from sounder._shared_values import SharedValue
from sounder._workers.block import Block, Fields


def split(indices: range, parts: int) -> list[range]:
    """Consecutive, near-equal parts, the larger first."""
    edges = [-(-part * len(indices) // parts) for part in range(parts + 1)]
    return [indices[edges[part] : edges[part + 1]] for part in range(parts)]


@dataclass(frozen=True)
class Job:
    """Every setting of `algorithm` and `options` has its value. A central learner splits its work for `cores`.

    `learning_network` is the `network` with `extra_loss` lowered into it. In a game there is a job for each policy
    that learns, which has its `name` in the `mapping`.
    """

    source: Source
    network: Network
    algorithm: Algorithm
    options: Options
    extra_loss: Callable[[Any], Any] | None
    cores: int
    learning_network: Network
    mapping: PolicyMapping = ONE_AGENT
    name: str = ""
    asks_teacher: bool = False
    teacher: SearchingPolicy | None = None
    """A teacher that searches is asked by the workers, which have the states."""

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the user's code only if it has to run it."""
        central, state = scheme_of(self.algorithm).central, dict(vars(self))
        if (
            self.options.compiled is not False
            and self.network.compiled_graph()
            and (central or self.compiled)
        ):
            learning = self.network if central else self.learning_network
            state |= {
                "network": self.network.without_code(),
                "learning_network": learning.without_code(),
                "extra_loss": None,
            }
        return state

    @property
    def envs(self) -> int:
        return self.options.envs or 1

    @property
    def workers(self) -> int:
        return self.options.workers or 1

    @property
    def clip_rewards(self) -> bool:
        return bool(self.source.atari and self.source.atari.clip_rewards)

    @property
    def compiled(self) -> bool:
        return (
            self.options.compiled is not False
            and self.options.device == "cpu"
            and bool(self.learning_network.compiled_graph())
        )

    def indices(self, rank: int) -> range:
        return split(range(self.envs), self.workers)[rank]

    @property
    def seats(self) -> int:
        """The columns of a batch for each environment."""
        return len(self.mapping.policies[self.name])

    def columns(self, rank: int) -> range:
        return range(self.indices(rank).start * self.seats, self.indices(rank).stop * self.seats)

    def batch_fields(self, envs: int) -> Fields:
        steps, interface = self.algorithm.rollout, self.network.architecture.interface
        fields = self.network.batch_fields(steps, envs, scheme_of(self.algorithm).replays)
        return {**fields, **mask_trees.fields(interface, steps, envs)} if self.asks_teacher else fields

    def batch(self, block: Block) -> Batch:
        return Batch(self.network.architecture.interface, block)

    def acting_runner(self, weights: np.ndarray, scaling: Scaling) -> Runner:
        return Runner(self.network, weights, scaling, self.options.compiled is not False)

    def learning_runner(self, weights: np.ndarray, scaling: Scaling, cores: int = 1) -> Runner:
        return Runner(self.learning_network, weights, scaling, self.compiled, self.options.device, cores)

    def optimizer(self, arrays: dict[str, np.ndarray], metrics: Metrics, slot: int = 0) -> Optimizer:
        settings = self.algorithm
        sparse = layers_of_many_inputs(self.network.graph.layout) if settings.sparsity else ()
        rule = Rule(
            settings.optimizer,
            settings.optimizer_epsilon,
            settings.max_grad_norm,
            settings.weight_decay,
            dict.fromkeys(sparse, settings.sparsity),
        )
        optimizer = Optimizer(self.network.graph, arrays, rule, metrics.descent, slot)
        if groups := settings.optimizers():
            optimizer.configure(groups)
        return optimizer

    def learner(
        self, runner: Runner, state: AlgorithmState, metrics: Metrics, seed: int, shards: Shards | None = None
    ) -> Learner:
        return Learner(
            self.algorithm, runner, self.extra_loss, state, metrics, seed, self.clip_rewards, shards
        )


class State:
    """`optimizer` holds the policy's weights and their moments."""

    def __init__(
        self,
        policy: Policy,
        algorithm: Algorithm,
        shared: dict[str, SharedValue],
        metrics: Metrics | None = None,
    ) -> None:
        self.optimizer = Block(optimizer_fields(len(policy.weights))).arrays
        self.optimizer["weights"][:] = policy.weights
        policy.weights = self.optimizer["weights"]
        policy.gamma = algorithm.gamma if policy.gamma is None else policy.gamma
        self.policy, self.shared = policy, shared
        self.algorithm = AlgorithmState(algorithm, policy.weights)
        if policy.value_offset:
            self.algorithm.scalars[OFFSET] = policy.value_offset
        self.algorithm.scalars |= carried_over(policy.multipliers, policy.architecture.interface.limits)
        self.steps = self.updates = 0
        self.metrics = metrics or Metrics()

    def count(self, steps: int, updates: int) -> None:
        """Call it once the weights have had those updates."""
        self.steps, self.updates = self.steps + steps, self.updates + updates
        self.policy.value_offset = self.algorithm.scalars.get(OFFSET, 0.0)
        self.policy.gamma = self.algorithm.scalars.get(LATEST, self.policy.gamma)
        if limits := self.policy.architecture.interface.limits:
            self.policy.multipliers = carried_over(self.algorithm.scalars, limits)
        self.algorithm.after_steps(self.policy.weights, self.steps - steps, self.steps)
