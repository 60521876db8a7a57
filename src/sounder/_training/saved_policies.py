"""A run's saved policies, in one form whether they play a game or a single agent."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sounder._runs import checkpoints, sb3_archive
from sounder._runs.checkpoints import Saved, grouped
from sounder._runs.folder import RunFolder
from sounder._specs import structure
from sounder._training.results import Run
from sounder._workers.machine import usable_memory
from sounder.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from sounder._agent.agent import Agent


@dataclass(frozen=True)
class SavedPolicies:
    """Each of the `parts` is a policy, and plays the agents at its place in `teams`. A single agent is named None.

    The file of a single agent is its one part. The file of a game has the parts side by side. `beside` is
    the description of a file that was read, with whatever else its writer put there.
    """

    teams: Sequence[list[Any]]
    parts: Sequence[Saved]
    opponents: Saved | None = None
    beside: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_offline(self) -> bool:
        """Whether it was last trained on a log alone."""
        return bool(self.first.state.get("agent", {}).get("offline"))

    @property
    def is_game(self) -> bool:
        return self.teams[0] != [None]

    @property
    def first(self) -> Saved:
        return self.parts[0]

    def by_agent(self) -> dict[str, Saved]:
        return {str(name): part for team, part in zip(self.teams, self.parts, strict=True) for name in team}

    def to_file(self) -> Saved:
        if not self.is_game:
            return self.first
        state: dict[str, Any] = {"policies": []}
        arrays: dict[str, Any] = {}
        for number, (team, part) in enumerate(zip(self.teams, self.parts, strict=True)):
            state["policies"].append(part.state | {"plays": list(map(structure.describe_key, team))})
            arrays |= grouped(str(number), part.arrays)
        if self.opponents:
            state["rivals"] = self.opponents.state
            arrays |= grouped("rivals", self.opponents.arrays)
        return Saved(state, arrays)

    @classmethod
    def from_file(cls, saved: Saved) -> "SavedPolicies":
        if "policies" not in saved.state:
            return cls([[None]], [saved], beside=saved.state)
        try:
            teams = [list(map(structure.build_key, state["plays"])) for state in saved.state["policies"]]
        except (LookupError, TypeError) as error:
            raise CheckpointError(f"The saved policies are damaged: {error!r}.") from error
        if not teams:
            raise CheckpointError("The saved policies are damaged: there is none.")
        parts = [Saved(state, saved.group(str(n))) for n, state in enumerate(saved.state["policies"])]
        opponents = Saved(saved.state["rivals"], saved.group("rivals")) if "rivals" in saved.state else None
        return cls(teams, parts, opponents, saved.state)


@dataclass(frozen=True)
class Partial:
    """An `init` that takes as much of an agent, or of one saved at a path, as fits the new spaces and model.

    See docs/starting.md.
    """

    agent: "Agent | Mapping[Any, Agent] | Run | str | os.PathLike[str]"


def read_init(init: Any) -> SavedPolicies:
    agent = init.agent if isinstance(init, Partial) else init
    if isinstance(agent, Run):
        agent = agent.agents or agent.agent
    if not isinstance(agent, Mapping):
        return (
            SavedPolicies([[None]], [agent._policy.to_saved()])
            if hasattr(agent, "_policy")
            else read_saved(agent)
        )
    if not agent or not all(hasattr(each, "_policy") for each in agent.values()):
        raise ConfigError("As init, a dict must have an Agent for each of some agents, as run.agents does.")
    return SavedPolicies([[name] for name in agent], [each._policy.to_saved() for each in agent.values()])


def read_saved(path: Any, checkpoint: str | int | None = None) -> SavedPolicies:
    """Return the policies in a run folder, in one of its checkpoints, or in a saved agent's file."""
    sb3_archive.refuse_loaded(path)
    try:
        folder = RunFolder(path)
    except TypeError:
        raise ConfigError(f"Expected the path of a run folder or a saved agent, not {path!r}.") from None
    sb3_archive.refuse(folder.path)
    if not folder.path.exists():
        raise CheckpointError(f"There is no run folder or saved agent at {folder.path}.")
    if folder.path.is_file() or checkpoints.is_checkpoint(folder.path):
        return SavedPolicies.from_file(checkpoints.read(folder.path, usable_memory()))
    return SavedPolicies.from_file(folder.read_checkpoint(checkpoint, usable_memory()))
