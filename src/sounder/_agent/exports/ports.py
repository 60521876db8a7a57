"""The arrays that go into an exported step, and those that come out."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sounder._compiler.operations.sources import NOTHING
from sounder._compiler.values import WHOLE_IN_FLOAT32, Operation, Value
from sounder._specs import structure
from sounder._specs.encodings import Conversion, shifted
from sounder._specs.leaf import Leaf


class _Given(Operation):
    """The elements of an input. Only printers meet it, so it is not among the engines' operations."""

    def __init__(self) -> None:
        self.name = "given"

    def shape(self, key: str, width: int) -> int:
        return width

    def is_per_step(self, *inputs: Value) -> bool:
        return True


given = _Given()


@dataclass(frozen=True, eq=False)
class Port:
    """An array that goes in or comes out, and the `value` that is its elements as a row of float32.

    An input `is_checked` as `Agent.act` checks it. A discrete one has `options`: the first and the last that each
    element may be. One that has a `count` holds an array of that `shape` for each item of a list, and anything
    beyond the count. A graph's links have the count of its `nodes`.
    """

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    value: Value
    conversion: Conversion | None = None
    options: tuple[np.ndarray, np.ndarray] | None = None
    is_pixels: bool = False
    is_checked: bool = False
    count: "Port | None" = None
    nodes: "Port | None" = None

    @property
    def elements(self) -> int:
        """The number of its elements or, in a list, of one item's."""
        return math.prod(self.shape)

    @property
    def size(self) -> Any:
        """The `Size` to which its list is padded, if it is in one, and else 1."""
        return self.value.width // self.elements

    @property
    def axes(self) -> str:
        """Its shape, as a manual gives it."""
        return ", ".join(map(str, [self.count.name, *self.shape] if self.count else self.shape))


def port_name(root: str, path: structure.Path) -> str:
    return ".".join([root, *map(str, path)])


def input_port(
    name: str, dtype: Any, shape: tuple[int, ...], key: str = "", size: Any = 1, **more: Any
) -> Port:
    """Return an input for `size` arrays of that shape. The `key` tells it from all others, if its name may not."""
    width = size * math.prod(shape)
    value = given(key or name, width) if width else NOTHING
    return Port(name, np.dtype(dtype), tuple(map(int, shape)), value, is_checked=bool(width), **more)


def is_far(sizes: np.ndarray, first: np.ndarray) -> bool:
    """Whether float32 cannot tell these options apart."""
    return bool((np.abs(first) + sizes > WHOLE_IN_FLOAT32).any())


def leaf_port(root: str, leaf: Leaf, key: str, size: Any = 1, count: Port | None = None) -> Port:
    """Return the input for a leaf of the observation, or for that leaf of each item of a list."""
    origin = leaf.options[1] if leaf.one_hot and is_far(*leaf.options) else leaf.offset
    return dataclasses.replace(
        input_port(port_name(root, leaf.path), leaf.space.dtype, leaf.space.shape, key, size, count=count),
        conversion=None if origin is None else Conversion(shifted, origin),
        options=(leaf.options[1], leaf.options[1] + leaf.options[0] - 1) if leaf.one_hot else None,
        is_pixels=leaf.in_pixels,
    )
