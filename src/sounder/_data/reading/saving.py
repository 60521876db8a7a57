"""A dataset as one safetensors file, with its spaces and columns in the header."""

import dataclasses
from pathlib import Path
from typing import Any

from sounder._data.trajectories import Trajectories
from sounder._runs import checkpoints
from sounder._specs import structure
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
            arrays |= {f"{name}/{n}": array for n, array in enumerate(part.values())}
        elif part is not None:
            arrays[name] = part
    state = {"interface": dataclasses.asdict(interface), "guessed": guessed, "inferred": bounds_are_inferred}
    checkpoints.write_file(path, checkpoints.Saved(state, arrays), _KEY)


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
        observed, acted = interface.observations.space, interface.actions.space
        for name, space in (("observations", observed), ("finals", observed), ("actions", acted)):
            leaves = enumerate(structure.leaves(space))
            parts[name] = {place: saved.arrays[f"{name}/{n}"] for n, (place, _) in leaves}
        guessed, are_inferred = tuple(saved.state["guessed"]), bool(saved.state["inferred"])
        return Trajectories(**_OPTIONAL | parts), interface, guessed, are_inferred
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged: {error!r}.") from error
