"""A convolution as a dense layer over the patches of one frame at a time, and its two gradients.

Frames are `[y, x, channel]`, and weights `[kernel y, kernel x, channel, filter]`. The gradients skip the zeros that
a ReLU leaves in theirs. They make the patches again, which is quicker than fetching them from beyond the cache.
"""

from typing import Any, NamedTuple

import numpy as np

from sounder._compiler.operations.movement import transpose
from sounder._compiler.operations.sources import NOTHING
from sounder._compiler.values import Cursor, Operation, Value
from sounder._kernels import linear
from sounder._kernels.jit import inner
from sounder._kernels.simd import LANES, add_lanes, copy_lanes
from sounder._kernels.sparse import sparse_affine
from sounder._kernels.views import matrix

_GATHER, _SCATTER = np.False_, np.True_  # Numba would compile a copy for each Python literal.


class Window(NamedTuple):
    """The size of an unpadded input, and of the kernel and its strides. `down` and `across` count its positions."""

    height: int
    width: int
    channels: int
    filters: int
    kernel_height: int
    kernel_width: int
    stride_down: int
    stride_across: int

    @property
    def down(self) -> int:
        return (self.height - self.kernel_height) // self.stride_down + 1

    @property
    def across(self) -> int:
        return (self.width - self.kernel_width) // self.stride_across + 1

    @property
    def patch(self) -> int:
        return self.kernel_height * self.kernel_width * self.channels


