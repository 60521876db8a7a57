"""The layers that a `Model` describes."""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sounder._compiler.formulas import is_sparse
from sounder._compiler.layout import Layout
from sounder._compiler.operations import elementwise
from sounder._compiler.operations.convolution import Window, convolution
from sounder._compiler.operations.elementwise import relu, sigmoid, tanh
from sounder._compiler.operations.movement import columns, join
from sounder._compiler.operations.normalisation import standardise
from sounder._compiler.operations.products import linear, sparse_linear
from sounder._compiler.operations.sources import parameter
from sounder._compiler.values import Value
from sounder._models import encoders
from sounder._models.architecture import Architecture
from sounder._models.initialisers import Constant, Initialiser, Normal, Orthogonal
from sounder._models.inputs import Inputs
from sounder._models.model import Model
from sounder._specs.leaf import Leaf

_LAYER_NORM_EPSILON = 1e-5
_FIRST_RELU_BIAS = 0.01
"""A constant observation is normalised to zeros, and without a bias no gradient would pass the first ReLU."""
_FIRST_LAYER, _MANY_INPUTS = re.compile(r"(actor|critic|heads)\.(.*\.)?hidden\.0\.weight"), 64
_FORGET_GATE_OPEN = Constant((0, 1, 0, 0))


def lstm_cell(gates: Value, cell: Value) -> tuple[Value, Value]:
    """The output and the cell. The gates are in PyTorch's order."""
    admit, forget, candidate, emit = (columns(gates, k * cell.width, cell.width) for k in range(4))
    cell = sigmoid(forget) * cell + sigmoid(admit) * tanh(candidate)
    return sigmoid(emit) * tanh(cell), cell


def gru_cell(from_input: Value, from_hidden: Value, hidden: Value) -> Value:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (
        [columns(gates, k * hidden.width, hidden.width) for k in range(3)]
        for gates in (from_input, from_hidden)
    )
    new = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return new + sigmoid(x_update + h_update) * (hidden - new)


def windows(model: Model, leaf: Leaf) -> list[Window]:
    """The convolutions over a leaf, if it is an image."""
    kind = model.encoder if isinstance(model.encoder, str) else "small"
    return encoders.windows(kind, leaf.image) if leaf.image else []


