"""What each element of a traced tensor is, as one integer: a column of a value, for one sample of the batch.

An array of such codes has its tensor's shape. So a view, a slice or a join only moves codes about, and adds nothing
to the graph. Columns are put in order when arithmetic needs them, and the batch may be on any axis, or in part of one.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sounder._compiler.formulas import reduces_over_batch
from sounder._compiler.operations.elementwise import detach, where
from sounder._compiler.operations.movement import columns, join
from sounder._compiler.operations.reductions import add_up
from sounder._compiler.operations.rows import recall
from sounder._compiler.operations.sources import constant, parameter
from sounder._compiler.selection import select
from sounder._compiler.tracing.ranges import Extent, Ranges
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._compiler.values import Value, inputs_first

Codes = np.ndarray
"""From the high bits down: the value's number, the sample, and the column. Value 0 is a float, in the column's bits."""
_VALUE, _SAMPLE = 40, 32
_COLUMN_BITS, _SAMPLE_BITS = (1 << _SAMPLE) - 1, (1 << _VALUE) - (1 << _SAMPLE)
ANY = 0
"""Samples count from 1. This stands for an element that is alike for all."""
MIXES_SAMPLES = "mixes the samples of a batch"


def samples_of(codes: Codes) -> np.ndarray:
    return (codes & _SAMPLE_BITS) >> _SAMPLE


def for_samples(codes: Codes, samples: Any) -> Codes:
    return codes & ~_SAMPLE_BITS | np.left_shift(samples, _SAMPLE)


def is_number(codes: Codes) -> np.ndarray:
    return codes >> _VALUE == 0


def parts_of(codes: Codes) -> tuple[np.ndarray, np.ndarray]:
    """Return each one's value, by its number, and its column."""
    return codes >> _VALUE, codes & _COLUMN_BITS


def code_of(numbers: np.ndarray, columns: np.ndarray) -> Codes:
    return numbers << _VALUE | columns


def numbers_of(codes: Codes) -> np.ndarray:
    return codes.astype(np.uint32).view(np.float32)


def _ranks(vectors: Codes) -> np.ndarray:
    """Equal for equal vectors, and in their order."""
    if vectors.shape[1] == 1:
        return vectors[:, 0]
    whole = np.ascontiguousarray(vectors, ">i8").view(f"V{8 * vectors.shape[1]}")
    return np.unique(whole[:, 0], return_inverse=True)[1]


def common_sample(*operands: Codes) -> np.ndarray:
    """Return the one sample that each row of some matrices is about."""
    samples = [samples_of(x) for x in operands]
    common = np.max([each.max(1) for each in samples], axis=0)
    if any(((each != ANY) & (each != common[:, None])).any() for each in samples):
        raise Unsupported(MIXES_SAMPLES)
    return common


