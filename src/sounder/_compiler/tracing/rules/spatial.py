"""Convolutions and pooling. Frames have their channels last in a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from sounder._compiler.operations.convolution import Window, convolution
from sounder._compiler.operations.elementwise import equal, where
from sounder._compiler.operations.movement import columns, join
from sounder._compiler.operations.sources import NOTHING
from sounder._compiler.tracing.codes import Codebook, Codes
from sounder._compiler.tracing.rules.products import matrix_product, shared_value
from sounder._compiler.tracing.rules.table import rule
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._compiler.values import Value

_ZERO = 0
"""The code of the number."""


def _pair(sizes: Sequence[int]) -> tuple[int, int]:
    return sizes[0], sizes[-1]


def _dilated(x: Codes, gaps: tuple[int, int]) -> Codes:
    """Return the filters with zeros between the rows and the columns."""
    sides = ((side - 1) * gap + 1 for side, gap in zip(x.shape[2:], gaps, strict=True))
    result = np.full((*x.shape[:2], *sides), _ZERO)
    result[..., :: gaps[0], :: gaps[1]] = x
    return result


def _ungrouped(weight: Codes, groups: int) -> Codes:
    """Return the filters with zeros for the channels that a filter does not see."""
    filters, channels = len(weight) // groups, weight.shape[1]
    result = np.full((len(weight), channels * groups, *weight.shape[2:]), _ZERO)
    for group in range(groups):
        own = slice(group * filters, (group + 1) * filters)
        result[own, group * channels : (group + 1) * channels] = weight[own]
    return result


@rule("convolution")
def _convolve(book: Codebook, x: Codes, weight: Codes, bias: Codes | None, *settings: Any) -> Codes:
    *sizes, transposed, more, groups = settings
    if x.ndim == 3:
        sizes = [[unit, size[0]] for unit, size in zip((1, 0, 1), sizes, strict=True)]
        planes = x[:, :, None], weight[:, :, None]
        return _convolve(book, *planes, bias, *sizes, transposed, [0, more[0]], groups)[:, :, 0]
    if x.ndim > 4:
        raise Unsupported("uses a convolution in three dimensions")
    stride, padding, dilation = map(_pair, sizes)
    weight, margins = _dilated(_ungrouped(weight, groups), dilation), [(each, each) for each in padding]
    if transposed:
        x, weight, stride = _dilated(x, stride), weight.swapaxes(0, 1)[..., ::-1, ::-1], (1, 1)
        margins = [(k - 1, k - 1 + extra) for k, extra in zip(weight.shape[2:], _pair(more), strict=True)]
    x = np.pad(x, [(0, 0), (0, 0), *margins], constant_values=_ZERO)
    if transposed:
        x = x[..., padding[0] : x.shape[2] - padding[0], padding[1] : x.shape[3] - padding[1]]
    frames, weight = x.transpose(0, 2, 3, 1), weight.transpose(2, 3, 1, 0)
    weights, start = shared_value(book, weight), NOTHING if bias is None else shared_value(book, bias)
    if not (weights and start):
        raise Unsupported("uses a convolution whose filters depend on the observation")
    window = Window(*frames.shape[1:], weight.shape[3], *weight.shape[:2], *stride)  # type: ignore[call-arg]

    def each_frame(x: Value) -> Value:
        size = frames[0].size
        return join(
            *(convolution(columns(x, at, size), weights, start, window) for at in range(0, x.width, size))
        )

    if weight.shape[:2] == stride == (1, 1):
        result = matrix_product(book, frames.reshape(-1, window.channels), weight[0, 0], bias)
    else:
        result = book.apply(each_frame, frames.reshape(len(x), -1))
    return result.reshape(len(x), window.down, window.across, -1).transpose(0, 3, 1, 2)


def _first_largest(book: Codebook, candidates: Sequence[Codes]) -> Codes:
    """Only the first of equals gets the gradient. A NaN counts as the largest."""
    result = candidates[0]
    for other in candidates[1:]:
        result = book.each(
            lambda best, other: where(equal(other, other) > (best < other), best, other), result, other
        )
    return result


@rule("max_pool2d_with_indices")
def _max_pool(
    book: Codebook,
    x: Codes,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Codes]:
    """Along rows and then down columns. A window that overhangs the edge sees its nearest element again."""
    settings = list(zip(*map(_pair, (kernel, stride or kernel, padding, dilation)), strict=True))
    for axis in (-1, -2):
        (size, hop, margin, gap), side = settings[axis], x.shape[axis]
        spans = sliding_window_view(
            np.arange(-margin, side + margin + (hop - 1) * ceil_mode), gap * (size - 1) + 1
        )
        windows = spans[::hop, ::gap][spans[::hop, 0] < side]
        inside = np.ma.masked_outside(windows, 0, side - 1)
        windows = windows.clip(inside.min(1).data[:, None], inside.max(1).data[:, None])
        x = _first_largest(book, [x.take(places, axis) for places in windows.T])
    return (x,)


@rule("adaptive_max_pool2d")
def _adaptive_max_pool(book: Codebook, x: Codes, sizes: Sequence[int]) -> tuple[Codes]:
    for axis in (-1, -2):
        edges = np.arange(sizes[axis] + 1) * x.shape[axis]
        first, last = edges[:-1] // sizes[axis], -(-edges[1:] // sizes[axis]) - 1
        x = _first_largest(
            book, [x.take(np.minimum(first + k, last), axis) for k in range((last - first).max() + 1)]
        )
    return (x,)


def _separable(name: str) -> Callable[..., Codes]:
    """A linear operation that is one matrix along each side. PyTorch shows which, on stripes."""

    def resample(book: Codebook, x: Codes, *settings: Any) -> Codes:
        height, width = x.shape[-2:]

        def probe(stripes: torch.Tensor) -> np.ndarray:
            return getattr(torch.ops.aten, name)(
                stripes.expand(-1, 1, height, width).double(), *settings
            ).numpy()

        down, across = probe(torch.eye(height)[:, None, :, None]), probe(torch.eye(width)[:, None, None, :])
        for matrix in (across[:, 0, 0] / down[:, 0, 0, 0].sum(), down[:, 0, :, 0]):
            rows = matrix_product(book, x.reshape(-1, x.shape[-1]), book.of_numbers(matrix))
            x = rows.reshape(*x.shape[:-1], -1).swapaxes(-1, -2)
        return x

    return resample


for _name in ("avg_pool2d", "_adaptive_avg_pool2d", "upsample_bilinear2d", "upsample_bicubic2d"):
    rule(_name)(_separable(_name))
