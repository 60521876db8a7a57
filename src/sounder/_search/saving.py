"""A saved controller, which is a file of the kind that holds an agent, under a key of its own."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sounder._runs import checkpoints
from sounder.errors import CheckpointError, SounderError

_KEY = "sounder.controller"


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Surround code that trusts a file's contents, so that a missing or misshapen entry names the file."""
    try:
        yield
    except SounderError:
        raise
    except OSError as error:
        raise CheckpointError(f"Could not read {path}: {error}.") from error
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged, or is another kind of file: {error!r}.") from error


def write_controller(path: Path, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    with contextlib.suppress(OSError):  # The write then fails too, and says why.
        path.parent.mkdir(parents=True, exist_ok=True)
    checkpoints.write_file(path, checkpoints.Saved(header, arrays), _KEY)


def read_controller(path: Path) -> checkpoints.Saved:
    with reading(path):
        path.stat()
    return checkpoints.read(path, math.inf, _KEY)
