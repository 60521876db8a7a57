"""Who plays each agent of an environment: a policy that learns, or a fixed player."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from sounder._config.self_play import SelfPlay
from sounder._data.batch import Batch
from sounder._data.metrics import Metrics
from sounder._envs.source import name_of
from sounder._runs import sb3_archive
from sounder._specs.interface import Interface
from sounder.errors import ConfigError, _unknown

if TYPE_CHECKING:
    from sounder._agent.policy import Policy

RANDOM: Literal["random"] = "random"


@dataclass(frozen=True)
class PolicyMapping:
    """Agents are known by their places in `agents`. The one agent of a Gymnasium environment is named None."""

    agents: list[Any]
    policies: dict[str, list[int]]
    fixed: dict[int, "Policy | Callable[..., Any] | Literal['random']"]
    self_play: SelfPlay | None = None

    @property
    def is_game(self) -> bool:
        return self.agents[0] is not None

    @property
    def names(self) -> dict[str, str]:
        """A game's agents, each with its policy's name or else "random". The user's fixed players are left out."""
        if not self.is_game:
            return {}
        named = {place: name for name, places in self.policies.items() for place in places}
        named |= {place: RANDOM for place, player in self.fixed.items() if isinstance(player, str)}
        return {str(self.agents[place]): named[place] for place in sorted(named)}

    @property
    def code(self) -> str:
        """A description of the user's fixed players."""
        own = {place: player for place, player in self.fixed.items() if not isinstance(player, str)}
        return ", ".join(
            f"{self.agents[p]}: {name_of(x) if callable(x) else 'an agent'}" for p, x in own.items()
        )

    def log_episodes(self, batch: Batch, metrics: Metrics) -> None:
        """Log the episodes that ended in a batch. Those of a game span policies, so its collector counts them."""
        metrics.log_discounted_returns(batch)
        metrics.run.log_costs(batch)
        if not self.is_game:
            metrics.add_episodes(batch)


ONE_AGENT = PolicyMapping([None], {"": [0]}, {})


class Players(NamedTuple):
    """A player for each agent, by name. An episode's return is the mean over those that are `scored`."""

    by_agent: Mapping[Any, Any]
    scored: Sequence[Any]


def player_of(given: Any) -> Any:
    """Return the player, or the `Players`, for what the user gave to `evaluate`."""
    for each in given.values() if isinstance(given, Mapping) else [given]:
        if as_player(each) is None:
            raise ConfigError(
                "evaluate takes an Agent, such as run.agent or sounder.load(path), a function from an observation to "
                f"an action, or 'random'; or in a game a dict of those, by agent. It cannot take {each!r:.80}."
            )
    if isinstance(given, Mapping):
        return Players({name: as_player(each) for name, each in given.items()}, list(given))
    return as_player(given)


def as_player(given: Any) -> Any:
    """Return an `Agent` as its policy, a function or "random" as it is, and anything else as None."""
    if hasattr(given, "_policy"):
        return given._policy
    sb3_archive.refuse_loaded(given)
    return given if callable(given) or (isinstance(given, str) and given == RANDOM) else None


def by_place(given: Mapping[Any, Any], agents: Sequence[Any]) -> dict[int, Any]:
    """Return a mapping by agents' names as one by their places. A saved name is text, whatever the agent's own is."""
    places = {str(name): place for place, name in enumerate(agents)}
    for name in given:
        if str(name) not in places:
            raise _unknown("agent", str(name), places)
    return {places[str(name)]: value for name, value in given.items()}


def map_policies(
    agents: list[Any], interfaces: list[Interface], given: Any, self_play: SelfPlay | None
) -> PolicyMapping:
    """`given` is what the user gave as `policies`. The agents that it leaves out share by their spaces."""
    if agents == ONE_AGENT.agents:
        return ONE_AGENT
    if callable(given):
        given = {name: given(name) for name in agents}
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"policies must be a dict or a function, from an agent's name, not {given!r:.80}.")
    chosen = {place: value for place, value in by_place(given or {}, agents).items() if value is not None}
    fixed = {place: player for place, value in chosen.items() if (player := as_player(value)) is not None}
    policies: dict[str, list[int]] = {}
    for place in sorted(chosen.keys() - fixed.keys()):
        if not isinstance(name := chosen[place], str | int) or not str(name) or "/" in str(name):
            raise ConfigError(
                f"The policy of {agents[place]!r} must be a name without a /, an Agent, a function or 'random', "
                f"not {name!r:.80}."
            )
        policies.setdefault(str(name), []).append(place)
        first = policies[str(name)][0]
        if problem := interfaces[first].mismatch(interfaces[place]):
            raise ConfigError(
                f"The policy {name!r} of {agents[first]!r} cannot play {agents[place]!r} too: {problem}."
            )
    rest = [place for place in range(len(agents)) if place not in chosen]
    while rest:
        alike = [place for place in rest if interfaces[place] == interfaces[rest[0]]]
        policies[_common_name([str(agents[place]) for place in alike], policies)] = alike
        rest = [place for place in rest if place not in alike]
    if not policies:
        raise ConfigError("Every agent has a fixed player, so there is nothing to train.")
    if self_play and sum(map(len, policies.values())) < 2:
        raise ConfigError("self_play needs at least two agents that learn.")
    return PolicyMapping(agents, dict(sorted(policies.items(), key=lambda item: item[1])), fixed, self_play)


def _common_name(agents: list[str], taken: Mapping[str, Any]) -> str:
    stem = re.sub(r"[\W_\d]+$", "", os.path.commonprefix(agents))  # noqa: RUF071  # They are no paths.
    candidates = (stem, agents[0], *(f"policy_{n}" for n in range(len(taken) + 1)))
    return next(name for name in candidates if name and name not in (*taken, RANDOM) and "/" not in name)
