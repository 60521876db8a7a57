"""What an algorithm is: settings, their defaults, and an update."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from sounder._algorithms import horizon
from sounder._algorithms.state import AlgorithmState
from sounder._config.schedules import Progress, Schedule, functions_in, read_schedule
from sounder._config.schema import Settings, choice, flag, integer, number, positive, setting
from sounder._envs.source import name_of
from sounder._models.architecture import Architecture, Heads
from sounder._models.model import Model

if TYPE_CHECKING:
    import numpy as np

    from sounder._algorithms.learner import Learner
    from sounder._data.batch import Batch


class Task(NamedTuple):
    """All that defaults may depend on: the kinds of space and of model, never the environment's name."""

    pixels: bool
    continuous: bool
    memory: bool
    own_model: bool
    game: bool = False
    self_play: bool = False
    features: int = 0
    """The numbers in an observation, images aside."""


class Parallelism(NamedTuple):
    envs_per_update: int | None = None
    buffers: int = 2
    quorum: int | None = None
    lock: bool = False


@dataclass(frozen=True, kw_only=True)
class Algorithm(Settings):
    """Subclass this, as a frozen dataclass, and write `update`. A setting left as None comes from `defaults`."""

    scheme: ClassVar[Literal["synchronous", "distributed", "actor_learner", "hogwild"]] = "synchronous"
    """Who runs `update`, and when."""
    _activation: ClassVar[str] = "tanh"
    _continuous_activation: ClassVar[str] = "tanh"
    _log_std: ClassVar[float] = Model.log_std
    _shortest_rollout: ClassVar[float] = 32
    """How far the default rollout may shrink, to keep a batch's size where there are more cores than `envs`."""

    lr: Schedule = setting(read_schedule, "learning rate: a number, linear:3e-4:0, or FILE.py:FUNCTION")
    gamma: float = setting(number(0, 1), "discount")
    limit_horizon: bool = setting(flag, "lower gamma where it would look more than four episodes ahead")
    grow_horizon: bool = setting(flag, "start with a short horizon, which grows to that of gamma")
    rollout: int = setting(integer(), "steps from each environment in a batch")
    optimizer: str = setting(choice("optimizer", "adam", "rmsprop", "sgd"), "adam, rmsprop or sgd")
    optimizer_epsilon: float = setting(positive, "the optimizer's epsilon; for rmsprop, inside the root")
    max_grad_norm: float = setting(positive, "gradients are scaled down to this norm; inf for no limit")
    normalize_observations: bool = setting(flag, "standardise observations by their running statistics")
    normalize_rewards: bool = setting(flag, "divide rewards by the running deviation of their discounted sum")
    center_rewards: bool = setting(flag, "the critic learns only how far values lie from their common offset")
    weight_decay: float = setting(number(0, 1e6), "each step takes lr times this share off the weights", 0.0)
    central_critic: bool = setting(flag, "with several agents, critics also see the state of the game", False)

    def defaults(self, task: Task) -> dict[str, Any]:
        """Values for unset settings, and for the run's `envs`."""
        return {
            "envs": 16,
            "lr": 1e-3,
            "gamma": horizon.GAMMA,
            "limit_horizon": self.gamma is None,
            "grow_horizon": False,
            "center_rewards": False,
            "rollout": 32,
            "optimizer": "adam",
            "optimizer_epsilon": 1e-5,
            "max_grad_norm": 0.5,
            "normalize_observations": not task.own_model,
            "normalize_rewards": not task.pixels,
        }

    def update(self, learner: "Learner", batch: "Batch") -> None:
        """Set `batch.advantages` and `batch.returns`, then take steps with the learner."""
        raise NotImplementedError(f"{type(self).__name__} must define update(self, learner, batch).")

    def _discount(self, state: dict[str, float], batch: "Batch", progress: Progress) -> float:
        """Return the discount for the update on this batch."""
        limit = horizon.episodes_ahead(state, batch) if self.limit_horizon else math.inf
        if self.grow_horizon:
            limit = min(limit, horizon.growing(state, progress))
        return min(self.gamma, 1 - 1 / limit)

    def _heads(self) -> Heads:
        return Heads()

    def _check(self, architecture: Architecture) -> None:
        """Refuse spaces that it does not suit, and say what does."""

    def _new_state(self, weights: "np.ndarray") -> AlgorithmState:
        return AlgorithmState()

    def _epochs_at_once(self) -> int:
        """The most repeats that `update` asks of one `learner.epoch`, which shuffles them all ahead."""
        return 1

    def _parallelism(self) -> Parallelism:
        """The settings that are for the scheme, from the fields of the same names."""
        return Parallelism(
            **{k: v for k, v in vars(self).items() if k in Parallelism._fields and v is not None}
        )

    def __repr__(self) -> str:
        shown = {name: repr(value) for name, value in vars(self).items() if value is not None}
        shown |= {name: name_of(function) for name, function in functions_in(self).items()}
        chosen = (f"{name}={text}" for name, text in shown.items())
        return f"{type(self).__name__}({', '.join(chosen)})"


@dataclass(frozen=True, kw_only=True, repr=False)
class ActorCritic(Algorithm):
    gae_lambda: float = setting(number(0, 1), "decay of the advantage's trace; 1 gives n-step returns")
    entropy: Schedule = setting(read_schedule, "weight of the entropy bonus: a number or a schedule")
    saturation_penalty: Schedule = setting(
        read_schedule,
        "weight of a penalty on choices that are all but ruled out, and on means beyond a bound",
    )
    value_weight: float = setting(number(0, 1e6), "weight of the critic's mean squared error")
    normalize_advantages: bool = setting(flag, "standardise the advantages of each batch")

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "gae_lambda": 0.95,
            # An opponent takes play to states that a sure policy would never have learnt about.
            "entropy": 0.0 if task.continuous else 0.1 if task.self_play else 0.01 if task.pixels else 0.0,
            "saturation_penalty": 0.0,
            "value_weight": 0.5,
            "normalize_advantages": True,
        }


def loss_weights(settings: Any, learner: "Learner") -> dict[str, float]:
    """Return the present weights of the entropy, the critic's error and the saturation, as a `Loss` names them."""
    entropy, saturation = learner.now(settings.entropy), learner.now(settings.saturation_penalty)
    return {"entropy": entropy, "value": settings.value_weight, "saturation": saturation}


@dataclass(frozen=True, kw_only=True, repr=False)
class Asynchronous(Algorithm):
    scheme = "hogwild"

    lock: bool = setting(flag, "serialise reads and updates, so that no worker sees torn weights", False)
    envs_per_update: int = setting(integer(), "environments behind each gradient; 1 is the paper's form")
