"""Forward and backward passes of each kind of layer.

Activations are `[step, unit]`, where the steps are `length` consecutive groups of `len(rows)` sequences.
Weights are `[input, output]`.
"""

from typing import Any

import numpy as np

from sounder._kernels.activations import ONE, ZERO, sigmoid, tanh
from sounder._kernels.jit import inner
from sounder._kernels.linear import add_outer, add_row_sum, affine, transpose
from sounder._kernels.records import RELU, TANH, Inputs, Program
from sounder._kernels.simd import matrix
from sounder._kernels.sparse import product_where, sparse_affine

LSTM_BUFFERS = 4
"""An LSTM keeps its output, then the previous output, the previous cell, and the new cell."""


@inner
def activate(layer: Any, work: np.ndarray, steps: int) -> None:
    y = matrix(work, layer.output_at, 1, steps * layer.positions * layer.outputs)
    if layer.kind == TANH:
        for i in range(y.size):
            y[0, i] = tanh(y[0, i])
    elif layer.kind == RELU:
        for i in range(y.size):
            y[0, i] *= np.float32(y[0, i] > ZERO)  # A choice would compile to a masked store.


@inner
def activate_backward(layer: Any, work: np.ndarray, back: np.ndarray, steps: int) -> None:
    y = matrix(work, layer.output_at, 1, steps * layer.positions * layer.outputs)
    dy = matrix(back, layer.output_at, 1, y.size)
    if layer.kind == TANH:
        for i in range(y.size):
            dy[0, i] *= ONE - y[0, i] * y[0, i]
    elif layer.kind == RELU:
        for i in range(y.size):
            dy[0, i] *= np.float32(y[0, i] > ZERO)


@inner
def dense_forward(layer: Any, weights: np.ndarray, work: np.ndarray, steps: int) -> None:
    x, y = (
        matrix(work, layer.input_at, steps, layer.inputs),
        matrix(work, layer.output_at, steps, layer.outputs),
    )
    bias = matrix(weights, layer.bias_at, 1, layer.outputs)
    w = matrix(weights, layer.weights_at, layer.inputs, layer.outputs)
    if layer.sparse:
        sparse_affine(y, x, w, bias)
    else:
        affine(y, x, w, bias)


@inner
def dense_backward(layer: Any, program: Program, gradient: np.ndarray, steps: int) -> None:
    inputs, outputs = layer.inputs, layer.outputs
    x, dy = (
        matrix(program.work, layer.input_at, steps, inputs),
        matrix(program.back, layer.output_at, steps, outputs),
    )
    w, dw = (
        matrix(program.weights, layer.weights_at, inputs, outputs),
        matrix(gradient, layer.weights_at, inputs, outputs),
    )
    dx = matrix(program.back, layer.input_at, steps, inputs)
    add_row_sum(matrix(gradient, layer.bias_at, 1, outputs), dy, program.scratch)
    if layer.sparse:
        flipped = matrix(program.scratch, 0, inputs, steps)
        transpose(flipped, x)
        sparse_affine(dw, flipped, dy, dw)
        product_where(dx, dy, w, x)  # The ReLU below lets no other gradient through.
        return
    add_outer(dw, x, dy)
    if layer.input_at > 0:
        flipped = matrix(program.scratch, 0, outputs, inputs)
        transpose(flipped, w)
        affine(dx, dy, flipped, dx if layer.shares_input else matrix(dx, 0, 0, 0))


