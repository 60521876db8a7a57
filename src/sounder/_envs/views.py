"""Arrays that are views of each other. Both `copy.deepcopy` and `pickle` would give each a memory of its own."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

_Name = TypeVar("_Name", str, int)


def families(arrays: Mapping[_Name, np.ndarray]) -> list[list[_Name]]:
    """Return the names in groups, of which no two reach into the same stretch of memory."""
    if len(arrays) < 2:
        return [[name] for name in arrays]
    groups: list[list[_Name]] = []
    end = 0
    for (low, high), name in sorted((byte_bounds(array), name) for name, array in arrays.items()):
        if low >= end:
            groups.append([])
        groups[-1].append(name)
        end = max(end, high)
    return groups


class Views:
    """Notes how the arrays among some objects share memory. Copied or pickled with those, it knows their copies."""

    def __init__(self, objects: Iterable[Any]) -> None:
        arrays = {id(x): x for x in objects if type(x) is np.ndarray and x.size and not x.dtype.hasobject}
        self._families: list[tuple[int, list[tuple[np.ndarray, int, tuple[int, ...], bool]]]] = []
        """The bytes that each spans, and each member with its offset, its strides and whether it is writeable."""
        for names in families(arrays) if any(x.base is not None for x in arrays.values()) else ():
            family = [arrays[name] for name in names]
            if len(family) > 1 and any(x.flags.writeable for x in family):
                bounds = [end for x in family for end in byte_bounds(x)]
                low = min(bounds)
                members = [(x, x.ctypes.data - low, x.strides, x.flags.writeable) for x in family]
                self._families.append((max(bounds) - low, members))

    def __bool__(self) -> bool:
        return bool(self._families)

    def memo(self) -> dict[int, Any]:
        """Return a `memo` for `copy.deepcopy`, with new copies that are views of each other as the arrays were."""
        memo = {}
        for size, members in self._families:
            memory = np.zeros(size, np.uint8)
            for array, offset, strides, is_writeable in members:
                memo[id(array)] = copied = np.ndarray(array.shape, array.dtype, memory, offset, strides)
                copied[...] = array
                copied.flags.writeable = is_writeable
        return memo
