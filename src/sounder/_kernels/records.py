"""The groups of arrays that kernels take, with their Numba types."""

from typing import NamedTuple

import numpy as np
from numba import boolean, float32, float64, int64, typeof, uint8, uint64

from sounder._kernels.jit import record_type

FLAGS, FLAG_ROWS = boolean[::1], boolean[:, ::1]
VECTOR, MATRIX = float32[::1], float32[:, ::1]
DOUBLES, INDICES, COUNTERS = float64[::1], int64[::1], uint64[::1]
BYTE_ROWS = uint8[:, ::1]

LINEAR, TANH, RELU, LSTM = range(4)


class Layer(NamedTuple):
    """A layer, and where its parameters start in the flat vector, its activations in `Program.work`, and its
    memory in a row of `Inputs.states`.

    A convolution has a `kernel`. It maps `inputs` to `outputs` at each of its `positions` in a `frame` of that
    many floats. A layer that `shares_input` with a later one adds its gradient to the other's. A `sparse` one
    reads a convolution's output.
    """

    kind: int
    inputs: int
    outputs: int
    weights_at: int
    bias_at: int
    input_at: int
    output_at: int
    state_at: int
    shares_input: int
    sparse: int
    kernel: int = 0
    stride: int = 0
    width: int = 0
    frame: int = 0
    positions: int = 1


LAYER = np.dtype([(name, np.int64) for name in Layer._fields])


class Program(NamedTuple):
    """A network as a list of layers, with room for the activations of `capacity` steps.

    The first `actor_layers` end in the policy head; the rest, if any, end in the value. The normalised
    inputs are at the beginning of `work`, and `back` mirrors it with gradients. An image is stored in `planes`.

    It runs the layers from `first_layer` up to `last_layer`: all, the actor's, or the critic's, whose
    parameters are those from `critic_at` on.
    """

    layers: np.ndarray
    actor_layers: int
    first_layer: int
    last_layer: int
    critic_at: int
    capacity: int
    log_std_at: int
    planes: int
    weights: np.ndarray
    work: np.ndarray
    back: np.ndarray
    scratch: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    limit: float


PROGRAM = record_type(Program, typeof(np.empty(0, LAYER)), *[int64] * 7, *[VECTOR] * 6, float64)


class Inputs(NamedTuple):
    """What a network reads, a row for each step. Rows `envs` apart follow each other in time."""

    features: np.ndarray
    pixels: np.ndarray
    starts: np.ndarray
    states: np.ndarray
    envs: int


INPUTS = record_type(Inputs, MATRIX, BYTE_ROWS, FLAGS, MATRIX, int64)


class Samples(NamedTuple):
    """What a loss reads, a row for each step. `sizes` has the number of options of each discrete action."""

    sizes: np.ndarray
    masks: np.ndarray
    actions: np.ndarray
    outputs: np.ndarray
    log_probs: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray
    valid: np.ndarray


SAMPLES = record_type(Samples, INDICES, FLAG_ROWS, MATRIX, MATRIX, VECTOR, VECTOR, VECTOR, FLAGS)

NO_POLICY, LIKELIHOOD, RATIO, Q_VALUES = range(4)


class Terms(NamedTuple):
    """Which policy term a loss has, and the weights of the others."""

    policy: int
    clip: float
    kl: float
    entropy: float
    value: float


TERMS = record_type(Terms, int64, *[float64] * 4)

STATISTICS = ("samples", "policy_loss", "value_loss", "entropy", "kl", "clip_fraction", "ratio_error")
"""The sums over samples that a gradient computation adds to."""
SAMPLE_COUNT, POLICY_LOSS, VALUE_LOSS, ENTROPY, KL, CLIPPED, RATIO_ERROR = range(len(STATISTICS))

ADAM, RMSPROP, SGD = range(3)


class Descent(NamedTuple):
    """An optimizer. Each writer counts its steps in its own `slot` of `counts`, so that none is lost.

    `totals` collects this writer's steps taken, their gradient norms, and the steps refused as non-finite.
    """

    rule: int
    epsilon: float
    max_norm: float
    weights: np.ndarray
    first: np.ndarray
    second: np.ndarray
    counts: np.ndarray
    slot: int
    totals: np.ndarray


DESCENT = record_type(Descent, int64, float64, float64, VECTOR, VECTOR, VECTOR, INDICES, int64, DOUBLES)