class Codebook:
    """The values that codes refer to, in a batch of `count` samples. `observed` bounds its inputs."""

    def __init__(self, count: int, observed: Mapping[Value, Extent]) -> None:
        self.count = count
        self._ranges, self._certain_ranges = Ranges(observed), Ranges({})
        self.faults: dict[Value, None] = {}
        """Each is NaN where PyTorch would raise an error, and else zero."""
        self.values: list[Value] = []
        self._numbers: dict[Value, int] = {}
        self.stand_ins: dict[int, int] = {}
        self.mixing: Unsupported | None = None
        """The first reduction over the batch. A loss may use its result, and a row of its own sample may not."""
        self._learns: dict[Value, bool] = {}

    def codes(self, value: Value) -> Codes:
        """Return the codes of a value's columns, for any sample."""
        if value not in self._numbers:
            self.values.append(value)
            self._numbers[value] = len(self.values)
        return np.arange(value.width) | self._numbers[value] << _VALUE

    def rows(self, value: Value) -> Codes:
        """`[sample, column]`."""
        return for_samples(self.codes(value), np.arange(1, self.count + 1)[:, None])

    def stand_in(self, numbers: np.ndarray, value: Value) -> None:
        """From now on, these numbers mean the value's columns wherever they turn up."""
        self.stand_ins |= zip(
            self.of_numbers(numbers).ravel().tolist(), self.codes(value).tolist(), strict=True
        )

    def of_numbers(self, numbers: Any) -> Codes:
        with np.errstate(over="ignore"):
            codes = np.asarray(numbers, np.float32).view(np.uint32).astype(np.int64)
        if self.stand_ins and (found := np.isin(codes, list(self.stand_ins))).any():
            codes[found] = [self.stand_ins[code] for code in codes[found].tolist()]
        return codes

    def value(self, codes: Codes) -> Value:
        """The value whose columns these are, in this order, whatever their samples."""
        codes = for_samples(codes.ravel(), ANY)
        numbers, wanted = parts_of(codes)
        present, edges = np.unique(numbers).tolist(), np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
        if len(edges) <= len(present) + 3:
            return join(
                *(
                    select(self.values[numbers[a] - 1], wanted[a:b])
                    if numbers[a]
                    else constant(numbers_of(codes[a:b]))
                    for a, b in itertools.pairwise(edges)
                )
            )
        parts, offset = [], 0
        for number in present:
            own = wanted[mine := numbers == number]
            if number:
                low = int(own.min())
                parts.append(columns(self.values[number - 1], low, int(own.max()) + 1 - low))
                wanted[mine] += offset - low
            else:
                parts.append(constant(numbers_of(own)))
                wanted[mine] = offset + np.arange(len(own))
            offset += parts[-1].width
        return select(join(*parts), wanted)

    def value_of_rows(self, rows: Codes) -> Value:
        """Undo `rows`."""
        samples, codes = samples_of(rows), for_samples(rows, ANY)
        if ((samples != ANY) & (samples != np.arange(1, self.count + 1)[:, None])).any():
            raise Unsupported(MIXES_SAMPLES)
        if (codes != codes[0]).any():
            raise Unsupported("treats a sample by its place in the batch")
        value = self.value(codes[0])
        if self.mixing and reduces_over_batch([value, *self.faults]):
            raise self.mixing
        return value

    def distinct(self, operands: Sequence[Codes]) -> tuple[np.ndarray, np.ndarray]:
        """Return the places of the distinct rows of matrices side by side, whatever their samples, and each row's.

        They come in the order in which the largest operand lies in memory, so that it need not be moved.
        """
        ranks = [_ranks(for_samples(x, ANY)) for x in operands]
        sizes = [(samples_of(x).any(), len(np.unique(r))) for x, r in zip(operands, ranks, strict=True)]
        keys = np.stack([ranks[k] for k in sorted(range(len(ranks)), key=lambda k: (sizes[k], -k))])
        order = np.lexsort(keys)
        is_new = np.concatenate([[True], np.diff(keys[:, order]).any(0)])
        which = np.empty_like(order)
        which[order] = is_new.cumsum() - 1
        return order[is_new], which

    def spans(self, matrix: Codes) -> list[slice]:
        """Return the ranges of a matrix's columns that each get a product of their own."""
        return [slice(None)]

    def apply(self, function: Callable[..., Value], *operands: Codes) -> Codes:
        """Map each row of some matrices to a row of the result.

        `function` gets each operand's distinct rows side by side in one value, and gives theirs in the same way.
        """
        samples = common_sample(*operands)
        places, which = self.distinct(operands)
        result = function(*(self.value(x[places]) for x in operands))
        return for_samples(self.codes(result).reshape(len(places), -1)[which], samples[:, None])

    def each(self, formula: Callable[..., Value], *operands: Any) -> Codes:
        """Element by element, with broadcasting. An operand is an array of codes, or a number."""
        arrays = [x if isinstance(x, np.ndarray) else self.of_numbers(x) for x in operands]
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        is_one = [not samples_of(x).any() and (x == x.flat[0]).all() for x in arrays]

        def with_ones(*values: Value) -> Value:
            rest = iter(values)
            return formula(
                *(
                    self.value(x.flat[:1]) if one else next(rest)
                    for x, one in zip(arrays, is_one, strict=True)
                )
            )

        if all(is_one):
            return np.full(shape, self.codes(with_ones())[0])
        many = (
            np.broadcast_to(x, shape).reshape(-1, 1) for x, one in zip(arrays, is_one, strict=True) if not one
        )
        return self.apply(with_ones, *many).reshape(shape)

    def range_of(self, codes: Codes) -> Extent:
        """Return the least and the most that any of them can be, while observations keep to their space."""
        if not codes.size:
            return Extent(0, 0)
        low, high = self._ranges.of(self.value(np.unique(for_samples(codes, ANY))))
        return Extent(low.min(), high.max())

    def require_index(self, index: Codes, low: int, high: int) -> None:
        """Make it a fault for a whole number to be below `low`, or not below `high`."""
        if value := self._of_one_sample(index):
            least, most = self._certain_ranges.of(value)
            if least.min() < low or most.max() >= high:
                self.faults[add_up(where((value > low - 1) * (value < high), 0, math.nan))] = None

    def require_nonzero(self, divisor: Codes) -> None:
        if value := self._of_one_sample(divisor):
            self.faults[add_up(where(value, 0, math.nan))] = None

    def _of_one_sample(self, codes: Codes) -> Value | None:
        """Return what the first sample has among them, but for plain numbers. The others have the same."""
        own = codes[(samples_of(codes) <= 1) & ~is_number(codes)]
        return self.value(np.unique(for_samples(own, ANY))) if own.size else None

    def detached(self, codes: Codes) -> Codes:
        """The same numbers, through which no gradient passes."""
        result, numbers = codes.copy(), codes >> _VALUE
        for number in np.unique(numbers).tolist():
            if number and self.may_learn(value := self.values[number - 1]):
                result[numbers == number] += self.codes(detach(value))[0] - (number << _VALUE)
        return result

    def learn(self, value: Value) -> None:
        """Say that a gradient will be taken with respect to an input, as it may be to any parameter."""
        self._learns[value] = True

    def may_learn(self, root: Value) -> bool:
        def unknown_inputs(value: Value) -> Sequence[Value]:
            return () if value in self._learns or value.operation is recall else value.inputs

        for value in inputs_first([root], unknown_inputs):
            if value not in self._learns:
                self._learns[value] = value.operation in (parameter, recall) or (
                    value.operation.passes_gradient and any(self._learns[x] for x in value.inputs)
                )
        return self._learns[root]
