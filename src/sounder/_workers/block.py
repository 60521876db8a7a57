"""Named arrays in one buffer: the unit in which arrays cross between processes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

Fields = Mapping[str, tuple[tuple[int, ...], Any]]
"""The shape and dtype of each array, by name."""

_CACHE_LINE = 64


def _padded(shape: tuple[int, ...], dtype: Any) -> int:
    return -(-math.prod(shape) * np.dtype(dtype).itemsize // _CACHE_LINE) * _CACHE_LINE


def size_of(fields: Fields) -> int:
    """The bytes that a block of these fields takes."""
    return max(_CACHE_LINE, sum(_padded(*field) for field in fields.values()))


class Block:
    """Zeroed arrays, each on a cache line, over `buffer` or over private memory.

    `version` belongs to the writer, who raises it after a change so that a backend without shared memory
    sends each state to a worker only once.
    """

    def __init__(self, fields: Fields, buffer: Any = None) -> None:
        size = size_of(fields)
        if buffer is None:
            spare = np.zeros(size + _CACHE_LINE, np.uint8)
            buffer = spare[-spare.ctypes.data % _CACHE_LINE :]
        self.fields = dict(fields)
        self.bytes = np.frombuffer(buffer, np.uint8, size)
        self.version = 0
        self.arrays: dict[str, np.ndarray] = {}
        offset = 0
        for name, (shape, dtype) in fields.items():
            self.arrays[name] = np.ndarray(shape, dtype, self.bytes, offset)
            offset += _padded(shape, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self.fields, bytearray(self.bytes))

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]
