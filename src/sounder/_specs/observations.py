"""Any observation as two flat rows: float32 `features`, and `pixels` for images that stay uint8."""

import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._specs import structure, text
from sounder._specs.encodings import OneHot
from sounder._specs.structure import Malformed, Path
from sounder._specs.values import as_array

_SMALLEST_IMAGE = 5
_SMALLEST_FLOAT_PLANE = 32  # A smaller matrix of floats is more likely a table.
_MOST_COLOURS = 4
_LARGE_IF_WIDE, _LARGE = 2.0**10, 2.0**20
"""From here up a first value becomes an offset: in a space with more digits than float32, and in any other.

The first is in units of the space's range, if that is below 1.
"""
_STATE, _IDENTITY = "for the critic", "which agent"
"""What the paths of extra leaves begin with."""


def _channels_last(shape: tuple[int, ...]) -> bool:
    if len(shape) != 3 or shape[1] == shape[2]:
        return False
    return shape[0] == shape[1] or shape[2] < shape[0]


def _stack_order(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes of frames, colours, height and width, if four axes can be that."""
    for order in ((0, 3, 1, 2), (0, 1, 2, 3), (3, 2, 0, 1)):
        _, colours, *sides = (shape[axis] for axis in order)
        if colours <= _MOST_COLOURS and min(sides) >= _SMALLEST_IMAGE:
            return order
    return None


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of an observation, and its columns in a row. Discrete values are stored one-hot.

    A sentence has `text` set, and its `space` is the flags of its hashed words. `image_axes` is the most
    axes that an image can have. `offset` is subtracted from the flattened value before it becomes float32.
    """

    path: Path
    space: Any
    start: int
    text: bool = False
    image_axes: int = 3
    offset: np.ndarray | None = None

    @cached_property
    def one_hot(self) -> bool:
        return isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)

    @cached_property
    def order(self) -> tuple[int, ...] | None:
        """The order in which the axes of a stack of frames are stored: frames, colours, height, width."""
        stack = isinstance(self.space, spaces.Box) and len(self.space.shape) == self.image_axes == 4
        return _stack_order(self.space.shape) if stack else None

    @cached_property
    def image(self) -> tuple[int, ...] | None:
        """Channels, height and width, if this is an image."""
        shape = self.space.shape
        if self.order:
            frames, colours, *sides = (shape[axis] for axis in self.order)
            return frames * colours, *sides
        if not isinstance(self.space, spaces.Box) or not 2 <= len(shape) <= min(3, self.image_axes):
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
    def _shape(self) -> tuple[int, ...]:
        return self.space.shape

    @cached_property
    def options(self) -> tuple[np.ndarray, np.ndarray]:
        return structure.options(self.space)

    @cached_property
    def _one_hot(self) -> OneHot:
        return OneHot(*self.options)

    @property
    def name(self) -> str:
        return structure.label("observation", self.path)

    def write(self, observation: Any, rows: np.ndarray) -> None:
        value = self.numbers(observation, rows.shape[:-1])
        if self.one_hot:
            rows[..., self.columns] = hot = self._one_hot(value)
            if np.count_nonzero(hot) != value.size:
                raise Malformed(f"{self.name} is {value}, which is outside {self.space}")
            return
        if self.in_pixels and value.dtype != np.uint8:
            self._require_pixels(value)
        if self.order:
            value = self.in_stored_order(value)
        rows[..., self.columns] = value if self.offset is None else value - self.offset

    def in_stored_order(self, value: np.ndarray) -> np.ndarray:
        """Return `[..., element]` with the elements as a row holds them, which differs only for a stack of frames."""
        if not self.order:
            return value
        frames = value.reshape(-1, *self.space.shape)
        return frames.transpose(0, *(1 + axis for axis in self.order)).reshape(value.shape)

    def numbers(self, observation: Any, lead: tuple[int, ...]) -> np.ndarray:
        """This part of an observation, or of a batch of shape `lead`, as `[*lead, element]`."""
        try:
            given = structure.at(observation, self.path)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Malformed(f"{self.name} is missing or is not an array ({error!r})") from None
        if type(given) is np.ndarray and given.shape == lead + self._shape and given.dtype.kind in "biuf":
            return given.reshape(*lead, -1)
        value = _hashed(given) if self.text else as_array(given)
        if value is None:
            raise Malformed(f"{self.name} is {given!r:.80}, not {'text' if self.text else 'numbers'}")
        scalar = math.prod(self.space.shape) == 1 and value.size == math.prod(lead)
        if value.shape != lead + self.space.shape and not scalar:
            raise Malformed(
                f"{self.name} has shape {value.shape}, but its space says {lead + self.space.shape}"
            )
        return value.reshape(*lead, -1)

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
        if self.order:
            frames = value.reshape(-1, *(self.space.shape[axis] for axis in self.order))
            value = frames.transpose(0, *(1 + np.argsort(self.order)))
        if self.offset is not None:
            value = value + self.offset
        # A network reads the fractions that an environment gives in a space of whole numbers, so nobody loses them.
        fractions = self.space.dtype.kind in "iu" and value.dtype.kind == "f" and (value % 1).any()
        return value.astype(value.dtype if fractions else self.space.dtype).reshape(
            rows.shape[:-1] + self.space.shape
        )

    def _require_pixels(self, value: np.ndarray) -> None:
        if not ((value >= 0) & (value <= 255)).all():
            raise Malformed(f"{self.name} has values that are not from 0 to 255, but its space is uint8")
        if value.dtype.kind == "f" and (value != np.floor(value)).any():
            cure = "Give whole numbers from 0 to 255, or make the space float32"
            if value.max() <= 1:
                raise Malformed(
                    f"{self.name} has fractions from 0 to 1, but its space is uint8, which would store a black "
                    f"image. {cure}"
                )
            warnings.warn(f"{self.name} has fractions, which its uint8 space drops. {cure}.", stacklevel=1)


