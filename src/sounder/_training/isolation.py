"""What a trainer needs of its process, borrowed for each of its turns and given back."""

import random
import sys
from typing import Any

import numpy as np


class Isolation:
    """A trainer's own copy of the global generators, in force inside `with`.

    They begin as the process has them when this is made.
    """

    def __init__(self) -> None:
        self._aside = self._read()

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *exception: object) -> None:
        self._swap()

    def _read(self) -> tuple[Any, ...]:
        torch = sys.modules.get("torch")
        return random.getstate(), np.random.get_state(), torch and torch.get_rng_state()

    def _swap(self) -> None:
        (python, numpy, torch), self._aside = self._aside, self._read()
        random.setstate(python)
        np.random.set_state(numpy)
        if torch is not None:
            sys.modules["torch"].set_rng_state(torch)
