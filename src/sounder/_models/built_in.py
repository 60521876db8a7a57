"""The graph that a `Model` describes."""

import math
from collections.abc import Sequence

import numpy as np

from sounder._compiler.layout import Layout
from sounder._compiler.operations import elementwise
from sounder._compiler.operations.convolution import Window, convolution
from sounder._compiler.operations.elementwise import maximum, relu, sigmoid, tanh, where
from sounder._compiler.operations.movement import columns, join, take, transpose
from sounder._compiler.operations.normalisation import standardise
from sounder._compiler.operations.products import linear, sparse_linear
from sounder._compiler.operations.reductions import add_up
from sounder._compiler.operations.sources import parameter
from sounder._compiler.values import Value
from sounder._models import encoders, joint_actions
from sounder._models.architecture import Architecture
from sounder._models.conversions import converted
from sounder._models.inputs import Inputs, masks
from sounder._models.model import Model
from sounder._specs.observations import Leaf

_LAYER_NORM_EPSILON = 1e-5
_FIRST_RELU_BIAS = 0.01
"""A constant observation is normalised to zeros, and without a bias no gradient would pass the first ReLU."""


def is_sparse(x: Value) -> bool:
    """After a convolution's ReLU, often nine values in ten are zero."""
    while x.operation in (take, transpose):
        x = x.inputs[0]
    return x.operation is relu and x.inputs[0].operation is convolution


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


class Builder:
    """Adds each layer's parameters to `layout` as it goes. A layer's input is a list of values side by side."""

    def __init__(self, model: Model, inputs: Inputs, layout: Layout) -> None:
        self._model, self._inputs, self._layout = model, inputs, layout

    def _vector(self, name: str, size: int) -> Value:
        self._layout.add(name, (size,))
        return parameter(name, size)

    def linear(self, name: str, parts: Sequence[Value], width: int, start: Value | None = None) -> Value:
        """With a bias, unless there is a `start` to add to."""
        depth, offset = sum(part.width for part in parts), 0
        self._layout.add(f"{name}.weight", (width, depth), (1, 0))
        weights = parameter(f"{name}.weight", depth * width)
        y = self._vector(f"{name}.bias", width) if start is None else start
        for x in parts if any(map(is_sparse, parts)) else [join(*parts)]:
            own = columns(weights, offset * width, x.width * width)
            y = (sparse_linear if is_sparse(x) else linear)(x, own, y, x.width, width)
            offset = offset + x.width
        return y

    def encode(self, name: str, leaves: Sequence[Leaf]) -> list[Value]:
        """Convolutions over each image, beside the other leaves as they are."""
        parts, images = [], 0
        for leaf in leaves:
            x = self._inputs.leaf(leaf)
            for index, window in enumerate(windows(self._model, leaf)):
                layer = f"{name}.images.{images}.{2 * index}"
                shape = window.filters, window.channels, window.kernel_height, window.kernel_width
                self._layout.add(f"{layer}.weight", shape, (2, 3, 1, 0))
                weights = parameter(f"{layer}.weight", math.prod(shape))
                x = relu(convolution(x, weights, self._vector(f"{layer}.bias", window.filters), window))
            parts.append(x)
            images += bool(leaf.image)
        return parts

    def trunk(self, name: str, parts: Sequence[Value], hidden: Sequence[int]) -> list[Value]:
        """The hidden layers, then memory."""
        model, parts = self._model, [part for part in parts if part.width]
        for index, width in enumerate(hidden):
            y = self.linear(f"{name}.hidden.{index}", parts, width)
            if model.layer_norm:
                gain, shift = (
                    self._vector(f"{name}.norms.{index}.{part}", width) for part in ("weight", "bias")
                )
                y = standardise(y, width, _LAYER_NORM_EPSILON) * gain + shift
            y = vars(elementwise)[str(model.activation)](y)
            parts = [parts[0] + y if model.residual and index and parts[0].width == width else y]
        for index in range(model.memory_layers if model.memory else 0):
            memory = self._lstm if model.memory == "lstm" else self._gru
            parts = [memory(f"{name}.memory.{index}", parts, model.memory_size or 0)]
        return parts

    def _recall(self, size: int) -> tuple[Value, Value]:
        """Part of the memory, and the same cleared where an episode starts."""
        recalled = self._inputs.recall(size)
        return recalled, recalled * (1 - self._inputs.starts)

    def _lstm(self, name: str, parts: Sequence[Value], size: int) -> Value:
        (last_hidden, hidden), (last_cell, cell) = self._recall(size), self._recall(size)
        from_input = self.linear(f"{name}.input", parts, 4 * size)
        hidden, cell = lstm_cell(self.linear(f"{name}.recurrent", [hidden], 4 * size, from_input), cell)
        self._inputs.remember(last_hidden, hidden)
        self._inputs.remember(last_cell, cell)
        return hidden

    def _gru(self, name: str, parts: Sequence[Value], size: int) -> Value:
        last, hidden = self._recall(size)
        from_input = self.linear(f"{name}.input", parts, 3 * size)
        hidden = gru_cell(from_input, self.linear(f"{name}.recurrent", [hidden], 3 * size), hidden)
        self._inputs.remember(last, hidden)
        return hidden