def _hashed(given: Any) -> np.ndarray | None:
    """A sentence or a batch of them. Flags pass as they are, so that what was read can be written again."""
    if isinstance(given, str):
        return text.hashed_words(given)
    if (flags := as_array(given)) is not None:
        return flags if flags.shape[-1:] == (text.COLUMNS,) else None
    if isinstance(given, list | tuple | np.ndarray):
        sentences = np.asarray(given, object)
        if all(isinstance(sentence, str) for sentence in sentences.flat):
            return np.reshape([text.hashed_words(s) for s in sentences.flat], (*sentences.shape, -1))
    return None


class ObservationLayout:
    """`offsets` has, by a leaf's place among the leaves, what is subtracted from it.

    A policy of a game may have `extras` after its `own` leaves: the `state` for its critic, and then its `identity`,
    which says which of so many `agents` it is playing.
    """

    def __init__(
        self,
        space: spaces.Space,
        image_axes: int = 3,
        offsets: Mapping[str, list[float]] | None = None,
        state: spaces.Space | None = None,
        agents: int = 0,
    ) -> None:
        self.space = space
        self.leaves: list[Leaf] = []
        self.features = self.pixels = 0
        own = list(structure.leaves(space))
        central = list(structure.leaves(state, (_STATE,))) if state else []
        told = [((_IDENTITY,), spaces.Discrete(agents))] if agents else []
        for place, (path, part) in enumerate(own + central + told):
            is_text, offset = isinstance(part, spaces.Text), (offsets or {}).get(str(place))
            stored = spaces.MultiBinary(text.COLUMNS) if is_text else part
            leaf = Leaf(
                path, stored, self.features, is_text, image_axes, np.array(offset) if offset else None
            )
            if leaf.in_pixels:
                leaf = replace(leaf, start=self.pixels)
                self.pixels = leaf.columns.stop
            else:
                self.features = leaf.columns.stop
            self.leaves.append(leaf)
        self.images = [leaf for leaf in self.leaves if leaf.image]
        self.own, self.extras = self.leaves[: len(own)], self.leaves[len(own) :]
        self.state, self.identity = self.extras[: len(central)], self.leaves[-1] if agents else None

    def narrowed_to(self, space: spaces.Dict) -> "ObservationLayout":
        """Return a layout that writes only the keys of that space, into the same columns."""
        narrow = copy.copy(self)
        narrow.space, narrow.own = space, [leaf for leaf in self.own if leaf.path[0] in space.spaces]
        narrow.leaves = narrow.own + self.extras
        return narrow

    def offsets_for(self, observation: Any, lead: tuple[int, ...]) -> dict[str, list[float]]:
        """The values in one observation that are so large that float32 would lose small changes in them."""
        offsets = {}
        for place, leaf in enumerate(self.own):
            if isinstance(leaf.space, spaces.Box) and not leaf.image:
                value = leaf.numbers(observation, lead)[(0,) * len(lead)].astype(np.float64)
                least: Any = _LARGE
                if not np.can_cast(leaf.space.low.dtype, np.float32):
                    with np.errstate(over="ignore"):
                        span = np.subtract(leaf.space.high, leaf.space.low, dtype=np.float64).ravel()
                    least = _LARGE_IF_WIDE * np.where(span > 0, span, 1).clip(max=1)
                if (large := np.isfinite(value) & (np.abs(value) >= least)).any():
                    offsets[str(place)] = np.where(large, value, 0).tolist()
        return offsets

    def write(self, observation: Any, features: np.ndarray, pixels: np.ndarray) -> None:
        """Store one observation in two rows, or a batch of them in two matrices."""
        for leaf in self.own:
            leaf.write(observation, pixels if leaf.in_pixels else features)

    def write_state(self, state: Mapping[str, Any], features: np.ndarray, pixels: np.ndarray) -> None:
        """Among the observations of all agents, that of an absent one is None, and is stored as zeros."""
        for leaf in self.state:
            rows, (_, key, *place) = pixels if leaf.in_pixels else features, leaf.path
            if isinstance(state[key], list) and place and state[key][place[0]] is None:
                rows[leaf.columns] = 0
            else:
                leaf.write({_STATE: state}, rows)

    def read(self, features: np.ndarray, pixels: np.ndarray) -> Any:
        """A copy of stored observations, nested as the space is."""
        return structure.assemble(
            self.space, (leaf.read(pixels if leaf.in_pixels else features) for leaf in self.own)
        )

    def first_non_finite(self, features: np.ndarray) -> str | None:
        for leaf in self.leaves:
            if not leaf.in_pixels and len(bad := np.flatnonzero(~np.isfinite(features[leaf.columns]))):
                return f"{leaf.name} holds {features[leaf.columns][bad[0]]} at index {bad[0]}"
        return None
