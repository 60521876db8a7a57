"""What an algorithm is: settings, their defaults, what it declares, and an update."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from sounder._config.schedules import Progress, Schedule, functions_in, read_schedule
from sounder._config.schema import Settings, choice, flag, integer, number, positive, setting
from sounder._config.tree_search import TreeSearch
from sounder._envs.source import name_of
from sounder._learning import horizon
from sounder._learning.declarations import COST_RETURNS, STORED_COSTS, Spaces, TargetNetwork, Task
from sounder._models.architecture import Architecture
from sounder._models.heads import COST_VALUES, Deterministic, Head, Heads
from sounder._specs.interface import Interface
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._compiler.engines.optimizer import GroupOptions
    from sounder._data.batch import Batch

_SchemeName = Literal["synchronous", "distributed", "actor_learner", "hogwild", "replay", "offline"]
_TURNED_OFF_BY = {
    **{name: {"gamma"} for name in ("relative_gamma", "limit_horizon", "grow_horizon")},
    "rare_rewards": {"gamma", "gae_lambda", "normalize_advantages"},
    "bold_start": {"n_step", "pessimism"},
}
"""Settings that change what others mean, and so are on only while the user has given none of those."""
_SHORTEST_WITH_HINDSIGHT = 50


class Parallelism(NamedTuple):
    envs_per_update: int | None = None
    buffers: int = 2
    quorum: int | None = None
    lock: bool = False


@dataclass(frozen=True, kw_only=True)
class Algorithm(Settings):
    """The base of every algorithm. To write one, subclass it as a frozen dataclass and define `update`.

    A setting that is left as None gets its value from `defaults`. See docs/new-algorithms.md.
    """

    scheme: ClassVar[_SchemeName] = "synchronous"
    """The scheme says who runs `update`, and when (docs/new-algorithms.md#on-fresh-rollouts)."""
    longest_first_horizon: ClassVar[float] = 333
    """The most that `grow_horizon` starts from, in steps."""
    horizon_of_even_rewards: ClassVar[float] = math.inf
    """The most that `limit_horizon` allows early in a run whose rewards are spread evenly over its steps."""
    shortest_rollout: ClassVar[float] = 32
    """How far the default rollout may shrink, to keep a batch's size where there are more cores than `envs`."""

    keeps_limits: ClassVar[bool] = False
    """Whether its update weighs the costs of a run with `limits`. It then gets a critic for each."""

    lr: Schedule = setting(read_schedule, "learning rate: a number, linear:3e-4:0, or FILE.py:FUNCTION")
    gamma: float = setting(number(0, 1), "the discount (default: up to 0.999)")
    relative_gamma: bool = setting(
        flag,
        "with duration, gamma is for a mean step, not a unit of time (default: on unless gamma is given)",
    )
    limit_horizon: bool = setting(flag, "lower gamma where it would look more than four episodes ahead")
    grow_horizon: bool = setting(flag, "start with a short horizon, which grows to that of gamma")
    rollout: int = setting(integer(), "steps from each environment in a batch")
    optimizer: str = setting(
        choice("optimizer", "adam", "muon", "rmsprop", "sgd"), "adam, muon, rmsprop or sgd"
    )
    optimizer_epsilon: float = setting(positive, "the optimizer's epsilon; for rmsprop, inside the root")
    max_grad_norm: float = setting(positive, "gradients are scaled down to this norm; inf for no limit")
    normalize_observations: bool = setting(flag, "standardise observations by their running statistics")
    normalize_rewards: bool = setting(flag, "divide rewards by the running deviation of their discounted sum")
    center_rewards: bool = setting(flag, "the critic learns only how far values lie from their common offset")
    weight_decay: float = setting(number(0, 1e6), "each step takes lr times this share off the weights", 0.0)
    sparsity: float = setting(
        number(0, 1),
        "each step moves the weights of a first layer with over 64 inputs towards 0, by lr times this",
    )
    central_critic: bool = setting(flag, "with several agents, critics also see the state of the game", False)

    def defaults(self, task: Task) -> dict[str, Any]:
        """Return values for unset settings, and for the run's `envs`."""
        return {
            "envs": 16,
            "lr": 1e-3,
            "gamma": horizon.GAMMA,
            "relative_gamma": task.durations,
            "limit_horizon": True,
            "grow_horizon": False,
            "center_rewards": False,
            "rollout": 32,
            "optimizer": "adam",
            "optimizer_epsilon": 1e-5,
            "max_grad_norm": 0.5,
            "sparsity": 0.0,
            "normalize_observations": not task.own_model,
            "normalize_rewards": not task.pixels,
        }

    def update(self, learner: Any, batch: "Batch") -> None:
        """Learn from a fresh rollout, by taking steps with the `Learner`."""
        raise NotImplementedError(f"{type(self).__name__} must define update(self, learner, batch).")

    def heads(self, spaces: Spaces) -> Heads:
        """Declare what the network computes. Raise a `ConfigError` for spaces that the algorithm does not suit."""
        return Heads()

    def fields(self, spaces: Spaces) -> dict[str, int]:
        """Declare further numbers for each step, by name and width. `update` fills them, and a loss reads them."""
        return {}

    def target_network(self) -> TargetNetwork | None:
        """Declare a second copy of the weights, for `steps.target`."""
        return None

    def anchor_network(self) -> TargetNetwork | None:
        """Declare a slow copy of the weights, for `steps.anchor` and `steps.kl_from_anchor`. It needs `every`."""
        return None

    def optimizers(self) -> "dict[str, GroupOptions]":
        """Declare the groups of parameters that are stepped at another rate, or less often."""
        return {}

    def exploration(self, worker: int, progress: Progress) -> float | None:
        """Return how often a worker acts at random rather than greedily. With None, it draws from the policy."""
        return None

    def search(self) -> TreeSearch | None:
        """Declare a search for each move. A batch's `outputs` and `values` are then the search's."""
        return None

    def longest_horizon(self, episode: float) -> float:
        """Return the most steps that `limit_horizon` lets it look ahead, where episodes have this length."""
        return horizon.episodes_ahead(episode)

    def epochs_at_once(self) -> int:
        """Return the most repeats that `update` asks of one `learner.epoch`, so that their memory can be checked."""
        return 1

    def _heads(self, interface: Interface) -> Heads:
        """Return the declared heads, if they and the other declarations can work."""
        name, spaces = type(self).__name__, Spaces.of(interface)
        if not isinstance(heads := self.heads(spaces), Heads):
            raise ConfigError(f"{name}.heads must return sounder.learning.Heads, not {heads!r:.80}.")
        from_log = isinstance(self, Offline)
        if heads.q_values and spaces.continuous:
            raise ConfigError(
                f"{name} needs discrete actions, and some of these are continuous. "
                f"Use {'iql or td3+bc' if from_log else 'sac, td3 or ppo'}."
            )
        if isinstance(heads.policy, Deterministic) and spaces.choices:
            others = ("dqn or ppo", "bc") if interface.actions.picks else ("sac, dqn or ppo", "iql")
            raise ConfigError(
                f"{name} needs continuous actions, and some of these are discrete. Use {others[from_log]}."
            )
        if heads.critics and not spaces.bounded:
            raise ConfigError(
                f"{name} needs two bounds for each continuous action, and {spaces.action} lacks some. Give it "
                f"bounds, or use {'bc' if from_log else 'ppo'}."
            )
        if not isinstance(
            self, base := {"replay": OffPolicy, "offline": Offline}.get(self.scheme, Algorithm)
        ):
            raise ConfigError(
                f"For the scheme {self.scheme!r}, {name} must subclass sounder.learning.{base.__name__}."
            )
        if not spaces.limits:
            return heads
        if not self.keeps_limits or isinstance(
            self, Asynchronous
        ):  # Its workers would each have multipliers.
            raise ConfigError(f"{name} cannot keep limits. Use ppo, dppo, appo, impala, a2c or sac.")
        return heads.plus(Head(COST_VALUES, spaces.limits, "action" if heads.critics else "critic"))

    def _parallelism(self) -> Parallelism:
        """Return the settings that are for the scheme, from the fields of the same names."""
        return Parallelism(
            **{k: v for k, v in vars(self).items() if k in Parallelism._fields and v is not None}
        )

    def __repr__(self) -> str:
        shown = {name: repr(value) for name, value in vars(self).items() if value is not None}
        shown |= {name: name_of(function) for name, function in functions_in(self).items()}
        chosen = (f"{name}={text}" for name, text in shown.items())
        return f"{type(self).__name__}({', '.join(chosen)})"


def overridden(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return default or saved settings under those that the user has given, which are followed as they stand."""
    implied = {name: False for name, by in _TURNED_OFF_BY.items() if settings.get(name) and by & given.keys()}
    return {**settings, **implied, **given}


def declared_fields(algorithm: Algorithm, architecture: Architecture) -> dict[str, int]:
    fields = dict(algorithm.fields(Spaces.of(architecture.interface)))
    for name, width in fields.items():
        if not (isinstance(width, int) and width > 0):
            raise ConfigError(f"The field {name!r} needs a width of at least 1, not {width!r}.")
        if any(each.name == name for each in architecture.heads.extra):
            raise ConfigError(f"A field and a head are both named {name!r}. Rename one.")
    if count := len(architecture.interface.limits):
        fields |= {STORED_COSTS: count + 1} if architecture.heads.critics else {COST_RETURNS: count}
    return fields


@dataclass(frozen=True, kw_only=True, repr=False)
class Asynchronous(Algorithm):
    """An algorithm whose workers each make updates, on weights that they share."""

    scheme = "hogwild"

    lock: bool = setting(flag, "serialise reads and updates, so that no worker sees torn weights", False)
    envs_per_update: int = setting(integer(), "environments behind each gradient; 1 is the paper's form")


@dataclass(frozen=True, kw_only=True, repr=False)
class FromStoredSteps(Algorithm):
    """An algorithm that draws its minibatches from stored steps, in the caller's process."""

    minibatch: int = setting(integer(), "steps in each gradient, over all workers")
    n_step: int = setting(integer(), "rewards in a target, before it is bootstrapped")
    tau: float = setting(number(1e-9, 1), "the share by which a target network follows each gradient step")
    sequence: int = setting(integer(), "with memory, the steps of a minibatch that follow each other", 16)
    burn_in: int = setting(integer(0), "with memory, the steps before those that only refresh it", 8)

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "max_grad_norm": 10.0,
            "optimizer_epsilon": 1e-8,
            "minibatch": 32 if task.pixels and not task.memory else 128,
            "n_step": 3,
            "tau": 0.01,
        }

    def target_network(self) -> TargetNetwork | None:
        return TargetNetwork(self.tau)

    def update(self, learner: Any, batch: "Batch") -> None:
        learner.replay(self.loss, learner.remember(batch))

    def loss(self, steps: Any) -> Any:
        """Return the loss of some replayed `Steps`: a tensor, or one for each group of parameters that it trains."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, steps).")

    def _parallelism(self) -> Parallelism:
        """Return settings under which each worker's rollout is taken as it comes."""
        return Parallelism(envs_per_update=1)


@dataclass(frozen=True, kw_only=True, repr=False)
class Offline(FromStoredSteps):
    """An algorithm that learns from a log, with no environment. Subclass this, and write `loss`.

    The run's steps are gradient steps. An update takes `rollout` of them, and gets a batch with no valid step.
    """

    scheme: ClassVar[_SchemeName] = "offline"
    needs_rewards: ClassVar[bool] = True
    """Whether it refuses a log without rewards, and is given only the steps whose outcome the log shows."""

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {"envs": 1, "rollout": 100}


@dataclass(frozen=True, kw_only=True, repr=False)
class OffPolicy(FromStoredSteps):
    """An algorithm that learns from a replay buffer. Subclass this, and write `loss`."""

    scheme: ClassVar[_SchemeName] = "replay"

    replay_size: int = setting(integer(), "observations that the replay buffer holds")
    updates_per_step: float = setting(number(1e-6, 1e6), "gradient steps for each step of an environment")
    warmup: int = setting(integer(0), "steps before learning begins")
    random_warmup: bool = setting(flag, "act at random during the warm-up (with init, false)")

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "envs": 4,
            "rollout": 8,
            "replay_size": 200_000 if task.pixels or task.memory or task.lists else 1_000_000,
            "updates_per_step": 0.25 if task.pixels else 1.0,
            "warmup": 2000,
            "random_warmup": True,
        }

    def replay_window(self, stored: int) -> int:
        """Return how many of the observations that have been `stored` so far to keep, if `replay_size` allows."""
        return stored


@dataclass(frozen=True, kw_only=True, repr=False)
class QLearning(OffPolicy):
    """An off-policy algorithm that learns the values of actions, and so can learn from other goals than those set."""

    horizon_of_even_rewards = 200  # The error of a maximum over actions adds up over the whole horizon.

    hindsight: bool = setting(
        flag, "also replay steps as if a goal that was reached later had been set", False
    )

    def defaults(self, task: Task) -> dict[str, Any]:
        if self.hindsight and task.memory:
            raise ConfigError(
                "hindsight=True changes the goal of a step, and memory was formed under the old one."
            )
        # Later steps were aimed at the old goal, so they say little about the new one.
        return super().defaults(task) | ({"n_step": 1} if self.hindsight else {})

    def longest_horizon(self, episode: float) -> float:
        """Return one episode under hindsight. Its goals lie within that, and looking further lets values diverge."""
        return max(_SHORTEST_WITH_HINDSIGHT, episode) if self.hindsight else super().longest_horizon(episode)