def has_own_critic(architecture: Architecture) -> bool:
    model = architecture.model
    assert model is not None
    return model.encoder is None or model.critic_hidden is not None or bool(architecture.unseen)


def state_size(model: Model) -> int:
    """Of one trunk."""
    return {None: 0, "gru": 1, "lstm": 2}[model.memory] * (model.memory_size or 0) * model.memory_layers


def _centred(architecture: Architecture, advantages: Value) -> Value:
    """Return the advantages less their mean, unless there are masks.

    An action's value must depend neither on which others are legal nor on one that is never learnt about.
    """
    legal = masks(architecture.interface)
    if not legal.width:
        return advantages - add_up(advantages) / advantages.width
    if architecture.heads.revision:
        return advantages
    return advantages - add_up(where(legal, advantages, 0)) / maximum(add_up(legal), 1)


def heads(
    architecture: Architecture, inputs: Inputs, layout: Layout, own_encoding: Value | None
) -> dict[str, Value]:
    """The logits and means as "outputs", a critic of states' "values", and what an encoder gave as "encoded"."""
    model = architecture.model
    assert model is not None
    builder = Builder(model, inputs, layout)
    if model.encoder is None and not architecture.unseen:
        encoded, parts = [], [inputs.read(slice(0, architecture.features))]
    else:
        encoded = [own_encoding] if own_encoding else builder.encode("encoder", architecture.visible)
        parts = [*encoded, inputs.read(architecture.told)]
    features = builder.trunk("actor", parts, model.hidden or ())
    results = {"outputs": builder.linear("policy", features, architecture.head), "encoded": join(*encoded)}
    kind, continuous = architecture.heads, architecture.interface.actions.continuous
    results["outputs"] = converted(
        architecture, results["outputs"], lambda name, means: builder.linear(name, features, means.width)
    )
    if kind.dueling:
        results["outputs"] = _centred(architecture, results["outputs"]) + builder.linear("value", features, 1)
    if kind.q_values and architecture.combinations:
        actions, legal = architecture.interface.actions, masks(architecture.interface)
        together = builder.linear("actor.joint", features, architecture.combinations)
        results["action_values"] = joint_actions.combine(actions, results["outputs"], together)
        results["outputs"] = joint_actions.best_completions(actions, results["action_values"], legal)
    if kind.critics and continuous and not kind.deterministic:
        log_std = builder.linear("deviation", features, continuous, parameter("log_std", continuous))
        results["outputs"] = join(results["outputs"], log_std)
    if kind.q_values or kind.critics:
        return results
    if has_own_critic(architecture):
        parts += builder.encode("critic", architecture.unseen)
        hidden = model.hidden if model.critic_hidden is None else model.critic_hidden
        features = builder.trunk("critic", parts, hidden or ())
    return results | {"values": builder.linear("value", features, 1)}


def heads_of_own_network(
    architecture: Architecture, inputs: Inputs, layout: Layout, result: Value
) -> dict[str, Value]:
    """Return the "outputs" and "values" in the result of the user's whole network."""
    builder, width = Builder(Model(), inputs, layout), result.width - 1
    outputs = converted(
        architecture,
        columns(result, 0, width),
        lambda name, means: builder.linear(name, [means], means.width),
    )
    return {"outputs": outputs, "values": columns(result, width, 1)}


def _orthogonal(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    rows, width = shape[0], math.prod(shape[1:])
    q, r = np.linalg.qr(rng.standard_normal((max(rows, width), min(rows, width))))
    q *= np.sign(np.diag(r))
    return (q if rows >= width else q.T).reshape(shape)


def initialise(model: Model, layout: Layout, name: str, view: np.ndarray, rng: np.random.Generator) -> None:
    """Orthogonal weights, with a nearly uniform first policy. `view` holds zeros."""
    if name == "log_std":
        view[...] = model.log_std
    elif name.endswith("joint.weight") or name.startswith("actor.corrections."):
        view[...] = 0
    elif view.ndim > 1:
        quiet = name in ("policy.weight", "deviation.weight")
        gain = 0.01 if quiet else 1 if "memory" in name or "value" in name else 2**0.5
        view[...] = gain * _orthogonal(view.shape, rng)
    elif name.endswith("weight"):  # Of a layer norm.
        view[...] = 1
    elif name.endswith("hidden.0.bias") and name.replace("hidden", "norms") in layout.shapes:
        view[...] = rng.normal(
            0, (2 / len(view)) ** 0.5, len(view)
        )  # Or the norm hides how large the input is.
    elif name.endswith("hidden.0.bias") and model.activation in ("relu", None):
        view[...] = _FIRST_RELU_BIAS
    elif name.endswith("input.bias") and model.memory != "gru":
        view.reshape(4, -1)[1] = 1  # Start with the forget gate open.
