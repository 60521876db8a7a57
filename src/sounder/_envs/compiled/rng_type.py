"""What `rng` is in compiled code: the instance's own NumPy generator, so both draw the same numbers.

Numba has most of its methods. Those here it lacks in their usual forms, or takes seconds to compile. Each uses the
generator exactly as NumPy does.
"""

import functools
from typing import Any

import numpy as np
from numba import extending, types

from sounder._envs.compiled.addresses import addressed
from sounder._envs.compiled.numba_internals import BIT_GENERATOR, bounded_draws, make_bit_generator

_below_32_bits, _all_32_bits, _above_32_bits, _for_a_shuffle = bounded_draws()
_LARGEST_32_BITS = 2**32 - 1
_MANY, _SMALL_SHARE = 10_000, 50
"""NumPy picks distinct items by a shuffle if there are many, and it wants more than one in so many of them."""
_method = functools.partial(extending.overload_method, strict=False)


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
def _integer(rng: Any, low: Any, high: Any) -> Any:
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


@_method(RngType, "integers")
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


@extending.register_jitable
def _distinct_places(rng: Any, count: int, size: int) -> np.ndarray:
    if size > count:
        raise ValueError("cannot take more distinct choices than there are")
    by_shuffle = count > _MANY and size > count // _SMALL_SHARE
    places = np.empty(count if by_shuffle else size, np.int64)
    for n in range(len(places)):
        places[n] = n if by_shuffle else _integer(rng, 0, count - size + n + 1)
        for earlier in range(0 if by_shuffle else n):  # Floyd's algorithm.
            if places[earlier] == places[n]:
                places[n] = count - size + n
    for n in range(len(places) - 1, max(len(places) - size, 1) - 1, -1):
        other = _integer(rng, 0, n + 1)
        places[n], places[other] = places[other], places[n]
    return places[len(places) - size :]


@extending.register_jitable
def _places(rng: Any, count: int, size: Any, replace: bool, p: Any) -> Any:
    if size is None:
        return _place(rng, count, p)
    if not replace:
        return _distinct_places(rng, count, size)
    places = np.empty(size, np.int64)
    for n in range(size):
        places[n] = _place(rng, count, p)
    return places


@_method(RngType, "choice")
def _choice(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
    if not (_absent(p) or replace is True or _absent(replace)):
        return None

    def of_range(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
        return _places(rng, a, size, replace, p)

    def of_items(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
        return np.asarray(a)[_places(rng, len(a), size, replace, p)]

    return of_range if isinstance(a, types.Integer) else of_items


@_method(RngType, "shuffle")
def _shuffle(rng: Any, x: Any) -> Any:
    def of_items(rng: Any, x: Any) -> None:
        for n in range(len(x) - 1, 0, -1):
            other = np.int64(_for_a_shuffle(_bits_of(rng), n))
            x[n], x[other] = x[other], x[n]

    def of_rows(rng: Any, x: Any) -> None:
        x[:] = x[rng.permutation(len(x))]

    return of_rows if getattr(x, "ndim", 1) > 1 else of_items


@_method(RngType, "permutation")
def _permutation(rng: Any, x: Any) -> Any:
    items = extending.register_jitable(
        (lambda x: np.arange(x)) if isinstance(x, types.Integer) else lambda x: np.asarray(x).copy()
    )

    def permutation(rng: Any, x: Any) -> np.ndarray:
        result = items(x)
        rng.shuffle(result)
        return result

    return permutation


def _shape(size: Any, parameters: Any) -> Any: ...


@extending.overload(_shape, strict=False)
def _shape_of_draws(size: Any, parameters: Any) -> Any:
    if _absent(size) and isinstance(parameters, types.Array):
        return lambda size, parameters: parameters.shape
    return lambda size, parameters: size


def _is_negative(numbers: Any) -> Any: ...


@extending.overload(_is_negative, strict=False)
def _any_is_negative(numbers: Any) -> Any:
    if isinstance(numbers, types.Array):
        return lambda numbers: (numbers < 0).any()
    return lambda numbers: numbers < 0


@_method(RngType, "uniform")
def _uniform(rng: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    def uniform(rng: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        span = 1.0 * high - low
        if _is_negative(span):
            raise ValueError("high - low < 0")
        return low + span * rng.random(_shape(size, span))

    return uniform


@_method(RngType, "normal")
def _normal(rng: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    def normal(rng: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        if _is_negative(scale):
            raise ValueError("scale < 0")
        return loc + scale * rng.standard_normal(_shape(size, loc + scale))

    return normal
