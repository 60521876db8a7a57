"""Independent random streams from one seed."""

import random
import sys

import numpy as np


def derive(seed: int, stream: str, *indices: int) -> int:
    """A seed below 2**30 for the named stream, so that an index can be added and still fit an int32."""
    sequence = np.random.SeedSequence([seed, int.from_bytes(stream.encode()), len(indices), *indices])
    return int(sequence.generate_state(1)[0] >> 2)


def seed_globals(seed: int) -> None:
    """Seed `random`, `np.random` and, if this process has imported it, PyTorch."""
    random.seed(seed)
    np.random.seed(seed)
    if sys.modules.get("torch"):
        sys.modules["torch"].manual_seed(seed)
