"""Operations along axes: sums, extremes, softmax, the norms and sorting."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sounder._compiler.formulas import first_largest, root, shift_for_exp
from sounder._compiler.operations import elementwise as ops
from sounder._compiler.operations.batch import batch_max, batch_mean, share
from sounder._compiler.operations.elementwise import absolute, equal, exp, log, maximum, sqrt, where
from sounder._compiler.operations.normalisation import standardise
from sounder._compiler.operations.reductions import add_up, largest, spread
from sounder._compiler.operations.sources import constant
from sounder._compiler.order import reachable
from sounder._compiler.tracing.codes import ANY, MIXES_SAMPLES, Codebook, Codes, for_samples, samples_of
from sounder._compiler.tracing.rules.indexing import checked_gather, gather
from sounder._compiler.tracing.rules.pointwise import add, multiply, power, subtract, truth
from sounder._compiler.tracing.rules.table import rule
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._compiler.values import Value

Axes = int | Sequence[int] | None
_LONGEST_SORT = 64
"""Sorting compares every pair."""


def _axes(x: Codes, axes: Axes) -> list[int]:
    """None, or none, means all."""
    listed = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    return sorted(axis % x.ndim for axis in listed) if x.ndim else []


def _vectors(x: Codes, axes: Axes) -> Codes:
    listed = _axes(x, axes)
    return np.moveaxis(x, listed, range(-len(listed), 0)).reshape(-1, math.prod(x.shape[a] for a in listed))


def _reduced(results: Codes, x: Codes, axes: Axes, keepdim: bool) -> Codes:
    listed = _axes(x, axes)
    return results.reshape(
        [1 if a in listed else n for a, n in enumerate(x.shape) if keepdim or a not in listed]
    )


def _reduce(
    book: Codebook, function: Callable[[Value, int], Value], x: Codes, axes: Axes, keepdim: bool
) -> Codes:
    vectors = _vectors(x, axes)
    return _reduced(book.apply(lambda v: function(v, vectors.shape[1]), vectors), x, axes, keepdim)


def _transform(book: Codebook, function: Callable[[Value, int], Value], x: Codes, axes: Axes) -> Codes:
    """`function` keeps each vector's length."""
    vectors, listed = _vectors(x, axes), _axes(x, axes)
    results = book.apply(lambda v: function(v, vectors.shape[1]), vectors)
    last = range(-len(listed), 0)
    return np.moveaxis(results.reshape(np.moveaxis(x, listed, last).shape), last, listed)


