"""How a built-in parameter starts. The layer that adds one says which of these it takes, or else it starts at zero."""

import math
from typing import NamedTuple

import numpy as np


class Orthogonal(NamedTuple):
    gain: float

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        rows, width = shape[0], math.prod(shape[1:])
        q, r = np.linalg.qr(rng.standard_normal((max(rows, width), min(rows, width))))
        q *= np.sign(np.diag(r))
        return self.gain * (q if rows >= width else q.T).reshape(shape)


class Normal(NamedTuple):
    deviation: float

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return rng.normal(0, self.deviation, shape)


class Constant(NamedTuple):
    """Each of the `numbers` fills an equal part of a vector."""

    numbers: tuple[float, ...]

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return np.repeat(self.numbers, shape[0] // len(self.numbers))


Initialiser = Orthogonal | Normal | Constant