@inner
def _move_patches(window: Window, frame: np.ndarray, patches: np.ndarray, scatter: np.bool_) -> None:
    """Copy each patch of the frame into a row of `patches`; or, to `scatter`, add the rows onto the frame."""
    channels, patch = window.channels, patches.shape[1]
    run, line, hop = window.kernel_width * channels, window.width * channels, window.stride_across * channels
    across = (window.width - window.kernel_width) // window.stride_across + 1
    for y in range(len(patches) // across):
        for row in range(window.kernel_height):
            for j in range(0, run, LANES):
                here, there = (y * window.stride_down + row) * line + j, y * across * patch + row * run + j
                for x in range(across):
                    if scatter:
                        add_lanes(frame, here + x * hop, patches, there + x * patch, run - j)
                    else:
                        copy_lanes(patches, there + x * patch, frame, here + x * hop, run - j)


class _Windowed(Operation):
    def widths(self, window: Window) -> tuple[int, int, int]:
        """Return the sizes of the frame, the weights and the result."""
        self.require(min(window) > 0 and min(window.down, window.across) > 0)
        frame = window.height * window.width * window.channels
        return frame, window.patch * window.filters, window.down * window.across * window.filters

    def cost(self, y: Value) -> int:
        (window,) = y.settings
        return self.widths(window)[2] * window.patch

    def scratch(self, y: Value, steps: int) -> int:
        (window,) = y.settings
        return window.down * window.across * (window.patch + window.filters)


def _planes(x: Any, height: int, width: int) -> Any:
    """Return the frames with their axes in PyTorch's order."""
    return x.unflatten(1, (height, width, -1)).permute(0, 3, 1, 2)


def _filters(w: Any, window: Window) -> Any:
    return w.reshape(window.kernel_height, window.kernel_width, window.channels, -1).permute(3, 2, 0, 1)


class Convolution(_Windowed):
    def shape(self, x: Value, w: Value, bias: Value, window: Window) -> int:
        frame, weights, result = self.widths(window)
        self.require((x.width, w.width) == (frame, weights) and bias.width in (0, window.filters))
        self.require(not (w.per_step or bias.per_step))
        return result

    @staticmethod
    @inner
    def kernel(
        at: Cursor, out: np.ndarray, x: np.ndarray, w: np.ndarray, bias: np.ndarray, window: Window
    ) -> None:
        filters = window.filters
        patches = matrix(at.scratch, 0, out.shape[1] // filters, w.size // filters)
        weights, start = matrix(w, 0, patches.shape[1], filters), matrix(bias, 0, min(bias.size, 1), filters)
        for n in range(len(out)):
            _move_patches(window, matrix(x, n * x.shape[1], 0, 0), patches, _GATHER)
            linear.affine(matrix(out, n * out.shape[1], len(patches), filters), patches, weights, start)

    def reference(self, at: Any, x: Any, w: Any, bias: Any, window: Window) -> Any:
        frames, bias = _planes(x, window.height, window.width), bias[0] if bias.shape[1] else None
        stride = window[-2:]
        if window.across == 1:  # On AVX-512, PyTorch 2.13 makes garbage of one strided column of one channel.
            frames, stride = frames[..., : window.kernel_width], (window.stride_down, 1)
        return at.torch.conv2d(frames, _filters(w, window), bias, stride).permute(0, 2, 3, 1).flatten(1)

    def derivative(
        self, k: int, dy: Value, y: Value, x: Value, w: Value, bias: Value, window: Window
    ) -> Value:
        if k == 0:
            return frame_gradient(dy, transpose(w, window.patch, window.filters), window)
        return transpose(filter_gradient(x, dy, window), window.filters, window.patch) if k == 1 else dy


class FrameGradient(_Windowed):
    """From the result's gradient `z`, and the weights transposed: a row for each filter."""

    def shape(self, z: Value, flipped: Value, window: Window) -> int:
        frame, weights, result = self.widths(window)
        self.require((z.width, flipped.width) == (result, weights) and not flipped.per_step)
        return frame

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, z: np.ndarray, flipped: np.ndarray, window: Window) -> None:
        filters = window.filters
        patches = matrix(at.scratch, 0, z.shape[1] // filters, flipped.size // filters)
        for n in range(len(out)):
            result = matrix(z, n * z.shape[1], len(patches), filters)
            frame = matrix(out, n * out.shape[1], 1, out.shape[1])
            sparse_affine(patches, result, matrix(flipped, 0, filters, patches.shape[1]), matrix(z, 0, 0, 0))
            linear.clear(frame)
            _move_patches(window, frame, patches, _SCATTER)

    def reference(self, at: Any, z: Any, flipped: Any, window: Window) -> Any:
        size = z.shape[0], window.channels, window.height, window.width
        filters = _filters(flipped.reshape(window.filters, -1).T, window)
        frames = at.torch.nn.grad.conv2d_input(
            size, filters, _planes(z, window.down, window.across), window[-2:]
        )
        return frames.permute(0, 2, 3, 1).flatten(1)

    def derivative(self, k: int, dy: Value, y: Value, z: Value, flipped: Value, window: Window) -> Value:
        if k == 0:
            return convolution(dy, transpose(flipped, window.filters, window.patch), NOTHING, window)
        return filter_gradient(dy, z, window)


class FilterGradient(_Windowed):
    """From the frames and the result's gradient `z`. It has a row for each filter."""

    sums_steps = True

    def shape(self, x: Value, z: Value, window: Window) -> int:
        frame, weights, result = self.widths(window)
        self.require((x.width, z.width, x.per_step) == (frame, result, z.per_step))
        return weights

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray, z: np.ndarray, window: Window) -> None:
        filters = window.filters
        patches = matrix(at.scratch, 0, z.shape[1] // filters, out.size // filters)
        flipped = matrix(out, 0, filters, patches.shape[1])
        by_filter = matrix(patches, patches.size, filters, len(patches))
        if at.fresh:
            linear.clear(out)
        for n in range(len(x)):
            _move_patches(window, matrix(x, n * x.shape[1], 0, 0), patches, _GATHER)
            linear.transpose(by_filter, matrix(z, n * z.shape[1], len(patches), filters))
            sparse_affine(flipped, by_filter, patches, flipped)

    def reference(self, at: Any, x: Any, z: Any, window: Window) -> Any:
        size = window.filters, window.channels, window.kernel_height, window.kernel_width
        frames, results = _planes(x, window.height, window.width), _planes(z, window.down, window.across)
        return (
            at.torch.nn.grad.conv2d_weight(frames, size, results, window[-2:])
            .permute(0, 2, 3, 1)
            .reshape(1, -1)
        )

    def derivative(self, k: int, dy: Value, y: Value, x: Value, z: Value, window: Window) -> Value:
        if k == 0:
            return frame_gradient(z, dy, window)
        return convolution(x, transpose(dy, window.filters, window.patch), NOTHING, window)


convolution = Convolution("convolution")
frame_gradient, filter_gradient = FrameGradient("frame_gradient"), FilterGradient("filter_gradient")