def _of_one_sample(book: Codebook, x: Codes, axes: Axes) -> tuple[Codes, bool]:
    """Return the vectors to reduce, and whether they span the batch. If so, each sample must have the same part."""
    vectors = np.sort(_vectors(x, axes))
    samples = samples_of(vectors)
    if not ((samples != ANY) & (samples != samples.max(1, keepdims=True))).any():
        return vectors, False
    vectors = np.take_along_axis(vectors, np.argsort(samples, kind="stable"), axis=1)
    own = for_samples(vectors[:, : vectors.shape[1] // book.count], ANY)
    expected = [for_samples(own, sample) for sample in range(1, book.count + 1)]
    if not np.array_equal(vectors, np.concatenate(expected, axis=1)):
        raise Unsupported(MIXES_SAMPLES)
    book.mixing = book.mixing or Unsupported(MIXES_SAMPLES)
    return own, True


def _add_up(book: Codebook, x: Codes, axes: Axes, keepdim: bool, mean: bool) -> Codes:
    vectors, over_batch = _of_one_sample(book, x, axes)
    size = vectors.shape[1]

    def total(v: Value) -> Value:
        own = add_up(v, size) / size if mean and size > 1 else add_up(v, size)
        if not over_batch:
            return own
        return batch_mean(own) if mean else batch_mean(own) / share()

    return _reduced(book.apply(total, vectors), x, axes, keepdim)


@rule("sum")
def _sum(book: Codebook, x: Codes, axes: Axes = None, keepdim: bool = False, **kinds: Any) -> Codes:
    return _add_up(book, x, axes, keepdim, mean=False)


@rule("mean")
def _mean(book: Codebook, x: Codes, axes: Axes = None, keepdim: bool = False, dtype: Any = None) -> Codes:
    return _add_up(book, x, axes, keepdim, mean=True)


@rule("prod")
def _product(book: Codebook, x: Codes, axes: Axes = None, keepdim: bool = False, **kinds: Any) -> Codes:
    result, *factors = _vectors(x, axes).T
    for factor in factors:
        result = multiply(book, result, factor)
    return _reduced(result, x, axes, keepdim)


@rule("cumsum")
def _running_sum(book: Codebook, x: Codes, axis: int, dtype: Any = None) -> Codes:
    """By doubling. A product with a triangle of ones would make NaNs of what comes before an infinity."""
    sums, span = np.moveaxis(x, axis, -1).copy(), 1
    while span < sums.shape[-1]:
        sums[..., span:], span = add(book, sums[..., :-span], sums[..., span:]), 2 * span
    return np.moveaxis(sums, -1, axis)


@rule("amax")
def _largest(book: Codebook, x: Codes, axes: Axes = None, keepdim: bool = False) -> Codes:
    vectors, over_batch = _of_one_sample(book, x, axes)
    if not over_batch:
        return _reduce(book, largest, x, axes, keepdim)
    return _reduced(book.apply(lambda v: batch_max(largest(v, vectors.shape[1])), vectors), x, axes, keepdim)


@rule("amin")
def _smallest(book: Codebook, x: Codes, axes: Axes = None, keepdim: bool = False) -> Codes:
    return book.each(ops.negate, _largest(book, book.each(ops.negate, x), axes, keepdim))


@rule("any")
def _any(book: Codebook, x: Codes, axes: Axes = None, keepdim: bool = False) -> Codes:
    return _reduce(book, lambda v, size: largest(truth(v), size), x, axes, keepdim)


@rule("all")
def _all(book: Codebook, x: Codes, axes: Axes = None, keepdim: bool = False) -> Codes:
    return _reduce(book, lambda v, size: 1 - largest(equal(v, 0), size), x, axes, keepdim)


@rule("argmax")
def _argmax(book: Codebook, x: Codes, axis: int | None = None, keepdim: bool = False) -> Codes:
    return _reduce(book, first_largest, x, axis, keepdim)


@rule("argmin")
def _argmin(book: Codebook, x: Codes, axis: int | None = None, keepdim: bool = False) -> Codes:
    return _reduce(book, lambda v, size: first_largest(-v, size), x, axis, keepdim)


def _extreme(overall: Callable[..., Codes], place: Callable[..., Codes]) -> Callable[..., Any]:
    """Along an axis, only the first of equals gets the gradient."""

    def find(book: Codebook, x: Codes, axis: int | None = None, keepdim: bool = False) -> Any:
        if axis is None:
            return overall(book, x)
        index = place(book, x, axis, True)
        return [each if keepdim else each.squeeze(axis) for each in (gather(book, x, axis, index), index)]

    return find


rule("max")(_extreme(_largest, _argmax))
rule("min")(_extreme(_smallest, _argmin))


@rule("sort")
def _sort(book: Codebook, x: Codes, axis: int = -1, descending: bool = False, **named: Any) -> list[Codes]:
    axis, descending = named.get("dim", axis), named.get("descending", descending)
    return _top(book, x, x.shape[axis], axis, descending)


def _exceeds(a: Value, b: Value) -> Value:
    return where(equal(a, a), a > b, equal(b, b))


@rule("topk")
def _top(
    book: Codebook, x: Codes, k: int, axis: int = -1, high: bool = True, sorted: bool = True
) -> list[Codes]:
    """An element's rank is how many go before it."""
    if (size := x.shape[axis]) > _LONGEST_SORT:
        raise Unsupported(f"sorts more than {_LONGEST_SORT} numbers")
    turned, places = np.moveaxis(x, axis, -1), np.arange(size)

    def goes_before(own: Value, other: Value, earlier: Value) -> Value:
        """A NaN counts as the largest."""
        a, b = (other, own) if high else (own, other)
        return where(_exceeds(a, b), 1, where(_exceeds(b, a), 0, earlier))

    before = book.each(
        goes_before,
        turned[..., None],
        turned[..., None, :],
        book.of_numbers(places < places[:, None]),
    )
    ranks = _sum(book, before, -1)[..., None, :]
    chosen = book.each(
        lambda rank, wanted, place: equal(rank, wanted) * place,
        ranks,
        book.of_numbers(places[:k, None]),
        book.of_numbers(places),
    )
    index = np.moveaxis(_sum(book, chosen, -1), -1, axis)
    return [gather(book, x, axis, index), index]


def _peak(v: Value, size: int) -> Value:
    return shift_for_exp(largest(v, size))


def _log_sum_exp(v: Value, size: int) -> Value:
    return log(add_up(exp(v - spread(_peak(v, size), size)), size)) + _peak(v, size)


@rule("logsumexp")
def _log_sum_exp_along(book: Codebook, x: Codes, axes: Axes, keepdim: bool = False) -> Codes:
    return _reduce(book, _log_sum_exp, x, axes, keepdim)


@rule("_log_softmax")
def _log_softmax(book: Codebook, x: Codes, axis: int, half_to_float: bool) -> Codes:
    def formula(v: Value, size: int) -> Value:
        shifted = v - spread(_peak(v, size), size)
        return shifted - spread(log(add_up(exp(shifted), size)), size)

    return _transform(book, formula, x, axis)


def _softmax(least_total: float) -> Callable[..., Codes]:
    def formula(v: Value, size: int) -> Value:
        weights = exp(v - spread(_peak(v, size), size))
        total = maximum(add_up(weights, size), least_total) if least_total else add_up(weights, size)
        return weights * spread(1 / total, size)

    return lambda book, x, axis, *kinds: _transform(book, formula, x, axis)


rule("_softmax")(_softmax(0))
rule("_safe_softmax")(_softmax(0.5))  # The total is at least 1, unless all are masked and are to get nothing.


@rule("nll_loss_forward")
def _negative_likelihood(
    book: Codebook, x: Codes, target: Codes, weight: Codes | None, how: int, ignored: int
) -> tuple[Codes]:
    """A negative target that is to be ignored can only come from a constant."""
    values = reachable([book.value(target)])
    numbers = (
        np.frombuffer(value.settings[0], np.float32) for value in values if value.operation is constant
    )
    if weight is not None or ignored >= 0 or any(ignored in each for each in numbers):
        raise Unsupported("uses a cross entropy with weights or with targets to ignore")
    each = multiply(book, checked_gather(book, x, -1, target[..., None])[..., 0], -1)
    return (_add_up(book, each, None, False, mean=how == 1) if how else each,)


@rule("var")
def _variance(
    book: Codebook, x: Codes, axes: Axes = None, correction: float | None = None, keepdim: bool = False
) -> Codes:
    lost = 1 if correction is None else correction
    vectors, over_batch = _of_one_sample(book, x, axes)

    def formula(v: Value, size: int) -> Value:
        centred = v - spread(add_up(v, size) / size, size)
        return add_up(centred * centred, size) / max(0, size - lost)

    if not over_batch:
        return _reduce(book, formula, x, axes, keepdim)
    centred = subtract(book, x, _mean(book, x, axes, keepdim=True))
    squares = _sum(book, multiply(book, centred, centred), axes, keepdim)
    return book.each(lambda total: total / (vectors.shape[1] / share() - lost), squares)


@rule("std")
def _deviation(book: Codebook, *arguments: Any, **named: Any) -> Codes:
    return book.each(root, _variance(book, *arguments, **named))


@rule("linalg_vector_norm", "norm")
def _length(
    book: Codebook,
    x: Codes,
    order: float | None = 2,
    axes: Axes = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Codes:
    if order in (2, None):
        return book.each(root, _sum(book, multiply(book, x, x), axes, keepdim))
    sizes = book.each(absolute if order else truth, x)
    if order in (0, 1, math.inf, -math.inf):
        return {math.inf: _largest, -math.inf: _smallest}.get(order, _sum)(book, sizes, axes, keepdim)
    total = _sum(book, power(book, sizes, order), axes, keepdim)
    return book.each(lambda x: where(x, ops.power(where(x, x, 1), 1 / order), 0), total)


@rule("_cdist_forward", "_euclidean_dist")
def _distances(book: Codebook, a: Codes, b: Codes, order: float = 2, mode: int | None = None) -> Codes:
    return _length(book, subtract(book, a[..., None, :], b[..., None, :, :]), order, -1)


def _standardise(book: Codebook, x: Codes, axes: Axes, epsilon: float) -> Codes:
    """Elements are taken as they lie in memory, since their order does not matter."""
    vectors, listed = _vectors(x, axes), _axes(x, axes)
    order, last = np.argsort(vectors, kind="stable"), range(-len(listed), 0)
    results = book.apply(
        lambda v: standardise(v, vectors.shape[1], epsilon), np.take_along_axis(vectors, order, 1)
    )
    np.put_along_axis(vectors := np.empty_like(results), order, results, 1)
    return np.moveaxis(vectors.reshape(np.moveaxis(x, listed, last).shape), last, listed)


def _affine(
    book: Codebook, x: Codes, weight: Codes | None, bias: Codes | None, trailing: int = 0
) -> tuple[Codes]:
    """`trailing` axes follow those of the weight and the bias."""
    for operation, operand in ((multiply, weight), (add, bias)):
        if operand is not None:
            x = operation(book, x, operand.reshape(*operand.shape, *[1] * trailing))
    return (x,)


@rule("native_layer_norm")
def _layer_norm(
    book: Codebook, x: Codes, shape: Sequence[int], weight: Codes | None, bias: Codes | None, epsilon: float
) -> tuple[Codes]:
    return _affine(book, _standardise(book, x, range(-len(shape), 0), epsilon), weight, bias)


@rule("native_group_norm")
def _group_norm(
    book: Codebook, x: Codes, weight: Codes | None, bias: Codes | None, *sizes: Any
) -> tuple[Codes]:
    count, _, _, groups, epsilon = sizes
    standard = _standardise(book, x.reshape(count, groups, -1), -1, epsilon).reshape(x.shape)
    return _affine(book, standard, weight, bias, x.ndim - 2)


@rule("native_batch_norm")
def _batch_norm(
    book: Codebook, x: Codes, weight: Codes | None, bias: Codes | None, *rest: Any
) -> tuple[Codes]:
    """An instance norm comes here too, with the batch among the channels."""
    mean, variance, training, _, epsilon = rest
    if training:
        axes = [0, *range(2, x.ndim)]
        if not _of_one_sample(book, x, axes)[1]:
            return _affine(book, _standardise(book, x, axes, epsilon), weight, bias, x.ndim - 2)
        mean, variance = _mean(book, x, axes), _variance(book, x, axes, correction=0)
    scale = book.each(lambda variance: 1 / sqrt(variance + epsilon), variance)
    centred = subtract(book, x, mean.reshape(-1, *[1] * (x.ndim - 2)))
    return _affine(
        book, centred, scale if weight is None else multiply(book, scale, weight), bias, x.ndim - 2
    )
