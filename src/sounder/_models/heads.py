"""The heads that an algorithm declares: what its network computes from an observation.

They are plain data and are saved with the agent, which therefore acts without the algorithm's code.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sounder.errors import ConfigError, _unknown

_MOST_CRITICS = 64
_PLACES = "policy", "critic", "own", "action"
VALUE_OF_A_NAT = 0.01
"""Where logits and action values stand in for each other, this much scaled reward is a difference of 1 in logits."""
COST_VALUES = "cost_values"
"""The head that has a critic for each limit."""


@dataclass(frozen=True)
class Stochastic:
    """A policy that draws from the `Model`'s distribution, whose deviation is the same for all observations."""

    def __str__(self) -> str:
        return "a stochastic policy"


@dataclass(frozen=True)
class Squashed:
    """A policy whose continuous actions are the tanh of a Gaussian, with a deviation for each observation."""

    def __str__(self) -> str:
        return "a squashed policy"


@dataclass(frozen=True)
class Deterministic:
    """A policy that gives one bounded action, and explores with Gaussian `noise` where -1 to 1 spans the bounds."""

    noise: float = field(default=0.1, compare=False)

    def __str__(self) -> str:
        return "a deterministic policy"


@dataclass(frozen=True)
class ActionValues:
    """A value for each discrete action, of which the agent takes the largest.

    With several `atoms`, such as quantiles, a value is their mean. With `dueling`, it is the value of the state plus
    an advantage, unless the user's whole network gives it. Advantages have their mean taken off, but under masks only
    with `legal_mean`, since a value then depends on which other actions are legal.
    """

    dueling: bool = False
    atoms: int = 1
    legal_mean: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        _require_count("atoms", self.atoms)

    def __str__(self) -> str:
        return "action values"


@dataclass(frozen=True)
class StateCritic:
    """A critic that values an observation."""

    def __str__(self) -> str:
        return "a critic of states"


@dataclass(frozen=True)
class ActionCritics:
    """`count` critics that each value an action. They are built in even beside the user's whole network.

    A continuous action is multiplied by `action_gain` on its way in, and a value by `value_gain` on its way out.
    A `categorical` critic gives the mean of a histogram instead, and `steps.critic_errors` trains it by cross-entropy.
    That suits values within about ±20, and is ignored if an action has discrete parts. Those three only set how fast a
    critic learns, so an agent that has them keeps its own.
    """

    count: int = 2
    layer_norm: bool = False
    action_gain: float = field(default=1.0, compare=False, repr=False)
    value_gain: float = field(default=1.0, compare=False, repr=False)
    categorical: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        _require_count("count", self.count, _MOST_CRITICS)

    def __str__(self) -> str:
        return "critics of actions"


@dataclass(frozen=True)
class Head:
    """One more output, of `width` numbers. Its parameters are a group of the same name.

    It is a linear layer on the last features of the policy or of the critic, which it then trains too, or on hidden
    layers of its `own`. Where the network has no such features, as the user's whole network has not, it gets its own.
    Beside critics of actions, a head on the "critic" reads all that they do but the action, their memory included.
    A head on the "action" is `width` further critics of actions.
    """

    name: str
    width: int = 1
    on: Literal["policy", "critic", "own", "action"] = "critic"

    def __post_init__(self) -> None:
        _require_count("width", self.width)
        if self.on not in _PLACES:
            raise _unknown("place of a head", self.on, _PLACES)


@dataclass(frozen=True)
class Parameter:
    """`width` numbers that start at zero and are learnt directly. They are a group, and belong to `group` too."""

    name: str
    width: int = 1
    group: Literal["policy", "critic"] = "critic"

    def __post_init__(self) -> None:
        _require_count("width", self.width)


class MeanConversion(NamedTuple):
    """From the means of an earlier policy to means that give the same actions. A row has a number for each action.

    The old action was the tanh of its mean, or that mean between `low` and `high`. Times `scale` plus `shift` it is
    on the new scale, where -1 to 1 spans the bounds.
    """

    from_tanh: bool
    to_tanh: bool
    low: tuple[float, ...]
    high: tuple[float, ...]
    scale: tuple[float, ...]
    shift: tuple[float, ...]


