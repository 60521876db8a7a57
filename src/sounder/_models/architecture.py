"""A network's shape, free of its weights and, for the built-in network on plain inputs, free of PyTorch."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sounder._envs.interface import Interface
from sounder._models.convolutions import Convolution, convolutions
from sounder._networks.layout import Layout, zeros
from sounder._networks.model import Model
from sounder._workers.machine import require_memory
from sounder.errors import ConfigError

GATES = {"lstm": 4, "gru": 3}
_COPIES_OF_WEIGHTS = 8  # Weights, gradient, moments, and their copies for workers and checkpoints.


class Layer(NamedTuple):
    """`kind` is "linear", an activation, or a kind of memory. `name` prefixes its parameters."""

    name: str
    kind: str
    inputs: int
    outputs: int
    convolution: Convolution | None = None


def _with_defaults(model: Model, interface: Interface, activation: str) -> Model:
    images = bool(interface.observations.images) and not callable(model.encoder)
    if isinstance(model.encoder, str) and not images:
        raise ConfigError(
            f"encoder={model.encoder!r} needs images, and {interface.observations.space} has none."
        )
    defaults: dict[str, Any] = (
        {"hidden": (512 if model.encoder == "nature" else 256,), "activation": "relu", "encoder": "small"}
        if images
        else {"hidden": (64, 64), "activation": activation}
    )
    defaults["memory_size"] = 128 if images else 64
    return dataclasses.replace(model, **{k: v for k, v in defaults.items() if getattr(model, k) is None})


def _orthogonal(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    rows, columns = shape[0], math.prod(shape[1:])
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return (q if rows >= columns else q.T).reshape(shape)


class Architecture:
    """`model` is the built-in network's settings, or is None and `network` makes the user's whole one.

    With `q_values` the outputs are action values and there is no critic. `activation` is the default one.
    """

    def __init__(
        self,
        interface: Interface,
        model: Model | Callable[..., Any] | None,
        *,
        q_values: bool = False,
        activation: str = "tanh",
    ) -> None:
        is_module = hasattr(model, "state_dict") and not isinstance(model, type)
        if is_module or not (model is None or isinstance(model, Model) or callable(model)):
            raise ConfigError(
                "model must be a sounder.Model, or a function make(observation_space, action_space) that "
                f"returns an nn.Module, not a {type(model).__name__}."
            )
        self.interface, self.q_values = interface, q_values
        self.network = model if callable(model) else None
        self.model: Any = None if callable(model) else _with_defaults(model or Model(), interface, activation)
        actions = interface.actions
        self.head = actions.logits + actions.continuous
        self.outputs = self.head + actions.continuous
        self.feedback = self.head + 2 if self.model and self.model.feedback else 0
        self.features = interface.observations.features + self.feedback
        self.has_user_code = not self.model or callable(self.model.encoder)
        self.separate = self.model is not None and self.model.encoder is None
        """Whether actor and critic are built-in networks with nothing in common."""
        lone_image = len(interface.observations.leaves) == 1 and not self.features
        self.plain = self.separate or (lone_image and not self.has_user_code)
        """Whether `towers` describes the whole network."""
        self.buffers: dict[str, np.ndarray] = {}
        """A module's tensors that are not parameters. Every copy of the module gets these."""
        self.mode_dependent_layers: dict[str, bool] = {}
        self.layout = Layout()
        if self.plain:
            self._lay_out_towers()
        else:
            from sounder._models import modules

            modules.lay_out(self)
        require_memory(4 * _COPIES_OF_WEIGHTS * self.layout.size, "Training this model", "Make it smaller.")

    state: int
    """Floats of memory for each environment."""

    @property
    def why_not_compiled(self) -> str | None:
        if self.has_user_code:
            return "it contains your own nn.Module"
        if not self.plain:
            return "its image is not uint8, or has other inputs beside it"
        return "its memory is a GRU; an LSTM compiles" if self.model.memory == "gru" else None

    def trunk(self, name: str, width: int) -> Iterator[Layer]:
        """The layers between the encoder and a head."""
        model = self.model
        for index, size in enumerate(model.hidden):
            yield Layer(f"{name}.hidden.{index}", model.activation, width, size)
            width = size
        for index in range(model.memory_layers if model.memory else 0):
            size = model.memory_size
            yield Layer(f"{name}.memory.{index}.input", "linear", width, GATES[model.memory] * size)
            yield Layer(f"{name}.memory.{index}.recurrent", model.memory, GATES[model.memory] * size, size)
            width = size

    def towers(self) -> list[list[Layer]]:
        """For a plain network, the actor's layers and then the critic's, which after convolutions is just a head."""
        encoder, width = [], self.features
        for leaf in self.interface.observations.images:
            for index, window in enumerate(convolutions(self.model.encoder, leaf.image or ())):
                patch, width = window.channels * window.kernel**2, math.prod(window.output)
                encoder.append(Layer(f"encoder.images.0.{2 * index}", "relu", patch, window.filters, window))
        actor, critic = list(self.trunk("actor", width)), list(self.trunk("critic", width)) * self.separate
        width = actor[-1].outputs if actor else width
        towers = [[*encoder, *actor, Layer("policy", "linear", width, self.head)]]
        return towers if self.q_values else [*towers, [*critic, Layer("value", "linear", width, 1)]]

    def _lay_out_towers(self) -> None:
        self.state = 0
        if self.interface.actions.continuous:  # First, so that the critic's parameters are the last.
            self.layout.add("log_std", (self.interface.actions.continuous,))
        for layer in (layer for tower in self.towers() for layer in tower):
            recurrent = layer.kind in GATES
            shape: tuple[int, ...] = (
                (layer.inputs, layer.outputs) if recurrent else (layer.outputs, layer.inputs)
            )
            if window := layer.convolution:
                shape = window.filters, window.channels, window.kernel, window.kernel
            self.layout.add(f"{layer.name}.weight", shape, (2, 3, 1, 0) if window else (1, 0))
            if layer.kind != "lstm":
                self.layout.add(f"{layer.name}.bias", shape[:1])
            self.state += recurrent * layer.outputs * (2 if layer.kind == "lstm" else 1)

    def initial_weights(self, seed: int) -> np.ndarray:
        """Orthogonal weights with a nearly uniform first policy. The user's modules keep their own."""
        flat, rng = zeros(self.layout.size), np.random.default_rng(seed)
        own: dict[str, np.ndarray] = {}
        if self.has_user_code:
            from sounder._models import modules

            own = modules.users_weights(self, seed)
        for name, view in self.layout.views(flat).items():
            if name in own:
                view[...] = own[name]
            elif name == "log_std":
                view[...] = (self.model or Model()).log_std
            elif view.ndim > 1:
                gain = (
                    0.01 if name == "policy.weight" else 1 if "memory" in name or "value" in name else 2**0.5
                )
                view[...] = gain * _orthogonal(view.shape, rng)
            elif name.endswith("input.bias") and self.model.memory == "lstm":
                view.reshape(4, -1)[1] = 1  # Start with the forget gate open.
        return flat
