"""Tracing at one length of each list, so that the values have the same structure as at any other."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sounder._compiler.operations.sources import constant
from sounder._compiler.sizes import evaluated
from sounder._compiler.tracing.codes import (
    ANY,
    Codebook,
    Codes,
    code_of,
    for_samples,
    is_number,
    numbers_of,
    parts_of,
)
from sounder._compiler.values import Operation, Value

_WORTH_A_PRODUCT = 8
"""Columns. Narrower parts of a row are joined, and multiplied together."""


class _Provisional(Operation):
    """It has no kernel, and no graph can name it. `generalise.py` replaces it."""

    def __init__(self, name: str) -> None:
        self.name = name


class AtLengths(_Provisional):
    """An input whose width is a `Size`, at these lengths of the lists."""

    def __call__(self, value: Value, lengths: Mapping[int, int]) -> Value:
        width = evaluated(value.width, lengths)
        return value if width == value.width else self.node((), (value, width))

    def shape(self, value: Value, width: int) -> int:
        return width

    def is_per_step(self, *inputs: Value) -> bool:
        return True


class Rearranged(_Provisional):
    """Any columns of its inputs. The setting has their codes, in which a value's number is its place among those."""

    def shape(self, *arguments: Any) -> int:
        return len(np.frombuffer(arguments[-1], np.int64))


at_lengths, rearranged = AtLengths("at_lengths"), Rearranged("rearranged")


class ListCodebook(Codebook):
    """It makes no choice that could go the other way at another length, and leaves open how columns are moved."""

    def value(self, codes: Codes) -> Value:
        codes = for_samples(codes.ravel(), ANY)
        numbers, wanted = parts_of(codes)
        present, places = np.unique(numbers, return_inverse=True)
        sources = [self.values[number - 1] for number in present.tolist() if number]
        if len(plain := codes[numbers == 0]):
            sources.insert(0, constant(numbers_of(plain)))
            wanted[numbers == 0] = np.arange(len(plain))
        if len(sources) == 1 and np.array_equal(wanted, np.arange(sources[0].width)):
            return sources[0]
        return rearranged.node(tuple(sources), (code_of(places, wanted).tobytes(),))

    def distinct(self, operands: Sequence[Codes]) -> tuple[np.ndarray, np.ndarray]:
        """Which operand is the largest may depend on the lengths. Unless one has every row, they keep their order."""
        places, which = super().distinct(operands)
        if len(operands) == 1 or any(
            len(Codebook.distinct(self, [x[places]])[0]) == len(places) for x in operands
        ):
            return places, which
        return np.sort(places), np.argsort(np.argsort(places))[which]

    def each(self, formula: Callable[..., Value], *operands: Any) -> Codes:
        return super().each(formula, *(self._whole(x) if isinstance(x, np.ndarray) else x for x in operands))

    def _whole(self, codes: Codes) -> Codes:
        """Make one value of an array of numbers, such as a diagonal mask, to keep its pattern out of the codes."""
        if not is_number(codes).all():
            return codes
        varying = tuple(slice(None if np.diff(codes, axis=axis).any() else 1) for axis in range(codes.ndim))
        if (own := codes[varying]).size <= 1:
            return codes
        return np.broadcast_to(self.codes(constant(numbers_of(own))).reshape(own.shape), codes.shape)

    def spans(self, matrix: Codes) -> list[slice]:
        """The parts of a `cat` are multiplied apart. So nothing is interleaved, and a context is multiplied once."""
        codes = for_samples(matrix, ANY)
        steps = np.diff(codes)
        is_seam = (steps != steps[0]).any(0) | (np.diff(parts_of(codes[0])[0]) != 0)
        edges = [0, *(np.flatnonzero(is_seam) + 1).tolist(), codes.shape[1]]
        cuts = [
            edge
            for before, edge, after in zip(edges, edges[1:], edges[2:], strict=False)
            if max(edge - before, after - edge) >= _WORTH_A_PRODUCT and (codes != codes[0]).any()
        ]
        return [slice(*ends) for ends in itertools.pairwise([0, *cuts, codes.shape[1]])]
