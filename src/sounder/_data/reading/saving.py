"""A dataset as one safetensors file, with its spaces and columns in the header."""

import dataclasses
from pathlib import Path
from typing import Any

from sounder._data import ragged
from sounder._data.trajectories import Trajectories
from sounder._runs import checkpoints
from sounder._specs.interface import Interface
from sounder._workers.machine import usable_memory
from sounder.errors import CheckpointError

_KEY = "sounder-dataset"
_OPTIONAL: dict[str, Any] = dict.fromkeys(("rewards", "masks", "final_masks"))


def write(
    path: Path, steps: Trajectories, interface: Interface, guessed: tuple[str, ...], bounds_are_inferred: bool
) -> None:
    arrays: dict[str, Any] = {}
    for name, part in vars(steps).items():
        if isinstance(part, dict):
            arrays |= checkpoints.grouped(name, ragged.stored(_space_of(name, interface), part))
        elif part is not None:
            arrays[name] = part
    state = {"interface": dataclasses.asdict(interface), "guessed": guessed, "inferred": bounds_are_inferred}
    checkpoints.write_file(path, checkpoints.Saved(state, arrays), _KEY)


def _space_of(part: str, interface: Interface) -> Any:
    return interface.actions.space if part == "actions" else interface.observations.space


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def read(path: Path) -> tuple[Trajectories, Interface, tuple[str, ...], bool]:
    with path.open("rb") as file:
        if _KEY.encode() not in file.read(64):
            raise CheckpointError(
                f"{path} is not a file that Dataset.save wrote. For an agent, use sounder.load."
            )
    saved = checkpoints.read(path, 2 * usable_memory(), _KEY)
    try:
        interface = Interface.from_saved(saved.state["interface"])
        parts: dict[str, Any] = {name: array for name, array in saved.arrays.items() if "/" not in name}
        for name in ("observations", "finals", "actions"):
            parts[name] = ragged.restored(_space_of(name, interface), saved.group(name))
        guessed, are_inferred = tuple(saved.state["guessed"]), bool(saved.state["inferred"])
        return Trajectories(**_OPTIONAL | parts), interface, guessed, are_inferred
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged: {error!r}.") from error
