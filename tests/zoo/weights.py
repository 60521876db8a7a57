"""Networks whose weights are tied, frozen, lazy, derived or not parameters at all."""

import torch
import torch.nn.functional as F
from gymnasium.spaces import Discrete
from torch import nn

from zoo.case import Case, floats, image


def used(norm):
    """A batch norm with the statistics and the weights of one that has been trained."""
    with torch.no_grad():
        norm.running_mean.normal_(0, 0.3)
        norm.running_var.uniform_(0.5, 2)
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.normal_(0, 0.1)
    return norm


class Tied(nn.Module):
    """One layer is called three times, two share a weight, and another weight is also used transposed."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        size = observation_space.shape[0]
        self.encode, self.step = nn.Linear(size, 16), nn.Linear(16, 16)
        self.left, self.right = nn.Linear(16, 16), nn.Linear(16, 16)
        self.right.weight = self.left.weight
        self.policy, self.value = nn.Linear(16, action_space.n), nn.Linear(16 + size, 1)

    def forward(self, x):
        h = self.encode(x)
        for _ in range(3):
            h = torch.tanh(self.step(h))
        error = F.linear(h, self.encode.weight.t()) - x
        return self.policy(self.left(h).relu()), self.value(torch.cat([self.right(h).relu(), error**2], 1))


class Frozen(nn.Module):
    """A frozen backbone with a low-rank adapter, a critic that does not train the features, and an idle layer."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(observation_space.shape[0], 24), nn.ReLU())
        self.base = nn.Linear(24, 24)
        for parameter in (*self.backbone.parameters(), *self.base.parameters()):
            parameter.requires_grad = False
        self.down, self.up = nn.Parameter(torch.randn(24, 2) / 5), nn.Parameter(torch.randn(2, 24) / 5)
        self.policy, self.value = nn.Linear(24, action_space.n), nn.Linear(24, 1)
        self.auxiliary = nn.Linear(24, 3)

    def forward(self, x):
        with torch.no_grad():
            x = self.backbone(x)
        x = torch.tanh(self.base(x) + x @ self.down @ self.up)
        return self.policy(x), self.value(x.detach())


class Lazy(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.body = nn.Sequential(
            nn.LazyConv2d(8, 3, 2), nn.ReLU(), nn.Flatten(), nn.LazyLinear(16), nn.ReLU()
        )
        self.policy, self.value = nn.LazyLinear(int(action_space.n)), nn.LazyLinear(1)

    def forward(self, x):
        x = self.body(x)
        return self.policy(x), self.value(x)


class Buffers(nn.Module):
    """Constants as saved buffers, as a buffer that is not saved, and as a plain attribute."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        size = observation_space.shape[0]
        self.register_buffer("mean", torch.randn(size) / 2)
        self.register_buffer("var", torch.rand(size) + 0.1)
        self.register_buffer("connections", torch.rand(16, size) < 0.7)
        self.register_buffer("order", torch.randperm(size), persistent=False)
        self.bias = torch.linspace(0, 0.5, action_space.n)
        self.fc, self.policy, self.value = (
            nn.Linear(size, 16),
            nn.Linear(16, action_space.n),
            nn.Linear(16, 1),
        )

    def forward(self, x):
        x = torch.clip((x - self.mean) / torch.sqrt(self.var + 1e-8), -3, 3)[:, self.order]
        x = F.elu(F.linear(x, self.fc.weight * self.connections, self.fc.bias))
        return self.policy(x) + self.bias, self.value(x)


class Normed(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        size = observation_space.shape[0]
        self.body = nn.Sequential(
            used(nn.BatchNorm1d(size)),
            nn.utils.parametrizations.weight_norm(nn.Linear(size, 16)),
            nn.ReLU(),
            nn.Linear(16, 16, bias=False),
            used(nn.BatchNorm1d(16)),
            nn.ReLU(),
            nn.LayerNorm(16, elementwise_affine=False),
        )
        self.policy, self.value = nn.Linear(16, action_space.shape[0]), nn.Linear(16, 1)

    def forward(self, x):
        x = self.body(x)
        return self.policy(x), self.value(x)


CASES = {
    "tied": Case(Tied, floats(5), Discrete(3)),
    "frozen": Case(Frozen, floats(6), Discrete(3)),
    "lazy": Case(Lazy, image(3, 9, 9), Discrete(4)),
    "buffers": Case(Buffers, floats(7), Discrete(3)),
    "batch_and_weight_norm": Case(Normed, floats(6), floats(2)),
}