_TAKEN_NAMES = (
    "all",
    "policy",
    "critic",
    "log_std",
    "actor",
    "encoder",
    "network",
    "deviation",
    "value",
    "heads",
)


@dataclass(frozen=True)
class Heads:
    """What an algorithm needs of a network. The default is a stochastic policy beside a critic of states.

    `ActionValues` need no critic. Where actions have several discrete parts and are valued, `joint` gives each
    combination a value of its own. `width`, `activation`, `log_std` and `layer_norm` apply where the `Model` leaves
    them unset.
    """

    policy: Stochastic | Squashed | Deterministic | ActionValues = Stochastic()
    critic: StateCritic | ActionCritics | None = StateCritic()
    extra: tuple[Head | Parameter, ...] = ()
    joint: bool = True
    width: int = field(default=64, compare=False)
    activation: str = field(default="tanh", compare=False)
    log_std: float = field(default=-0.5, compare=False)
    layer_norm: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "extra", tuple(self.extra))
        _require_count("width", self.width)
        if self.q_values:
            if self.critics:
                raise ConfigError("ActionValues value the actions themselves, so they take no critic.")
            object.__setattr__(self, "critic", None)
        elif not isinstance(self.critic, StateCritic if self.policy == Stochastic() else ActionCritics):
            raise ConfigError(
                "A Stochastic policy needs a StateCritic, and a Squashed or Deterministic one needs ActionCritics."
            )
        if not self.critics and any(isinstance(each, Head) and each.on == "action" for each in self.extra):
            raise ConfigError("A head on the action needs ActionCritics beside it.")
        names = [each.name for each in self.extra]
        for name in names:
            if not str(name).isidentifier() or name in _TAKEN_NAMES or names.count(name) > 1:
                raise ConfigError(f"A head or a parameter needs a name of its own, and {name!r} is not one.")

    @property
    def q_values(self) -> bool:
        return isinstance(self.policy, ActionValues)

    @property
    def atoms(self) -> int:
        return self.policy.atoms if isinstance(self.policy, ActionValues) else 1

    @property
    def critics(self) -> int:
        """The number of critics that value an action."""
        return self.critic.count if isinstance(self.critic, ActionCritics) else 0

    def plus(self, *extra: Head | Parameter) -> "Heads":
        """Return these heads with some more."""
        return dataclasses.replace(self, extra=(*self.extra, *extra))

    def is_like(self, other: "Heads") -> bool:
        """Return whether the other has the same kinds of policy and critic, whatever their settings."""
        return type(self.policy) is type(other.policy)

    def __str__(self) -> str:
        return f"{self.policy} and {self.critic}" if self.critic else str(self.policy)

    def to_saved(self) -> dict[str, Any]:
        extra = [_described(each) for each in self.extra]
        critic = self.critic and _described(self.critic)
        return vars(self) | {"policy": _described(self.policy), "critic": critic, "extra": extra}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Heads":
        """Return what `to_saved` described. A description that is damaged raises."""
        extra = tuple(map(_built, saved["extra"]))
        critic = saved["critic"] and _built(saved["critic"])
        heads: dict[str, Any] = {"policy": _built(saved["policy"]), "critic": critic, "extra": extra}
        return cls(**saved | heads)


_KINDS = {
    kind.__name__: kind
    for kind in (
        Stochastic,
        Squashed,
        Deterministic,
        ActionValues,
        StateCritic,
        ActionCritics,
        Head,
        Parameter,
    )
}


def _described(head: Any) -> dict[str, Any]:
    return {"kind": type(head).__name__} | dataclasses.asdict(head)


def _built(described: dict[str, Any]) -> Any:
    return _KINDS[described["kind"]](**{name: x for name, x in described.items() if name != "kind"})


def _require_count(name: str, count: int, most: int = 2**31) -> None:
    if not (isinstance(count, int) and 1 <= count <= most):
        raise ConfigError(f"A head's {name} must be a whole number from 1 to {most:,}, not {count!r}.")
