"""What an algorithm is told of its problem, and what it may declare beside its heads."""

from dataclasses import dataclass
from typing import NamedTuple

from gymnasium import Space

from sounder._config import schema
from sounder._models.architecture import is_bounded
from sounder._specs.interface import Interface

ANCHOR = "anchor"
"""The name of the anchor network's weights."""
COST_RETURNS, STORED_COSTS = "cost_returns", "stored_costs"
"""The fields of a run with limits. A rollout has the targets of the costs' critics. A replayed step has its costs and
then a 1, so that a step from a log, whose fields are 0, is known to have none."""


class Task(NamedTuple):
    """All that defaults may depend on: the kinds of space, of model and of log, never the environment's name."""

    pixels: bool
    continuous_actions: int
    """The continuous numbers in an action."""
    memory: bool
    own_model: bool
    game: bool = False
    self_play: bool = False
    features: int = 0
    """The numbers in an observation, images aside. A list counts as its length and one item."""
    erratic_log: bool = False
    """Whether the run has a log in which an action says nothing of the next, as in random play."""
    durations: bool = False
    """Whether steps are discounted by the time that they took."""
    hidden: bool = False
    """Whether it is self-play in a game that hides something from a player, so that good play must be mixed."""
    lists: bool = False
    """Whether observations hold a sequence or a graph."""
    compiled: bool = False
    """Whether the environment runs as compiled code."""

    @property
    def continuous(self) -> bool:
        """Whether any part of an action is continuous."""
        return self.continuous_actions > 0


class Spaces(NamedTuple):
    """One policy's spaces, and their sizes as a batch holds them."""

    observation: Space
    action: Space
    features: int
    """The numbers in an observation, images aside."""
    choices: int
    """The discrete parts of an action."""
    options: int
    """The options of all those parts together."""
    continuous: int
    """The continuous numbers in an action."""
    bounded: bool
    """Whether each of those has two bounds."""
    limits: int = 0
    """The costs that have a limit."""
    images: bool = False
    """Whether an observation has any."""

    @classmethod
    def of(cls, interface: Interface) -> "Spaces":
        seen, actions = interface.observations, interface.actions
        sizes = seen.features, len(actions.sizes), actions.logits, actions.continuous
        return cls(
            seen.space, actions.space, *sizes, is_bounded(actions), len(interface.limits), bool(seen.images)
        )


@dataclass(frozen=True)
class TargetNetwork:
    """A second copy of the weights, which moves towards them by the share `tau`.

    It does so after each gradient step, or else once in `every` steps of the environments. If it `bootstraps`, it
    also values the observations at which a rollout is cut.
    """

    tau: float = 1.0
    every: int | None = None
    bootstraps: bool = False

    def __post_init__(self) -> None:
        schema.read("A target network's tau", schema.number(1e-9, 1), self.tau)
        if self.every is not None:
            schema.read("A target network's every", schema.integer(), self.every)
