"""One array of an observation, and the columns that store it."""

import math
import warnings
from dataclasses import dataclass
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
    root: str = "observation"
    """What `path` starts from, as messages name it."""
    in_list: bool = False
    lacks_offset: bool = False
    """It is part of an item, and no item was seen from which to take an offset."""
    either_layout: bool = False

    @classmethod
    def of(cls, path: Path, space: Any, start: int, image_axes: int, offset: list[float] | None) -> "Leaf":
        """Return the leaf that stores this part of a space."""
        is_text = isinstance(space, spaces.Text)
        stored = spaces.MultiBinary(text.COLUMNS) if is_text else space
        return cls(path, stored, start, is_text, image_axes, np.array(offset) if offset else None)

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
    def other_shape(self) -> tuple[int, ...] | None:
        """The shape with the channels at the other end, if an image may also come in that."""
        shape = self.space.shape
        if not self.either_layout or len(shape) != 3 or len(set(shape)) == 1:
            return None
        return self.image if self.channels_last else (*shape[1:], shape[0])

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
        return structure.label(self.root, self.path)

    def write(self, observation: Any, rows: np.ndarray) -> None:
        self.store(self.numbers(observation, rows.shape[:-1]), rows)

    def store(self, value: np.ndarray, rows: np.ndarray) -> None:
        """Write what `numbers` gave."""
        if self.one_hot:
            rows[..., self.columns] = hot = self._one_hot(value)
            if np.count_nonzero(hot) != value.size:
                raise Malformed(f"{self.name} is {value}, which is outside {self.space}")
            return
        if self.in_pixels and value.dtype != np.uint8:
            self._require_pixels(value)
        if self.lacks_offset:
            self._require_digits_kept(value)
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
        return self.flattened(given, lead)

    def flattened(self, given: Any, lead: tuple[int, ...]) -> np.ndarray:
        """Return this leaf's own value, or a batch of them of shape `lead`, as `[*lead, element]`."""
        if type(given) is np.ndarray and given.shape == lead + self._shape and given.dtype.kind in "biuf":
            return given.reshape(*lead, -1)
        value = _hashed(given) if self.text else as_array(given)
        if value is None:
            raise Malformed(f"{self.name} is {given!r:.80}, not {'text' if self.text else 'numbers'}")
        if self.other_shape and value.shape == lead + self.other_shape:
            value = np.moveaxis(value, -3, -1) if self.channels_last else np.moveaxis(value, -1, -3)
        scalar = math.prod(self.space.shape) == 1 and value.size == math.prod(lead)
        if value.shape != lead + self.space.shape and not scalar:
            wanted = f"a row of shape {self._shape} for each item" if self.in_list else lead + self._shape
            raise Malformed(f"{self.name} has shape {value.shape}, but its space says {wanted}")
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

    @cached_property
    def may_need_offset(self) -> bool:
        ends = (self.space.low, self.space.high) if isinstance(self.space, spaces.Box) else ()
        return any(self.offset_for(np.nan_to_num(end).ravel()) for end in ends)

    def offset_for(self, value: np.ndarray) -> list[float] | None:
        """Return those of a flattened value's elements that are so large that float32 would lose small changes."""
        if not isinstance(self.space, spaces.Box) or self.image:
            return None
        value = value.astype(np.float64)
        least: Any = _LARGE
        if not np.can_cast(self.space.low.dtype, np.float32):
            with np.errstate(over="ignore"):
                span = np.subtract(self.space.high, self.space.low, dtype=np.float64).ravel()
            least = _LARGE_IF_WIDE * np.where(span > 0, span, 1).clip(max=1)
        large = np.isfinite(value) & (np.abs(value) >= least)
        return np.where(large, value, 0).tolist() if large.any() else None

    def _require_digits_kept(self, value: np.ndarray) -> None:
        large = value[np.isfinite(value) & (np.abs(value) >= _LARGE)]
        if len(rounded := large[large.astype(np.float32) != large]):
            raise Malformed(
                f"{self.name} holds {rounded[0]}, whose last digits float32 would lose. Its list was empty when the "
                "run began, so it has no offset. Give the difference from a reference, such as an age in place of a "
                "timestamp, or give float32 if those digits do not matter"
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
