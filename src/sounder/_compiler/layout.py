"""Where each named parameter lies in the flat float32 vector."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sounder._workers.block import Block

_ALIGNMENT = 16  # Floats in a cache line.


def zeros(size: int) -> np.ndarray:
    """A float32 vector that starts on a cache line."""
    return Block({"vector": ((size,), np.float32)})["vector"]


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Layout:
    """Shapes are PyTorch's. A parameter's `order` lists its axes from the slowest in memory to the fastest."""

    def __init__(self) -> None:
        self.size = 0
        self.offsets: dict[str, int] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.orders: dict[str, tuple[int, ...]] = {}

    def add(self, name: str, shape: tuple[int, ...], order: tuple[int, ...] | None = None) -> None:
        self.offsets[name], self.shapes[name] = self.size, shape
        self.orders[name] = order or tuple(range(len(shape)))
        self.size += aligned(math.prod(shape))

    def count(self, name: str) -> int:
        return math.prod(self.shapes[name])

    def ranges(self, names: Iterable[str]) -> np.ndarray:
        """Rows of a beginning and an end, as few as cover these parameters and the padding after them."""
        ranges: list[list[int]] = []
        for begin, size in sorted((self.offsets[name], aligned(self.count(name))) for name in names):
            if ranges and ranges[-1][1] == begin:
                ranges[-1][1] += size
            else:
                ranges.append([begin, begin + size])
        return np.array(ranges, np.int64).reshape(-1, 2)

    def views(self, flat: Any) -> dict[str, Any]:
        """Return each parameter as a view of a flat array or tensor."""
        views = {}
        for name, shape in self.shapes.items():
            order = self.orders[name]
            stored = flat[self.offsets[name] :][: math.prod(shape)].reshape([shape[axis] for axis in order])
            axes = [order.index(axis) for axis in range(len(shape))]
            views[name] = stored.transpose(axes) if isinstance(stored, np.ndarray) else stored.permute(axes)
        return views

    def difference(self, named: Mapping[str, np.ndarray]) -> str | None:
        """The first way in which these parameters do not fit."""
        for name in {**self.shapes, **named}:
            found, wanted = named[name].shape if name in named else None, self.shapes.get(name)
            if found != wanted:
                return (
                    f"{name} is {'missing' if found is None else found} there and {wanted or 'absent'} here"
                )
        return None

    def flatten(self, named: Mapping[str, np.ndarray]) -> np.ndarray:
        flat = zeros(self.size)
        for name, view in self.views(flat).items():
            view[...] = named[name]
        return flat
