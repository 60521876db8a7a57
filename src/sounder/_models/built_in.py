"""The built-in network as a PyTorch module."""

import torch
from torch import Tensor, nn

from sounder._models import encoders
from sounder._models.architecture import GATES, Architecture
from sounder._models.memory import Memory
from sounder.errors import ConfigError


class Trunk(nn.Module):
    """The hidden layers, then memory."""

    def __init__(self, architecture: Architecture, inputs: int) -> None:
        super().__init__()
        self.activation = torch.tanh if architecture.model.activation == "tanh" else torch.relu
        self.hidden, self.memory = nn.ModuleList(), nn.ModuleList()
        self.width, self.state_sizes = inputs, []
        for layer in architecture.trunk("", inputs):
            if layer.kind in GATES:
                self.memory.append(memory := Memory(layer.kind, self.width, layer.outputs))
                self.state_sizes.append(memory.state_size)
                self.width = layer.outputs
            elif layer.kind != "linear":
                self.hidden.append(nn.Linear(layer.inputs, layer.outputs))
                self.width = layer.outputs

    def forward(self, x: Tensor, states: list[Tensor], starts: Tensor) -> Tensor:
        """Takes this trunk's states from the front of the list, and puts the new ones at its end."""
        for layer in self.hidden:
            x = self.activation(layer(x))
        for layer in self.memory:
            x, state = layer(x, states.pop(0), starts)
            states.append(state)
        return x


class ActorCritic(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self._layout = layout = architecture.interface.observations
        make, width = architecture.model.encoder, architecture.features
        self.encoder = None
        if make is not None:
            self.encoder = (
                encoders.users_module(make(encoders.users_space(layout)), "encoder")
                if callable(make)
                else encoders.ImageEncoder(layout, make)
            )
            width = self._encode(torch.zeros(2, width), torch.zeros(2, layout.pixels)).shape[1]
        self.actor = Trunk(architecture, width)
        self.critic = Trunk(architecture, width) if make is None and not architecture.q_values else None
        self.policy = nn.Linear(self.actor.width, architecture.head)
        self.value = None if architecture.q_values else nn.Linear(self.actor.width, 1)
        continuous = architecture.interface.actions.continuous
        self.log_std = nn.Parameter(torch.zeros(continuous)) if continuous else None
        self._state_sizes = self.actor.state_sizes * (2 if self.critic else 1)
        self.state_size = sum(self._state_sizes)

    def _encode(self, features: Tensor, pixels: Tensor) -> Tensor:
        if self.encoder is None:
            return features
        encoded = self.encoder(encoders.users_observation(self._layout, features, pixels))
        if not isinstance(encoded, Tensor) or encoded.ndim != 2 or encoded.shape[0] != features.shape[0]:
            found = tuple(encoded.shape) if isinstance(encoded, Tensor) else type(encoded).__name__
            raise ConfigError(
                f"The encoder must return [batch, features]; for a batch of {len(features)} it gave {found}."
            )
        feedback = features[:, self._layout.features :]
        return torch.cat([encoded, feedback], dim=1) if feedback.shape[1] else encoded

    def forward(
        self, features: Tensor, pixels: Tensor, state: Tensor, starts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Outputs, values and the last state, from normalised `[time × batch, ...]` rows.

        `state` is `[batch, state_size]` and `starts` is `[time, batch]`.
        """
        states = list(state.split(self._state_sizes, dim=1)) if self.state_size else []
        x = self._encode(features, pixels)
        for_actor = self.actor(x, states, starts)
        for_critic = self.critic(x, states, starts) if self.critic else for_actor
        outputs = self.policy(for_actor)
        if self.log_std is not None:
            outputs = torch.cat([outputs, self.log_std.expand(outputs.shape[0], -1)], dim=1)
        values = (
            outputs.new_zeros(outputs.shape[0]) if self.value is None else self.value(for_critic).squeeze(1)
        )
        return outputs, values, torch.cat(states, dim=1) if states else state
