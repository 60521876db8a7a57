"""A policy that searches, as plain data that needs none of the search's kernels."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, cast

from sounder._agent.policy import Policy
from sounder._config.tree_search import TreeSearch
from sounder._models.network import Network
from sounder.errors import ConfigError


class Thinking(NamedTuple):
    """A search's settings, the discount that its network learnt with, and what that leaves out of every value."""

    search: TreeSearch
    gamma: float
    value_offset: float = 0.0


@dataclass
class SearchingPolicy(Policy):
    """A `Planner` as a player. `natures` has what is known of the environments that it has met."""

    thinking: Thinking = field(default=Thinking(TreeSearch(1), 1.0))
    natures: dict[Any, Any] = field(default_factory=dict)

    def for_seat(self, agent: Any) -> Self:
        """Return a policy that is told by its features which agent it plays, if this is one of those that share it."""
        return cast(Self, self.seated(None)) if str(agent) in self.architecture.interface.agents else self


def searching_policy(player: Any) -> SearchingPolicy | None:
    """Return the policy of a `Planner`, and None for any other player."""
    policy = getattr(player, "_policy", None)
    return policy if isinstance(policy, SearchingPolicy) else None


def require_searchable(network: Network) -> None:
    """Raise a `ConfigError` unless search can use this network."""
    architecture = network.architecture
    interface, actions = architecture.interface, architecture.interface.actions
    if actions.continuous or len(actions.sizes) > 1 or interface.next_masks:
        raise ConfigError(
            f"Search needs actions that are one Discrete or one Pick, with no next_action_mask, not {actions.space}."
        )
    if network.state or architecture.feedback:
        raise ConfigError(
            "Search values each state by itself, so its network can have no memory and no feedback."
        )
    if architecture.unseen:
        raise ConfigError(
            "Search may see only what the player does, and central_critic or critic_only sees more."
        )
    if interface.limits:
        raise ConfigError("Search seeks the highest return, so it would not keep the limits.")
    if interface.duration:
        raise ConfigError("Search discounts every move alike, so it cannot follow duration.")
