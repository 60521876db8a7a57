"""A convolution as a dense layer over the patches of one frame at a time. Frames are `[y, x, channel]`."""

from typing import Any

import numpy as np

from sounder._kernels.jit import inner
from sounder._kernels.linear import add_row_sum, affine, clear, transpose
from sounder._kernels.records import Program
from sounder._kernels.simd import LANES, add_lanes, copy_lanes, matrix
from sounder._kernels.sparse import sparse_affine

_GATHER, _SCATTER = np.False_, np.True_  # Numba would compile a copy for each Python literal.


@inner
def _move_patches(layer: Any, frame: np.ndarray, patches: np.ndarray, scatter: np.bool_) -> None:
    """Copy each patch of the frame into a row of `patches`; or, to `scatter`, add the rows onto the frame."""
    channels = layer.inputs // (layer.kernel * layer.kernel)
    run, line, hop = layer.kernel * channels, layer.width * channels, layer.stride * channels
    across = (layer.width - layer.kernel) // layer.stride + 1
    for y in range(layer.positions // across):
        for row in range(layer.kernel):
            for j in range(0, run, LANES):
                here, there = (y * layer.stride + row) * line + j, y * across * layer.inputs + row * run + j
                for x in range(across):
                    if scatter:
                        add_lanes(frame, here + x * hop, patches, there + x * layer.inputs, run - j)
                    else:
                        copy_lanes(patches, there + x * layer.inputs, frame, here + x * hop, run - j)


@inner
def convolution_forward(layer: Any, program: Program, steps: int) -> None:
    patches = matrix(program.scratch, 0, layer.positions, layer.inputs)
    weights = matrix(program.weights, layer.weights_at, layer.inputs, layer.outputs)
    bias = matrix(program.weights, layer.bias_at, 1, layer.outputs)
    for n in range(steps):
        frame = matrix(program.work, layer.input_at + n * layer.frame, 1, layer.frame)
        _move_patches(layer, frame, patches, _GATHER)
        output_at = layer.output_at + n * layer.positions * layer.outputs
        affine(matrix(program.work, output_at, layer.positions, layer.outputs), patches, weights, bias)


@inner
def convolution_backward(layer: Any, program: Program, gradient: np.ndarray, steps: int) -> None:
    """Patches are made again, which is quicker than fetching them from beyond the cache."""
    positions, inputs, outputs = layer.positions, layer.inputs, layer.outputs
    patches = matrix(program.scratch, 0, positions, inputs)
    flipped = matrix(program.scratch, patches.size, outputs, inputs)
    d_flipped = matrix(flipped, flipped.size, outputs, inputs)
    by_filter = matrix(d_flipped, d_flipped.size, outputs, positions)
    d_weights = matrix(gradient, layer.weights_at, inputs, outputs)
    transpose(flipped, matrix(program.weights, layer.weights_at, inputs, outputs))
    transpose(d_flipped, d_weights)
    for n in range(steps):
        frame_at = layer.input_at + n * layer.frame
        dy = matrix(program.back, layer.output_at + n * positions * outputs, positions, outputs)
        _move_patches(layer, matrix(program.work, frame_at, 1, layer.frame), patches, _GATHER)
        transpose(by_filter, dy)
        sparse_affine(d_flipped, by_filter, patches, d_flipped)
        add_row_sum(matrix(gradient, layer.bias_at, 1, outputs), dy, program.scratch)
        if layer.input_at > 0:
            sparse_affine(patches, dy, flipped, matrix(dy, 0, 0, 0))
            d_frame = matrix(program.back, frame_at, 1, layer.frame)
            clear(d_frame)
            _move_patches(layer, d_frame, patches, _SCATTER)
    transpose(d_weights, d_flipped)
