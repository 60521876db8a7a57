"""Whole passes of the built-in network.

Each takes `rows`, the first steps of sequences of `length`, and works through them a cache-sized chunk at
a time. Without memory, `length` is 1.
"""

import numpy as np
from numba import int64

from sounder._kernels import records
from sounder._kernels.activations import ZERO
from sounder._kernels.convolution import convolution_backward, convolution_forward
from sounder._kernels.jit import inner, kernel
from sounder._kernels.layers import (
    activate,
    activate_backward,
    dense_backward,
    dense_forward,
    lstm_backward,
    lstm_forward,
)
from sounder._kernels.linear import clear, transpose
from sounder._kernels.losses import policy_loss, q_loss
from sounder._kernels.records import (
    DOUBLES,
    INDICES,
    INPUTS,
    MATRIX,
    PROGRAM,
    SAMPLES,
    TERMS,
    VECTOR,
    Inputs,
    Program,
    Samples,
    Terms,
)
from sounder._kernels.simd import matrix


@inner
def _gather(program: Program, inputs: Inputs, rows: np.ndarray, length: int) -> None:
    """Normalise either the features or the one image, which also becomes channels-last."""
    limit, mean, scale = np.float32(program.limit), program.mean, program.scale
    planes = matrix(program.scratch, 0, program.planes, len(mean) // program.planes)
    for t in range(length):
        for s in range(len(rows)):
            row = rows[s] + t * inputs.envs
            x = matrix(program.work, (t * len(rows) + s) * len(mean), 1, len(mean))
            for j in range(inputs.features.shape[1]):
                x[0, j] = min(max((inputs.features[row, j] - mean[j]) * scale[j], -limit), limit)
            if inputs.pixels.size:
                image = matrix(planes, 0, 1, len(mean))
                for j in range(len(mean)):
                    image[0, j] = min(
                        max((np.float32(inputs.pixels[row, j]) - mean[j]) * scale[j], -limit), limit
                    )
                transpose(matrix(x, 0, planes.shape[1], program.planes), planes)


@inner
def _forward(program: Program, inputs: Inputs, rows: np.ndarray, length: int, first_layer: int) -> None:
    steps = len(rows) * length
    _gather(program, inputs, rows, length)
    for index in range(first_layer, program.last_layer):
        layer = program.layers[index]
        if layer.kind == records.LSTM:
            lstm_forward(layer, program, inputs, rows, length)
        elif layer.kernel:
            convolution_forward(layer, program, steps)
        else:
            dense_forward(layer, program.weights, program.work, steps)
        activate(layer, program.work, steps)


@kernel((PROGRAM, INPUTS, INDICES, int64, MATRIX, VECTOR, MATRIX))
def predict(
    program: Program,
    inputs: Inputs,
    rows: np.ndarray,
    length: int,
    outputs: np.ndarray,
    values: np.ndarray,
    states: np.ndarray,
) -> None:
    """Write each step's `outputs` and `values` at its row, and the memory after each sequence to `states`."""
    actor, critic = program.layers[program.actor_layers - 1], program.layers[len(program.layers) - 1]
    chunk = program.capacity // length
    for begin in range(0, len(rows), chunk):
        part = rows[begin : begin + chunk]
        count = len(part)
        _forward(program, inputs, part, length, np.int64(0))  # type: ignore[arg-type]
        head = matrix(program.work, actor.output_at, count * length, actor.outputs)
        for t in range(length):
            for s in range(count):
                n, row = t * count + s, part[s] + t * inputs.envs
                for j in range(actor.outputs):
                    outputs[row, j] = head[n, j]
                for j in range(outputs.shape[1] - actor.outputs):
                    outputs[row, actor.outputs + j] = program.weights[program.log_std_at + j]
                values[row] = program.work[critic.output_at + n]
        for layer in program.layers:
            if layer.kind == records.LSTM:
                size = layer.outputs
                output = matrix(program.work, layer.output_at + (length - 1) * count * size, count, size)
                cell = matrix(output, 3 * program.capacity * size, count, size)
                for s in range(count):
                    state = matrix(states, (begin + s) * states.shape[1] + layer.state_at, 2, size)
                    for j in range(size):
                        state[0, j], state[1, j] = output[s, j], cell[s, j]


@inner
def own_weights(program: Program) -> tuple[int, int]:
    """The part of the flat vector that belongs to the layers which this program runs."""
    end = len(program.weights) if program.last_layer == len(program.layers) else program.critic_at
    return program.critic_at if program.first_layer else 0, end


@inner
def _seed_backward(
    program: Program,
    samples: Samples,
    terms: Terms,
    rows: np.ndarray,
    length: int,
    envs: int,
    scale: np.float32,
    gradient: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Put the loss's gradient on the heads, from where it flows back."""
    actor, critic = program.layers[program.actor_layers - 1], program.layers[len(program.layers) - 1]
    count, steps = len(rows), len(rows) * length
    head = matrix(program.work, actor.output_at, steps, actor.outputs)
    d_head = matrix(program.back, actor.output_at, steps, actor.outputs)
    clear(d_head)
    spread = matrix(program.scratch, 0, 3, samples.outputs.shape[1] - actor.outputs)
    for k in range(spread.shape[1]):
        log_std = program.weights[program.log_std_at + k]
        spread[0, k], spread[1, k], spread[2, k] = log_std, np.exp(-log_std), ZERO
    acts = program.first_layer == 0 and terms.policy != records.NO_POLICY
    criticises = program.last_layer == len(program.layers)
    value_scale = scale * np.float32(terms.value)
    for t in range(length):
        for s in range(count):
            n, row = t * count + s, rows[s] + t * envs
            valid = samples.valid[row]
            if terms.policy == records.Q_VALUES:
                if valid:
                    q_loss(samples, row, head, d_head, n, value_scale, sums)
                continue
            error = (
                program.work[critic.output_at + n] - samples.returns[row] if valid and criticises else ZERO
            )
            program.back[critic.output_at + n] = value_scale * (error + error)
            sums[records.VALUE_LOSS] += error * error
            if valid and acts:
                policy_loss(samples, row, terms, head, d_head, n, spread, scale, sums)
    for k in range(spread.shape[1] if acts else 0):
        gradient[program.log_std_at + k] += spread[2, k]


@kernel((PROGRAM, INPUTS, SAMPLES, TERMS, INDICES, int64, VECTOR, DOUBLES))
def differentiate(
    program: Program,
    inputs: Inputs,
    samples: Samples,
    terms: Terms,
    rows: np.ndarray,
    length: int,
    gradient: np.ndarray,
    sums: np.ndarray,
) -> int:
    """Set `gradient` to that of the mean loss over the valid steps, and return how many there were."""
    begin, end = own_weights(program)
    clear(matrix(gradient, begin, 1, end - begin))
    valid = 0
    for first in rows:
        for t in range(length):
            valid += samples.valid[first + t * inputs.envs]
    sums[records.SAMPLE_COUNT] += valid if program.first_layer == 0 else 0
    scale, chunk = np.float32(1 / max(valid, 1)), program.capacity // length
    first_layer = program.actor_layers if terms.policy == records.NO_POLICY else program.first_layer
    shared = program.layers[program.actor_layers - 1].shares_input
    for begin in range(0, len(rows), chunk):
        part = rows[begin : begin + chunk]
        _forward(program, inputs, part, length, 0 if shared else first_layer)
        _seed_backward(program, samples, terms, part, length, inputs.envs, scale, gradient, sums)
        for index in range(program.last_layer - 1, first_layer - 1, -1):
            layer = program.layers[index]
            activate_backward(layer, program.work, program.back, len(part) * length)
            if layer.kind == records.LSTM:
                lstm_backward(layer, program, inputs, part, length, gradient)
            elif layer.kernel:
                convolution_backward(layer, program, gradient, len(part) * length)
            else:
                dense_backward(layer, program, gradient, len(part) * length)
    return valid
