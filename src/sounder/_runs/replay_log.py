"""A replay buffer on disk: `FIRST-END.safetensors` has the rows from one position up to another.

Each row is written once, by a thread of its own, and all checkpoints share the files.
"""

import re
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from sounder._runs import checkpoints, files
from sounder.errors import CheckpointError

_NAME = re.compile(r"(\d{12})-(\d{12})\.safetensors")
Rows = dict[str, np.ndarray]


class ReplayLog:
    """`end` is the position up to which rows have been handed over."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.end = folder, 0
        self._writer = ThreadPoolExecutor(1, "sounder-replay")
        self._writing: tuple[Future[None], int] | None = None
        """The write that is under way, and the `end` to go back to if it fails."""

    def append(self, first: int, rows: Rows, layout: dict[str, Any]) -> None:
        """It waits only if the last file is still being written. `layout` is kept with the rows, to read them by."""
        self.wait()
        self._writing = self._writer.submit(self._write, first, checkpoints.Saved(layout, rows)), self.end
        self.end = first + len(rows["kind"])

    def wait(self) -> None:
        """Until all that was handed over is on the disk. What failed to get there must be handed over again."""
        if self._writing:
            (future, before), error = self._writing, self._writing[0].exception()
            self._writing, self.end = None, before if error else self.end
            future.result()

    def read(self, first: int, end: int, memory: float) -> Iterator[tuple[int, checkpoints.Saved]]:
        """The files that cover these positions, each with its first. One that is damaged is left out."""
        self.end = end
        for (start, stop), path in self._files().items():
            if first < stop <= end:
                try:
                    yield start, checkpoints.read(path, memory)
                except CheckpointError as error:
                    warnings.warn(str(error), stacklevel=2)

    def keep_only(self, first: int) -> None:
        """Delete the files from before this position, and those that a killed run wrote after its last checkpoint."""
        for (_, stop), path in self._files().items():
            if not first < stop <= self.end:
                files.when_free(path.unlink)

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, first: int, saved: checkpoints.Saved) -> None:
        path = self._folder / f"{first:012d}-{first + len(saved.arrays['kind']):012d}.safetensors"
        with files.writing(path):
            self._folder.mkdir(parents=True, exist_ok=True)
        checkpoints.write_file(path, saved)

    def _files(self) -> dict[tuple[int, int], Path]:
        names = ((_NAME.fullmatch(path.name), path) for path in sorted(self._folder.glob("*")))
        return {(int(name[1]), int(name[2])): path for name, path in names if name}