@dataclass(frozen=True)
class Builder:
    """Adds each layer's parameters to the `layout`, and how they start to the `initialisers`.

    A layer's input is a list of values side by side.
    """

    model: Model
    inputs: Inputs
    layout: Layout = field(default_factory=Layout)
    initialisers: dict[str, Initialiser] = field(default_factory=dict)

    def with_model(self, model: Model, **settings: Any) -> "Builder":
        """Return a builder that adds other layers to the same network."""
        return dataclasses.replace(self, model=dataclasses.replace(model, **settings))

    def parameter(
        self,
        name: str,
        shape: tuple[int, ...],
        initialiser: Initialiser | None = None,
        order: tuple[int, ...] | None = None,
    ) -> Value:
        self.layout.add(name, shape, order)
        if initialiser:
            self.initialisers[name] = initialiser
        return parameter(name, math.prod(shape))

    def linear(
        self,
        name: str,
        parts: Sequence[Value],
        width: int,
        gain: float = 1,
        bias: Initialiser | None = None,
        start: Value | None = None,
        vectors: int = 1,
    ) -> Value:
        """Add a layer whose weights are orthogonal times the `gain`. It has a bias, unless it adds to a `start`.

        Each of the `parts` holds so many `vectors`, such as a list's items, and each goes through the layer.
        """
        depth, offset = sum(part.width for part in parts) // vectors, 0
        weights = self.parameter(f"{name}.weight", (width, depth), Orthogonal(gain) if gain else None, (1, 0))
        y = self.parameter(f"{name}.bias", (width,), bias) if start is None else start
        for x in parts if vectors != 1 or any(map(is_sparse, parts)) else [join(*parts)]:
            if own := x.width // vectors:
                product = sparse_linear if is_sparse(x) else linear
                y = product(x, columns(weights, offset * width, own * width), y, own, width)
            offset += own
        return y

    def encode(self, name: str, leaves: Sequence[Leaf]) -> list[Value]:
        """Convolutions over each image, beside the other leaves as they are."""
        parts, images = [], 0
        for leaf in leaves:
            x = self.inputs.leaf(leaf)
            for index, window in enumerate(windows(self.model, leaf)):
                layer = f"{name}.images.{images}.{2 * index}"
                shape = window.filters, window.channels, window.kernel_height, window.kernel_width
                weights = self.parameter(f"{layer}.weight", shape, Orthogonal(2**0.5), (2, 3, 1, 0))
                x = relu(convolution(x, weights, self.parameter(f"{layer}.bias", shape[:1]), window))
            parts.append(x)
            images += bool(leaf.image)
        return parts

    def trunk(self, name: str, parts: Sequence[Value], hidden: Sequence[int]) -> list[Value]:
        """The hidden layers, then memory."""
        model, parts = self.model, [part for part in parts if part.width]
        for index, width in enumerate(hidden):
            y = self.linear(
                f"{name}.hidden.{index}", parts, width, 2**0.5, None if index else self._bias(width)
            )
            if model.layer_norm:
                gain = self.parameter(f"{name}.norms.{index}.weight", (width,), Constant((1,)))
                shift = self.parameter(f"{name}.norms.{index}.bias", (width,))
                y = standardise(y, width, _LAYER_NORM_EPSILON) * gain + shift
            y = vars(elementwise)[str(model.activation)](y)
            parts = [parts[0] + y if model.residual and index and parts[0].width == width else y]
        for index in range(model.memory_layers if model.memory else 0):
            memory = self._lstm if model.memory == "lstm" else self._gru
            parts = [memory(f"{name}.memory.{index}", parts, model.memory_size or 0)]
        return parts

    def _bias(self, width: int) -> Initialiser | None:
        """Return how the first hidden layer's bias starts. At zero, a norm would hide how large the input is."""
        if self.model.layer_norm:
            return Normal((2 / width) ** 0.5)
        return Constant((_FIRST_RELU_BIAS,)) if self.model.activation == "relu" else None

    def _recall(self, size: int) -> tuple[Value, Value]:
        """Part of the memory, and the same cleared where an episode starts."""
        recalled = self.inputs.recall(size)
        return recalled, recalled * (1 - self.inputs.starts)

    def _lstm(self, name: str, parts: Sequence[Value], size: int) -> Value:
        (last_hidden, hidden), (last_cell, cell) = self._recall(size), self._recall(size)
        from_input = self.linear(f"{name}.input", parts, 4 * size, bias=_FORGET_GATE_OPEN)
        gates = self.linear(f"{name}.recurrent", [hidden], 4 * size, start=from_input)
        hidden, cell = lstm_cell(gates, cell)
        self.inputs.remember(last_hidden, hidden)
        self.inputs.remember(last_cell, cell)
        return hidden

    def _gru(self, name: str, parts: Sequence[Value], size: int) -> Value:
        last, hidden = self._recall(size)
        from_input = self.linear(f"{name}.input", parts, 3 * size)
        hidden = gru_cell(from_input, self.linear(f"{name}.recurrent", [hidden], 3 * size), hidden)
        self.inputs.remember(last, hidden)
        return hidden


def has_own_critic(architecture: Architecture) -> bool:
    """Return whether a critic of states would have built-in layers of its own."""
    model = architecture.model
    return bool(
        architecture.hides_some or (model and (model.encoder is None or model.critic_hidden is not None))
    )


def layers_of_many_inputs(layout: Layout) -> list[str]:
    """Return the weights of those first hidden layers that have enough inputs to fit noise."""
    return [
        name
        for name, shape in layout.shapes.items()
        if _FIRST_LAYER.fullmatch(name) and shape[1] > _MANY_INPUTS
    ]


def state_size(model: Model) -> int:
    """Return the floats of memory in one trunk."""
    return {None: 0, "gru": 1, "lstm": 2}[model.memory] * (model.memory_size or 0) * model.memory_layers
