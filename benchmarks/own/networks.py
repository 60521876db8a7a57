"""The user's side of each case. Stable-Baselines3 trains the same classes, so they need only PyTorch."""

from typing import Any

import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn


def _linear(inputs: int, outputs: int, gain: float = 2**0.5) -> nn.Linear:
    layer = nn.Linear(inputs, int(outputs))
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class MLP(nn.Module):
    """The built-in network: separate actor and critic, each 64 × 64 with tanh."""

    def __init__(self, observation_space: Box, action_space: Discrete) -> None:
        super().__init__()
        (size,) = observation_space.shape
        self.actor = nn.Sequential(*self.tower(size), _linear(64, action_space.n, 0.01))
        self.critic = nn.Sequential(*self.tower(size), _linear(64, 1, 1))

    def tower(self, size: int) -> list[nn.Module]:
        return [_linear(size, 64), nn.Tanh(), _linear(64, 64), nn.Tanh()]

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(observation), self.critic(observation)


class _Block(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ResidualMLP(MLP):
    """Separate actor and critic, each with two residual blocks of width 64."""

    def tower(self, size: int) -> list[nn.Module]:
        return [nn.Linear(size, 64), _Block(), _Block(), nn.LayerNorm(64)]


class Transformer(nn.Module):
    """Each number of the observation is a token of width 32. Actor and critic share one layer over them."""

    def __init__(self, observation_space: Box, action_space: Discrete) -> None:
        super().__init__()
        (tokens,) = observation_space.shape
        self.direction = nn.Parameter(torch.randn(tokens, 32))
        self.position = nn.Parameter(0.1 * torch.randn(tokens, 32))
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True, norm_first=True)
        self.policy, self.value = _linear(tokens * 32, action_space.n, 0.01), _linear(tokens * 32, 1, 1)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        x = self.layer(observation.unsqueeze(-1) * self.direction + self.position).flatten(1)
        return self.policy(x), self.value(x)


def logit_penalty(context: Any) -> Tensor:
    penalty = context.action_parameters.square().mean()
    context.log("logit_size", penalty)
    return 1e-3 * penalty