@inner
def lstm_forward(layer: Any, program: Program, inputs: Inputs, rows: np.ndarray, length: int) -> None:
    """The recurrence alone. The layer below supplies the inputs' part of the gates, which it overwrites."""
    work, size, count = program.work, layer.outputs, len(rows)
    steps, block = count * length, program.capacity * size
    output = matrix(work, layer.output_at, steps, size)
    before = matrix(work, layer.output_at + block, steps, size)
    cell_before = matrix(work, layer.output_at + 2 * block, steps, size)
    cell = matrix(work, layer.output_at + 3 * block, steps, size)
    recurrent = matrix(program.weights, layer.weights_at, size, 4 * size)
    for t in range(length):
        for s in range(count):
            n = t * count + s
            if t == 0:
                h = matrix(inputs.states, rows[s] * inputs.states.shape[1] + layer.state_at, 1, size)
                c = matrix(h, size, 1, size)
            else:
                h, c = matrix(output, (n - count) * size, 1, size), matrix(cell, (n - count) * size, 1, size)
            keep = ZERO if inputs.starts[rows[s] + t * inputs.envs] else ONE
            for j in range(size):
                before[n, j] = keep * h[0, j]
                cell_before[n, j] = keep * c[0, j]
        gates = matrix(work, layer.input_at + t * count * 4 * size, count, 4 * size)
        affine(gates, matrix(before, t * count * size, count, size), recurrent, gates)
        for s in range(count):
            n, gate = t * count + s, matrix(gates, s * 4 * size, 4, size)  # Input, forget, candidate, output.
            for k in range(4):
                for j in range(size):
                    gate[k, j] = tanh(gate[k, j]) if k == 2 else sigmoid(gate[k, j])
            for j in range(size):
                cell[n, j] = gate[1, j] * cell_before[n, j] + gate[0, j] * gate[2, j]
            for j in range(size):
                output[n, j] = gate[3, j] * tanh(cell[n, j])


@inner
def lstm_backward(
    layer: Any, program: Program, inputs: Inputs, rows: np.ndarray, length: int, gradient: np.ndarray
) -> None:
    work, back, size, count = program.work, program.back, layer.outputs, len(rows)
    steps, block = count * length, program.capacity * size
    cell_before = matrix(work, layer.output_at + 2 * block, steps, size)
    cell = matrix(work, layer.output_at + 3 * block, steps, size)
    d_output = matrix(back, layer.output_at, steps, size)
    d_before = matrix(back, layer.output_at + block, count, size)
    d_cell = matrix(back, layer.output_at + 2 * block, count, size)
    flipped = matrix(program.scratch, 0, 4 * size, size)
    transpose(flipped, matrix(program.weights, layer.weights_at, size, 4 * size))
    for t in range(length - 1, -1, -1):
        d_gates = matrix(back, layer.input_at + t * count * 4 * size, count, 4 * size)
        for s in range(count):
            n = t * count + s
            gate = matrix(work, layer.input_at + n * 4 * size, 4, size)
            d_gate = matrix(d_gates, s * 4 * size, 4, size)
            if t == length - 1 or inputs.starts[rows[s] + (t + 1) * inputs.envs]:
                for j in range(size):
                    d_before[s, j] = d_cell[s, j] = ZERO
            # Short loops over few arrays, because each must be proved free of overlap before it vectorises.
            for j in range(size):
                squashed, d_h = tanh(cell[n, j]), d_output[n, j] + d_before[s, j]
                d_cell[s, j] += d_h * gate[3, j] * (ONE - squashed * squashed)
                d_gate[3, j] = d_h * squashed * gate[3, j] * (ONE - gate[3, j])
            for j in range(size):
                d_gate[0, j] = d_cell[s, j] * gate[2, j] * gate[0, j] * (ONE - gate[0, j])
            for j in range(size):
                d_gate[2, j] = d_cell[s, j] * gate[0, j] * (ONE - gate[2, j] * gate[2, j])
            for j in range(size):
                d_cell[s, j] *= gate[1, j]
                d_gate[1, j] = d_cell[s, j] * cell_before[n, j] * (ONE - gate[1, j])
        affine(d_before, d_gates, flipped, matrix(d_gates, 0, 0, 0))
    before = matrix(work, layer.output_at + block, steps, size)
    add_outer(
        matrix(gradient, layer.weights_at, size, 4 * size),
        before,
        matrix(back, layer.input_at, steps, 4 * size),
    )
