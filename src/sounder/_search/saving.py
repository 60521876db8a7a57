"""A saved controller: one safetensors file, with everything but the arrays as JSON in its header."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from sounder._runs import seal
from sounder._runs.files import write_atomic
from sounder.errors import CheckpointError, SounderError

FORMAT = 1
"""Of saved controllers and search folders alike."""
_KEY = "sounder.controller"


def check_format(header: Mapping[str, Any], path: Path) -> None:
    if header["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has format {header['format']}, and this version of Sounder reads up to {FORMAT}. "
            "Upgrade Sounder."
        )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Around code that trusts a file's contents, so that a missing or misshapen entry names the file."""
    try:
        yield
    except SounderError:
        raise
    except OSError as error:
        raise CheckpointError(f"Could not read {path}: {error}.") from error
    except (LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} is damaged, or is another kind of file: {error!r}.") from error


def write_controller(path: Path, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    with contextlib.suppress(OSError):  # The write then fails too, and says why.
        path.parent.mkdir(parents=True, exist_ok=True)
    contiguous = {name: np.array(array, order="C") for name, array in arrays.items()}
    text = seal.sealed({"format": FORMAT, **header, "checksum": seal.checksum(contiguous)})
    write_atomic(path, safetensors.numpy.save(contiguous, {_KEY: text}))


def read_controller(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with reading(path), safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()[_KEY])
        check_format(header, path)
        header = seal.unsealed(header, path)
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if "checksum" in header and header.pop("checksum") != seal.checksum(arrays):
        raise CheckpointError(f"{path} is damaged: its checksum does not match.")
    return header, arrays
