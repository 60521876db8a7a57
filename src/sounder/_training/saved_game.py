"""The saved form of a game's policies: each in the form of a single agent, side by side."""

from collections.abc import Sequence
from typing import Any

from sounder._runs.checkpoints import Saved, grouped
from sounder._specs import structure
from sounder.errors import CheckpointError


def join(parts: Sequence[tuple[Sequence[Any], Saved]], rivals: Saved | None = None) -> Saved:
    """Each part is a policy, after the agents that it plays."""
    state: dict[str, Any] = {
        "policies": [
            saved.state | {"plays": list(map(structure.describe_key, agents))} for agents, saved in parts
        ]
    }
    arrays = {k: v for n, (_, saved) in enumerate(parts) for k, v in grouped(str(n), saved.arrays).items()}
    if rivals:
        return Saved(state | {"rivals": rivals.state}, arrays | grouped("rivals", rivals.arrays))
    return Saved(state, arrays)


def is_game(saved: Saved) -> bool:
    return "policies" in saved.state


def parts_of(saved: Saved) -> list[tuple[list[Any], Saved]]:
    """Undo `join`."""
    try:
        parts = [
            (list(map(structure.build_key, state["plays"])), Saved(state, saved.group(str(n))))
            for n, state in enumerate(saved.state["policies"])
        ]
    except (LookupError, TypeError) as error:
        raise CheckpointError(f"The saved policies are damaged: {error!r}.") from error
    if not parts:
        raise CheckpointError("The saved policies are damaged: there is none.")
    return parts


def first_part(saved: Saved) -> Saved:
    return parts_of(saved)[0][1] if is_game(saved) else saved


def rivals_in(saved: Saved) -> Saved | None:
    return Saved(saved.state["rivals"], saved.group("rivals")) if "rivals" in saved.state else None
