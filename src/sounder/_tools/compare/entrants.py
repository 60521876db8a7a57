"""From what the user names to players: one for each seed."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sounder._agent.agent import Agent
from sounder._api import load
from sounder._config import user_code
from sounder._envs.source import name_of
from sounder._rollout.mapping import RANDOM, as_player
from sounder._runs.config import flat
from sounder._runs.folder import RunFolder
from sounder._tools.limits import limits_of, strictest
from sounder._tools.report.setups import differing
from sounder._training.results import Run
from sounder.errors import ConfigError

_KINDS = (
    "an Agent, a Run, the path of an agent, of a run or of a folder of seeds, a function from an observation to an "
    "action, 'random', or a list of those, one for each seed. In a game it may be a dict with a player for each agent"
)
_OF_A_SETUP = ("algo.", "model.", "limits.")


@dataclass
class Entrant:
    """Each of the `players` is a seed, as `evaluate` takes it. `configs` are those of the seeds that have folders."""

    name: str
    players: list[Any] = field(default_factory=list)
    configs: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    limits: dict[str, float] = field(default_factory=dict)
    duration: str | None = None
    """The number in `info` that its agents were discounted by."""


def read_entrants(given: Any, checkpoint: str | int | None, model: Any) -> list[Entrant]:
    """Return the entrants in a dict by name, or in a list, in which each is named by its path or its function."""
    if isinstance(given, Mapping):
        named = [(str(name), each) for name, each in given.items()]
    elif isinstance(given, list | tuple):
        named = [(_name(each), each) for each in given]
    else:
        raise ConfigError(f"compare takes a dict of players by name, or a list of them, not {given!r:.80}.")
    if not (names := [name for name, _ in named]):
        raise ConfigError("There is nobody to compare. Give at least one player.")
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"Two players are called {name!r}. Give each a name of its own.")
    return [_entrant(name, each, checkpoint, model) for name, each in named]


def duration_of(entrants: Sequence[Entrant]) -> str | None:
    """Return the name of a step's duration, if any of these was trained with one."""
    return next((each.duration for each in entrants if each.duration), None)


def searching(player: Any, simulations: Any) -> Any:
    """Return an `Agent`, or each in a dict, as a `Planner`. Any other player stays as it is."""
    from sounder._planning.planner import Planner

    if isinstance(player, Mapping):
        return {name: searching(each, simulations) for name, each in player.items()}
    return Planner(player, simulations) if isinstance(player, Agent) else player


def _name(given: Any) -> str:
    place = getattr(given, "path", None) or given
    return str(place) if isinstance(place, str | os.PathLike) else name_of(given)


def _entrant(name: str, given: Any, checkpoint: str | int | None, model: Any) -> Entrant:
    entrant, seeds = Entrant(name), list(_seeds(name, given))
    if not seeds:
        raise ConfigError(f"The list of seeds for {name!r} is empty.")
    for seed in seeds:
        path = seed.path if isinstance(seed, Run) else seed if isinstance(seed, Path) else None
        config = RunFolder(path).config() if path and RunFolder(path).config_file.exists() else None
        if config is not None:
            entrant.configs.append((name, config))
        if isinstance(seed, Run) and checkpoint in (None, "best" if seed.agent.limits else "latest"):
            player = seed.agents or seed.agent
        elif isinstance(seed, Run) and not path:
            raise ConfigError(f"The run {name!r} has no folder, so it has no checkpoint {checkpoint!r}.")
        else:
            player = load(path, checkpoint=checkpoint, model=model) if path else seed
        entrant.players.append(player)
        entrant.limits = strictest([entrant.limits, limits_of(player, config)])
        for each in player.values() if isinstance(player, Mapping) else [player]:
            if isinstance(each, Agent):
                entrant.duration = entrant.duration or each._policy.architecture.interface.duration
    return entrant


def _seeds(name: str, given: Any) -> Iterator[Any]:
    """Yield each seed, as a `Run`, a path or a player."""
    if isinstance(given, Run) or as_player(given) is not None:
        yield given
    elif isinstance(given, Mapping) and given and all(as_player(x) is not None for x in given.values()):
        yield dict(given)
    elif isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        if isinstance(given, str) and not path.exists() and _names_code(given):
            yield from _seeds(name, user_code.import_object(given))
        elif not path.exists():
            raise ConfigError(
                f"There is no run or saved agent at {path}. A player may also be {RANDOM!r} or FILE.py:FUNCTION."
            )
        else:
            yield from _runs_in(path)
    elif isinstance(given, Sequence) and not isinstance(given, bytes):
        for each in given:
            yield from _seeds(name, each)
    else:
        raise ConfigError(f"The player {name!r} must be {_KINDS}. It cannot be {given!r:.80}.")


def _names_code(text: str) -> bool:
    place, _, name = text.rpartition(":")
    return bool(place) and name.isidentifier()


def _runs_in(path: Path) -> list[Path]:
    """Return the seeds in a folder of seeds, or else the path itself."""
    if RunFolder(path).holds_run() or not (files := sorted(path.glob("[!.]*/config.toml"))):
        return [path]
    runs = sorted((file.parent for file in files), key=lambda run: (len(run.name), run.name))
    if not all(run.name.startswith("seed") for run in runs):
        settings = differing([flat(RunFolder(run).config()) for run in runs])
        if names := [name for name in settings if name.startswith(_OF_A_SETUP)]:
            raise ConfigError(
                f"The runs in {path} are not seeds of one setup: they differ in {', '.join(names[:3])}. Name each "
                f"as a player of its own, such as {runs[0]}."
            )
    return runs
