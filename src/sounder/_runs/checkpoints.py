"""Saved state: named arrays in safetensors, and a JSON description that carries the format version.

A checkpoint is a folder of `state.json` and `arrays.safetensors`. A saved agent is one safetensors file with
the JSON in its header, and so is a search's controller, under another key.
"""

import contextlib
import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from sounder._runs import files, seal
from sounder.errors import CheckpointError

FORMAT = 3
"""Format 1 lacks some settings, which take their defaults. Its readers would refuse them as damage."""
_STATE, _ARRAYS, _HEADER_KEY = "state.json", "arrays.safetensors", "sounder"


class NewerFormat(CheckpointError):
    """Not damage, so it is no reason to fall back on an older checkpoint."""


class Saved(NamedTuple):
    state: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def group(self, prefix: str) -> dict[str, np.ndarray]:
        """The arrays named `prefix/...`, by the rest of their names."""
        return {
            name[len(prefix) + 1 :]: a for name, a in self.arrays.items() if name.startswith(f"{prefix}/")
        }


def grouped(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def require_known_format(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version < 1:
        raise CheckpointError(f"{path} is damaged or is not Sounder's: it has no format version.")
    if version > FORMAT:
        raise NewerFormat(
            f"{path} has format {version}, and this Sounder reads up to {FORMAT}. Upgrade Sounder."
        )


def _encode(saved: Saved) -> tuple[str, dict[str, np.ndarray]]:
    arrays = {name: np.asarray(array, order="C") for name, array in saved.arrays.items()}
    return seal.sealed({"format": FORMAT, "checksum": seal.checksum(arrays), **saved.state}), arrays


def write_file(path: Path, saved: Saved, key: str = _HEADER_KEY) -> None:
    state, arrays = _encode(saved)
    files.write_atomic(path, safetensors.numpy.save(arrays, {key: state}))


def write_folder(path: Path, saved: Saved) -> None:
    """The folder appears whole or not at all."""
    state, arrays = _encode(saved)
    partial = path.with_name(f".{path.name}.partial")
    with files.writing(path), contextlib.ExitStack() as afterwards:
        afterwards.callback(shutil.rmtree, partial, ignore_errors=True)
        partial.mkdir(parents=True, exist_ok=True)
        files.write_atomic(partial / _ARRAYS, safetensors.numpy.save(arrays))
        files.write_atomic(partial / _STATE, state.encode())
        files.sync_folder(partial)
        files.when_free(partial.rename, path)
        files.sync_folder(path.parent)


def is_checkpoint(path: Path) -> bool:
    return (path / _STATE).exists()


def _checked(state: dict[str, Any], file: Path) -> dict[str, Any]:
    require_known_format(state.get("format"), file)
    return seal.unsealed(state, file)


def read(path: Path, memory: float, key: str = _HEADER_KEY) -> Saved:
    """A checkpoint folder or a saved agent, if it is whole and smaller than `memory` bytes."""
    state = _checked(files.read_json(path / _STATE), path / _STATE) if path.is_dir() else None
    file = path if state is None else path / _ARRAYS
    try:
        if (size := file.stat().st_size) > memory / 2:
            raise CheckpointError(
                f"{file} is {size / 1e9:,.1f} GB, too large for {memory / 1e9:,.1f} GB of memory."
            )
        with safetensors.safe_open(file, "numpy") as opened:
            if state is None:
                state = _checked(dict(json.loads((opened.metadata() or {}).get(key, "{}"))), path)
            arrays = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{file} is damaged or is not Sounder's: {error}.") from error
    may_lack_one = key != _HEADER_KEY and state["format"] == 1  # The first controllers had no checksum.
    if state.get("checksum") != seal.checksum(arrays) and ("checksum" in state or not may_lack_one):
        raise CheckpointError(f"{file} is damaged: its checksum does not match.")
    return Saved(state, arrays)
