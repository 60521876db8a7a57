"""Networks on vectors."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from torch import nn

from zoo.case import Case, floats


def layer_init(layer, gain=2**0.5):
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def tower(inputs, outputs, gain):
    return nn.Sequential(
        layer_init(nn.Linear(inputs, 64)),
        nn.Tanh(),
        layer_init(nn.Linear(64, 64)),
        nn.Tanh(),
        layer_init(nn.Linear(64, outputs), gain),
    )


class CleanMLP(nn.Module):
    """The shape of CleanRL's PPO agent, which is also the built-in network's."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        size = int(np.prod(observation_space.shape))
        self.actor, self.critic = tower(size, action_space.n, 0.01), tower(size, 1, 1.0)

    def forward(self, x):
        return self.actor(x), self.critic(x)


class CleanContinuous(nn.Module):
    """The shape of CleanRL's continuous agent: the log deviation is a parameter, expanded to the batch."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        (size,), (actions,) = observation_space.shape, action_space.shape
        self.mean, self.critic = tower(size, actions, 0.01), tower(size, 1, 1.0)
        self.log_std = nn.Parameter(torch.zeros(1, actions))

    def forward(self, x):
        mean = self.mean(x)
        return torch.cat([mean, self.log_std.expand_as(mean)], dim=1), self.critic(x).squeeze(-1)


class StateDependentDeviation(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(observation_space.shape[0], 32), nn.Linear(32, 32)
        self.head, self.value = nn.Linear(32, 2 * action_space.shape[0]), nn.Linear(32, 1)
        self.register_buffer("scale", torch.as_tensor((action_space.high - action_space.low) / 2))

    def forward(self, x):
        x = F.relu(self.fc2(F.relu(self.fc1(x))))
        mean, log_std = self.head(x).chunk(2, dim=-1)
        return torch.cat((mean.tanh() * self.scale, log_std.clamp(-5, 0.1)), -1), self.value(x).view(-1)


class Dueling(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(observation_space.shape[0], 32), nn.ReLU(inplace=True))
        self.advantage = nn.Sequential(
            nn.Linear(32, 16), nn.ReLU(inplace=True), nn.Linear(16, action_space.n)
        )
        self.value = nn.Sequential(nn.Linear(32, 16), nn.ReLU(inplace=True), nn.Linear(16, 1))

    def forward(self, x):
        x = self.features(x)
        advantage = self.advantage(x)
        q = self.value(x) + advantage - advantage.mean(dim=1, keepdim=True)
        return q, q.max(dim=1)[0]


class ResidualMLP(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.stem = nn.Linear(observation_space.shape[0], 32)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 32))
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, action_space.n + 1)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        out = self.head(self.norm(x))
        return out[:, :-1], out[:, -1]


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        normed = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
        return normed.type_as(x) * self.weight


class SwiGLUBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = RMSNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        gate, content = self.up(self.norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * content)


class SwiGLU(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Linear(observation_space.shape[0], 24), SwiGLUBlock(24), SwiGLUBlock(24), RMSNorm(24)
        )
        self.pi, self.v = nn.Linear(24, action_space.n), nn.Linear(24, 1)

    def forward(self, x):
        x = self.trunk(x)
        return self.pi(x), self.v(x)


class Activations(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.activations = nn.ModuleList(
            [
                *(nn.LeakyReLU(0.1), nn.PReLU(), nn.ELU(), nn.SELU(), nn.CELU(0.5), nn.ReLU6()),
                *(nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Softplus(), nn.Softsign(), nn.Sigmoid()),
                *(nn.Hardtanh(), nn.Hardswish(), nn.Hardsigmoid(), nn.LogSigmoid(), nn.Tanhshrink()),
            ]
        )
        self.first = nn.Linear(observation_space.shape[0], 8 * len(self.activations))
        self.second = nn.Sequential(nn.Linear(self.first.out_features, 32), nn.GLU())
        self.policy, self.value = nn.Linear(16, action_space.n), nn.Linear(16, 1)

    def forward(self, x):
        parts = (3 * self.first(x)).split(8, dim=1)
        x = self.second(torch.cat([f(part) for f, part in zip(self.activations, parts, strict=True)], 1))
        return F.log_softmax(self.policy(x), dim=-1), self.value(x)


class HandMadeFeatures(nn.Module):
    """Fills a tensor of features column by column, and works in place."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.fc, self.skip = nn.Linear(10, 16), nn.Linear(10, 16)
        self.heads = nn.ModuleList(nn.Linear(16, int(n)) for n in action_space.nvec)
        self.value = nn.Linear(16, 1)

    def forward(self, obs):
        features = torch.zeros(obs.size(0), 10, device=obs.device)
        features[:, 0] = torch.sin(math.pi * obs[:, 0])
        features[:, 1] = torch.cos(math.pi * obs[:, 0])
        features[:, 2] = torch.atan2(obs[:, 1], obs[:, 2])
        features[:, 3] = torch.norm(obs[:, 1:3], dim=1)
        features[:, 4:7] = torch.sign(obs[:, 3:]) * torch.log1p(obs[:, 3:].abs())
        features[:, 7:] = (obs[:, ::2] > 0).float()
        features[:, 2] /= math.pi
        x = self.fc(features)
        x += self.skip(features)
        x.mul_(0.5).relu_()
        return torch.hstack([head(x) for head in self.heads]), self.value(x)[:, 0]


