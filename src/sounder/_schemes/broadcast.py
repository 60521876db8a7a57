"""The newest weights and all that goes with them: one writer, many readers, and no lock to die holding."""

import time
from collections.abc import Mapping

import numpy as np

from sounder._kernels.atomics import read_sequence, write_sequence
from sounder._workers.pool import Pool

Arrays = Mapping[str, np.ndarray]


class Broadcast:
    """A sequence lock: the count is odd during a write, and a reader that saw it change reads again."""

    def __init__(self, pool: Pool, like: Arrays) -> None:
        fields = {name: (array.shape, array.dtype) for name, array in like.items()}
        self.block = pool.block({"sequence": ((1,), np.int64), **fields})

    def publish(self, arrays: Arrays) -> None:
        own = self.block.arrays
        write_sequence.unchecked(own["sequence"], 2 * self.block.version + 1)
        for name, array in arrays.items():
            own[name][...] = array
        self.block.version += 1
        write_sequence.unchecked(own["sequence"], 2 * self.block.version)

    def read(self, into: Arrays, seen: int) -> int:
        """Copy out one whole publication, unless it is the one `seen`. Returns its number."""
        own = self.block.arrays
        while (sequence := read_sequence.unchecked(own["sequence"])) != seen:
            if sequence % 2:
                time.sleep(0)
                seen = -1
                continue
            for name, array in into.items():
                array[...] = own[name]
            seen = sequence
        return seen
