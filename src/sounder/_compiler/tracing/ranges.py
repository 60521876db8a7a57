"""Bounds on the columns of values, by interval arithmetic."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sounder._compiler.operations.sources import constant
from sounder._compiler.values import Value, inputs_first


class Extent(NamedTuple):
    """Each end is a number, or has one for each column."""

    low: Any
    high: Any


_ANYTHING, _TRUTH, _UNIT = Extent(-math.inf, math.inf), Extent(0, 1), Extent(-1, 1)


def _corners(function: Callable[..., Any], a: Extent, b: Extent) -> Extent:
    """Bound a function that is monotonic in each argument. Zero times infinity counts as zero."""
    corners = np.array(np.broadcast_arrays(*(function(x, y) for x in a for y in b)))
    corners = np.where(np.isnan(corners), 0, corners)
    return Extent(corners.min(0), corners.max(0))


def _if(condition: Any, known: Extent) -> Extent:
    return Extent(*(np.where(condition, *ends) for ends in zip(known, _ANYTHING, strict=True)))


def _rising(function: Callable[..., Any]) -> Callable[..., Extent]:
    """Return the rule of a function that never falls as an input grows."""

    def rule(*arguments: Any) -> Extent:
        return Extent(
            *(function(*(x[end] if isinstance(x, Extent) else x for x in arguments)) for end in (0, 1))
        )

    return rule


def _size(x: Extent) -> Any:
    return np.maximum(-x.low, x.high)


def _take(x: Extent, index: Extent, run: int) -> Extent:
    if not np.array_equal(index.low, index.high):
        return Extent(x.low.min(), x.high.max())
    return Extent(*(end.reshape(-1, run).take(index.low.astype(int), 0, mode="clip").ravel() for end in x))


def _put(x: Extent, index: Extent, run: int, width: int) -> Extent:
    """Any runs may meet in one place."""
    ends = np.minimum(x.low, 0), np.maximum(x.high, 0)
    return Extent(*(np.tile(end.reshape(-1, run).sum(0), width // run) for end in ends))


def _rearranged(*arguments: Any) -> Extent:
    sources = arguments[:-1]
    return Extent(min(x.low.min() for x in sources), max(x.high.max() for x in sources))


_RULES: dict[str, Callable[..., Extent]] = {
    **dict.fromkeys(("copy", "detach", "for_each_step"), lambda x: x),
    **dict.fromkeys(("less", "equal", "sigmoid"), lambda *_: _TRUTH),
    **dict.fromkeys(("tanh", "sin", "cos"), lambda x: _UNIT),
    **{name: _rising(getattr(np, name)) for name in ("add", "maximum", "minimum", "floor", "exp")},
    "relu": _rising(lambda x: np.maximum(x, 0)),
    "sqrt": _rising(lambda x: np.sqrt(np.maximum(x, 0))),
    "clamp": _rising(lambda x, low, high: np.minimum(np.maximum(x, low), high)),
    "negate": lambda x: Extent(-x.high, -x.low),
    "absolute": lambda x: Extent(0, _size(x)),
    "subtract": lambda a, b: Extent(a.low - b.high, a.high - b.low),
    "multiply": lambda a, b: _corners(np.multiply, a, b),
    "divide": lambda a, b: _if((b.low > 0) | (b.high < 0), _corners(np.divide, a, b)),
    "power": lambda x, n: _if(x.low >= 0, _corners(np.power, x, n)),
    "fmod": lambda a, b: Extent(np.clip(a.low, -_size(b), 0), np.clip(a.high, 0, _size(b))),
    "where": lambda _, a, b: Extent(np.minimum(a.low, b.low), np.maximum(a.high, b.high)),
    "add_up": _rising(lambda x, size: x.reshape(-1, size).sum(1)),
    "largest": _rising(lambda x, size: x.reshape(-1, size).max(1)),
    "spread": _rising(np.repeat),
    "columns": _rising(lambda x, offset, width: x[offset : offset + width]),
    "join": _rising(lambda *parts: np.concatenate(parts)),
    "transpose": _rising(lambda x, height, width: x.reshape(-1, height, width).swapaxes(1, 2).ravel()),
    "take": _take,
    "put": _put,
    "rearranged": _rearranged,
}


class Ranges:
    """`given` has those of some inputs. Any other input, such as a parameter, may be anything."""

    def __init__(self, given: Mapping[Value, Extent]) -> None:
        self._given, self._known = given, dict[Value, Extent]()

    def of(self, root: Value) -> Extent:
        """Return bounds for each column. They say nothing of NaNs."""
        for value in inputs_first([root], self._needed):
            if value not in self._known:
                with np.errstate(all="ignore"):
                    found = self._bound(value)
                self._known[value] = Extent(
                    *(
                        np.broadcast_to(np.where(np.isnan(end), widest, end), value.width)
                        for end, widest in zip(found, _ANYTHING, strict=True)
                    )
                )
        return self._known[root]

    def _needed(self, value: Value) -> Sequence[Value]:
        return value.inputs if value not in self._known and value.operation.name in _RULES else ()

    def _bound(self, value: Value) -> Extent:
        if value.operation is constant:
            return Extent(*[np.frombuffer(value.settings[0], np.float32).astype(float)] * 2)
        if rule := _RULES.get(value.operation.name):
            return rule(*(self._known[x] for x in value.inputs), *value.settings)
        return self._given.get(value, _ANYTHING)
