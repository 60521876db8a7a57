"""Any observation as two flat rows: float32 `features`, and `pixels` for images that stay uint8."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._envs import structure
from sounder._envs.structure import Malformed, Path

_SMALLEST_IMAGE = 5
_SMALLEST_FLOAT_PLANE = 32  # A smaller matrix of floats is more likely a table.


def _channels_last(shape: tuple[int, ...]) -> bool:
    if len(shape) != 3 or shape[1] == shape[2]:
        return False
    return shape[0] == shape[1] or shape[2] < shape[0]


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of an observation, and its columns in a row. Discrete values are stored one-hot."""

    path: Path
    space: Any
    start: int

    @cached_property
    def one_hot(self) -> bool:
        return isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)

    @cached_property
    def image(self) -> tuple[int, ...] | None:
        """Channels, height and width, if this is an image."""
        shape = self.space.shape
        if not isinstance(self.space, spaces.Box) or len(shape) not in (2, 3):
            return None
        if len(shape) == 2:
            smallest = _SMALLEST_IMAGE if self.space.dtype == np.uint8 else _SMALLEST_FLOAT_PLANE
            return (1, *shape) if min(shape) >= smallest else None
        shape = (shape[2], *shape[:2]) if _channels_last(shape) else shape
        return shape if min(shape[1:]) >= _SMALLEST_IMAGE else None

    @cached_property
    def channels_last(self) -> bool:
        return self.image is not None and _channels_last(self.space.shape)

    @cached_property
    def in_pixels(self) -> bool:
        return self.image is not None and self.space.dtype == np.uint8

    @cached_property
    def columns(self) -> slice:
        width = int(self.options[0].sum()) if self.one_hot else math.prod(self.space.shape)
        return slice(self.start, self.start + width)

    @cached_property
    def options(self) -> tuple[np.ndarray, np.ndarray]:
        return structure.options(self.space)

    @property
    def name(self) -> str:
        return structure.label("observation", self.path)

    def write(self, observation: Any, rows: np.ndarray) -> None:
        lead = rows.shape[:-1]
        try:
            value = np.asarray(structure.at(observation, self.path))
        except (LookupError, TypeError, ValueError) as error:
            raise Malformed(f"{self.name} is missing or is not an array ({error!r})") from None
        if value.dtype.kind not in "biuf":
            raise Malformed(f"{self.name} is {value!r:.80}, not numbers")
        scalar = math.prod(self.space.shape) == 1 and value.size == math.prod(lead)
        if value.shape != lead + self.space.shape and not scalar:
            raise Malformed(
                f"{self.name} has shape {value.shape}, but its space says {lead + self.space.shape}"
            )
        value = value.reshape(*lead, -1)
        if self.one_hot:
            sizes, first = self.options
            if not ((value >= first) & (value < first + sizes)).all():
                raise Malformed(f"{self.name} is {value}, which is outside {self.space}")
            rows[..., self.columns] = 0
            hot = value.astype(np.int64) - first + sizes.cumsum() - sizes
            np.put_along_axis(rows[..., self.columns], hot, 1, axis=-1)
            return
        if self.in_pixels and value.dtype != np.uint8 and not ((value >= 0) & (value <= 255)).all():
            raise Malformed(f"{self.name} has values that are not from 0 to 255, but its space is uint8")
        rows[..., self.columns] = value

    def count(self, observations: Any) -> int:
        """How many observations a batch holds."""
        try:
            return len(structure.at(observations, self.path))
        except (LookupError, TypeError, AttributeError):
            raise Malformed(f"{self.name} is missing or is not a batch") from None

    def read(self, rows: np.ndarray) -> np.ndarray:
        value = rows[..., self.columns]
        if self.one_hot:
            sizes, first = self.options
            parts = np.split(value, sizes.cumsum()[:-1], axis=-1)
            value = np.stack([part.argmax(-1) for part in parts], axis=-1) + first
        return value.astype(self.space.dtype).reshape(rows.shape[:-1] + self.space.shape)


class ObservationLayout:
    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.leaves: list[Leaf] = []
        self.features = self.pixels = 0
        for path, part in structure.leaves(space):
            if Leaf(path, part, 0).in_pixels:
                self.leaves.append(Leaf(path, part, self.pixels))
                self.pixels = self.leaves[-1].columns.stop
            else:
                self.leaves.append(Leaf(path, part, self.features))
                self.features = self.leaves[-1].columns.stop
        self.images = [leaf for leaf in self.leaves if leaf.image]

    def write(self, observation: Any, features: np.ndarray, pixels: np.ndarray) -> None:
        """Store one observation in two rows, or a batch of them in two matrices."""
        for leaf in self.leaves:
            leaf.write(observation, pixels if leaf.in_pixels else features)

    def read(self, features: np.ndarray, pixels: np.ndarray) -> Any:
        """A copy of stored observations, nested as the space is."""
        return structure.assemble(
            self.space, (leaf.read(pixels if leaf.in_pixels else features) for leaf in self.leaves)
        )

    def first_non_finite(self, features: np.ndarray) -> str | None:
        for leaf in self.leaves:
            if not leaf.in_pixels and len(bad := np.flatnonzero(~np.isfinite(features[leaf.columns]))):
                return f"{leaf.name} holds {features[leaf.columns][bad[0]]} at index {bad[0]}"
        return None
