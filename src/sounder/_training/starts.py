"""Which saved policy each policy of a new run starts from. Agents go by their names, and newcomers by their roles."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sounder._rollout.mapping import PolicyMapping
from sounder._runs import seal
from sounder._runs.checkpoints import Saved
from sounder._training.saved_policies import SavedPolicies
from sounder.errors import ConfigError


class Start(NamedTuple):
    """A saved policy, if there is one, and what to tell the user of the choice.

    If that policy was shared, `seats` names the old agent that each of the new agents goes on from.
    """

    saved: Saved | None
    seats: Sequence[str | None] = (None,)
    notes: Sequence[str] = ()


def for_teams(saved: SavedPolicies | None, teams: Sequence[Sequence[Any]]) -> list[Start]:
    """Return a start for each team of agents that share a policy. A single agent's policy serves for any."""
    if saved is None:
        return [Start(None)] * len(teams)
    names = [list(map(str, team)) for team in teams]
    if not saved.is_game:
        return [_for_team(saved.first, {}, team) for team in names]
    parts = saved.by_agent()
    sources = [next((parts[name] for name in team if name in parts), None) for team in names]
    if not any(sources):
        raise ConfigError(
            f"init has {', '.join(parts)}, and the agents that learn here are "
            f"{', '.join(name for team in names for name in team)}. Say who starts from whom, as in "
            f"init={{{names[0][0]!r}: agents[{next(iter(parts))!r}]}}, where agents is run.agents or sounder.load(RUN)."
        )
    return [
        _for_team(source, parts, team)
        if source
        else Start(None, notes=[f"It has nothing for {', '.join(team)}, so that is untrained."])
        for source, team in zip(sources, names, strict=True)
    ]


def policies_kept_apart(saved: SavedPolicies, mapping: PolicyMapping, given: Any) -> dict[Any, Any] | None:
    """Return `policies` under which agents that had separate policies keep them, if they would otherwise share one."""
    if callable(given) or not saved.is_game:
        return None
    chosen = {str(name): value for name, value in (given or {}).items() if value is not None}
    digests = {name: _digest(part) for name, part in saved.by_agent().items()}
    more: dict[str, str] = {}
    for places in mapping.policies.values():
        team = [str(mapping.agents[place]) for place in places]
        known = [name for name in team if name in digests]
        if team[0] not in chosen and len({digests[name] for name in known}) > 1:
            leaders = {digests[name]: name for name in reversed(known)}
            more |= {name: leaders[digests[_nearest(name, known)]].replace("/", "_") for name in team}
    return chosen | more if more else None


def _for_team(source: Saved, parts: Mapping[str, Saved], team: list[str]) -> Start:
    shared_by, own_seat = _seats(source)
    digest, seats = _digest(source), dict[str, str | None](zip(shared_by, shared_by, strict=True))
    for name in team:
        if name in parts and _digest(parts[name]) == digest:
            seats[name] = _seats(parts[name])[1] or name
    if not parts:
        return Start(source, [seats.get(name, own_seat) for name in team])
    models = {name: _nearest(name, seats) for name in team}
    notes = [
        f"{name} loses its own policy, since it now shares that of {model}."
        if name in parts
        else f"{name} starts as {model}."
        for name, model in models.items()
        if name != model
    ]
    return Start(source, [seats[model] for model in models.values()], notes)


def _nearest(name: str, known: Iterable[str]) -> str:
    """Return the name itself if it is known, or else the first with its role, or else the first."""
    return max(known, key=lambda other: (other == name, _role(other) == _role(name)))


def _role(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _digest(saved: Saved) -> int:
    """Return what tells policies apart. A dict of agents has a copy of a shared policy for each of them."""
    return seal.checksum(saved.group("weights"))


def _seats(saved: Saved) -> tuple[list[str], str | None]:
    """Return the agents that shared this policy, and the one that `Policy.seated` made this copy for."""
    from sounder._agent.policy import saved_architecture

    interface = saved_architecture(saved, None)[0].interface
    identity, mean = interface.observations.identity, saved.arrays.get("scaling/mean")
    places = interface.observations.distinct_columns(interface.observations.features)
    flags = mean[places[identity.columns]] if identity and mean is not None else ()
    return interface.agents, next(
        (name for name, flag in zip(interface.agents, flags, strict=False) if flag), None
    )
