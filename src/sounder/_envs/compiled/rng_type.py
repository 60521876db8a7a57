"""What `rng` is in compiled code: the instance's own NumPy generator, so both draw the same numbers.

Numba has most of its methods. Those here it lacks, or has only with an allocation for every draw.
"""

from typing import Any

import numpy as np
from numba import extending, types

from sounder._envs.compiled.addresses import addressed
from sounder._envs.compiled.numba_internals import BIT_GENERATOR, bounded_draws, make_bit_generator

_below_32_bits, _all_32_bits, _above_32_bits = bounded_draws()
_LARGEST_32_BITS = 2**32 - 1


@addressed
class RngType(types.NumPyRandomGeneratorType):
    """The address of `bit_generator_words`."""


RNG = RngType("Rng")
RNG.name = "Rng"


@extending.intrinsic
def _bits_of(typing: Any, rng: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return make_bit_generator(context, builder, arguments[0])

    return BIT_GENERATOR(rng), generate


@extending.overload_attribute(RngType, "bit_generator", strict=False)
def _bit_generator(rng: Any) -> Any:
    return lambda rng: _bits_of(rng)


@extending.register_jitable
def _integer(rng: Any, low: int, high: int) -> int:
    if high <= low:
        raise ValueError("low >= high")
    bits, span = _bits_of(rng), np.uint64(high - low - 1)
    if span == 0:
        return low
    if span < _LARGEST_32_BITS:
        return low + np.int64(_below_32_bits(bits, span))
    return low + (
        np.int64(_all_32_bits(bits)) if span == _LARGEST_32_BITS else np.int64(_above_32_bits(bits, span))
    )


def _absent(kind: Any) -> bool:
    return kind is None or isinstance(kind, types.NoneType | types.Omitted)


@extending.overload_method(RngType, "integers", strict=False)
def _integers(rng: Any, low: Any, high: Any = None, size: Any = None, endpoint: Any = False) -> Any:
    if not all(isinstance(end, types.Integer) for end in (low, low if _absent(high) else high)):
        return None

    def one(rng: Any, low: Any, high: Any = None, size: Any = None, endpoint: Any = False) -> Any:
        if high is None:
            return _integer(rng, 0, np.int64(low) + endpoint)
        return _integer(rng, np.int64(low), np.int64(high) + endpoint)

    def many(rng: Any, low: Any, high: Any = None, size: Any = None, endpoint: Any = False) -> Any:
        drawn = np.empty(size, np.int64)
        for n in range(drawn.size):
            drawn.flat[n] = rng.integers(low, high, None, endpoint)
        return drawn

    return one if _absent(size) else many


@extending.register_jitable
def _place(rng: Any, count: int, p: Any) -> int:
    if p is None:
        return _integer(rng, 0, count)
    total = 0.0
    for share in p:
        total += share if share >= 0 else np.nan
    if len(p) != count or not abs(total - 1) < 1e-4:
        raise ValueError("p must have a probability for each choice, and they must sum to 1")
    drawn, passed = rng.random(), 0.0
    for n in range(count - 1):
        passed += p[n]
        if passed / total > drawn:
            return n
    return count - 1


@extending.overload_method(RngType, "choice", strict=False)
def _choice(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
    if not _absent(size) or not (replace is True or _absent(replace)):
        return None
    if isinstance(a, types.Integer):
        return lambda rng, a, size=None, replace=True, p=None: _place(rng, a, p)
    return lambda rng, a, size=None, replace=True, p=None: a[_place(rng, len(a), p)]
