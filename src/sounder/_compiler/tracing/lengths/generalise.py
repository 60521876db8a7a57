"""Values whose widths are `Size`s, from the same code traced at several lengths of its lists."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from sounder._compiler.operations.elementwise import Elementwise
from sounder._compiler.operations.movement import join
from sounder._compiler.operations.products import matmul
from sounder._compiler.operations.reductions import spread
from sounder._compiler.operations.rows import recall
from sounder._compiler.operations.sources import constant
from sounder._compiler.order import dependants, reachable, within_a_step
from sounder._compiler.tracing.lengths import patterns
from sounder._compiler.tracing.lengths.codebook import at_lengths, rearranged
from sounder._compiler.tracing.lengths.polynomials import Irregular, Polynomials
from sounder._compiler.tracing.trace import Pass
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._compiler.values import Value, inputs_first

Lengths = dict[int, int]
"""What each list is padded to, by its number."""
Twins = tuple[Value, ...]
"""What is the same value, in each of the traces."""
_SHORTEST, _FEWEST_TRACES = 7, 4
_CAUSE = "depends on the length of a list in a way that no one graph can follow"


def lengths_to_trace(lists: Sequence[int], widths: Collection[int], count: int = 1) -> list[Lengths]:
    """Return primes that divide none of the `widths`, so that no length is taken for another number."""
    pool = list(itertools.islice(_primes_apart_from(widths), max(count, len(lists))))
    return [{number: pool[(n + k) % len(pool)] for k, number in enumerate(lists)} for n in range(count)]


def _primes_apart_from(widths: Collection[int]) -> Iterator[int]:
    for n in itertools.count(_SHORTEST):
        if all(n % factor for factor in range(2, n)) and all(width % n for width in widths if width):
            yield n


def for_all_lengths(
    trace_at: Callable[[Lengths], Pass], lists: Sequence[int], widths: Collection[int]
) -> dict[str, Value]:
    """Return what `trace_at` gives with a `ListCodebook`, for every length of the lists. Raises `Unsupported`.

    A few traces settle nearly all code. More are needed for a size with many terms, as that of `(n + m + 1) ** 2`.
    """
    points = lengths_to_trace(lists, widths, _FEWEST_TRACES)
    try:
        return _generalised([*map(trace_at, points)], points)
    except Unsupported as failure:
        if failure.cause != _CAUSE:
            raise
    points = lengths_to_trace(lists, [*widths, *points[0].values()], math.comb(len(lists) + 2, 2) + 2)
    return _generalised([*map(trace_at, points)], points)


def _generalised(passes: Sequence[Pass], points: Sequence[Lengths]) -> dict[str, Value]:
    roots = {name: tuple(each.values[name] for each in passes) for name in passes[0].values}
    sizes, found = Polynomials(points), dict[Twins, Value]()
    for twins in inputs_first(roots.values(), _inputs):
        try:
            found[twins] = _general(twins, found, sizes)
        except ValueError:
            raise Unsupported(_CAUSE, _line_of(twins[0], passes[0])) from None
    return {name: found[twins] for name, twins in roots.items()}


def _are_alike(twins: Twins) -> bool:
    return len({(value.operation, len(value.inputs)) for value in twins}) == 1


def _inputs(twins: Twins) -> list[Twins]:
    return list(zip(*map(within_a_step, twins), strict=True)) if _are_alike(twins) else []


def _general(twins: Twins, found: Mapping[Twins, Value], sizes: Polynomials) -> Value:
    if not _are_alike(twins):
        raise Irregular
    operation, inputs = twins[0].operation, tuple(found[each] for each in _inputs(twins))
    if operation is recall:
        return twins[0]
    if operation is at_lengths:
        return twins[0].settings[0]
    if operation is constant:
        return patterns.numbers([np.frombuffer(value.settings[0], np.float32) for value in twins], sizes)
    if operation is rearranged:
        return patterns.moved(inputs, [np.frombuffer(value.settings[0], np.int64) for value in twins], sizes)
    settings = []
    for each in zip(*(value.settings for value in twins), strict=True):
        if len(set(each)) > 1 and not isinstance(each[0], int | np.integer):
            raise Irregular
        settings.append(each[0] if len(set(each)) == 1 else sizes.count(each))
    # A value that all steps shared is each step's own once it follows a length, and these make up for that.
    if isinstance(operation, Elementwise) or operation in (join, matmul, spread):
        return twins[0].operation(*inputs, *settings)
    return operation.node(inputs, tuple(settings))


def _line_of(value: Value, traced: Pass) -> str | None:
    """Return the user's line that first needed a value."""
    made = traced.tracer.book.values
    users = dependants(reachable(made), {value}.__contains__)
    place = next((n for n, each in enumerate(made) if each in users), len(made))
    return next((x.line for x in reversed(traced.tracer.path) if x.values <= place and x.line), None)