class Ensemble(nn.Module):
    """Three critics as one batched product, and the least of their values."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        size = observation_space.shape[0]
        self.w1, self.b1 = nn.Parameter(torch.randn(3, size, 16) / 3), nn.Parameter(torch.zeros(3, 1, 16))
        self.w2 = nn.Parameter(torch.randn(3, 16) / 4)
        self.actor = nn.Sequential(
            nn.Linear(size, 16), nn.RMSNorm(16), nn.ELU(), nn.Linear(16, 2 * action_space.n)
        )

    def forward(self, x):
        hidden = torch.baddbmm(self.b1, x.unsqueeze(0).repeat(3, 1, 1), self.w1).tanh()
        return self.actor(x), torch.einsum("ebh,eh->eb", hidden, self.w2).min(0).values


class CategoricalValue(nn.Module):
    """The value is the mean of a distribution over bins, and the logits are cosines."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(observation_space.shape[0], 16), nn.Tanh())
        self.prototypes = nn.Parameter(torch.randn(action_space.n, 16))
        self.log_temperature = nn.Parameter(torch.tensor(0.5))
        self.bins = nn.Linear(16, 11)

    def forward(self, x):
        x = self.body(x)
        cosines = F.normalize(x, dim=-1) @ F.normalize(self.prototypes, dim=-1).T
        support = torch.linspace(-5, 5, 11, device=x.device)
        return cosines * self.log_temperature.exp(), (self.bins(x).softmax(-1) * support).sum(-1)


def mlp_encoder(observation_space):
    return nn.Sequential(nn.Linear(observation_space.shape[0], 32), nn.LayerNorm(32), nn.GELU())


CASES = {
    "cleanrl_mlp": Case(CleanMLP, floats(4), Discrete(2)),
    "cleanrl_continuous": Case(CleanContinuous, floats(11), floats(3)),
    "state_dependent_deviation": Case(StateDependentDeviation, floats(5), floats(2)),
    "dueling": Case(Dueling, floats(8), Discrete(4)),
    "residual_mlp": Case(ResidualMLP, floats(6), Discrete(3)),
    "swiglu": Case(SwiGLU, floats(7), Discrete(3)),
    "activations": Case(Activations, floats(5), Discrete(4)),
    "hand_made_features": Case(HandMadeFeatures, floats(6), MultiDiscrete([3, 2])),
    "ensemble": Case(Ensemble, floats(5), MultiBinary(3)),
    "categorical_value": Case(CategoricalValue, floats(4), Discrete(5)),
    "mlp_encoder": Case(mlp_encoder, floats(6), floats(2), "encoder"),
}
