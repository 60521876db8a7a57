"""Networks that remember, or that read a history."""

import math

import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from zoo.case import Case, floats, image


class Gate(nn.Module):
    """A GRU in place of a residual sum, biased to let the stream through."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_y, self.from_x = (
            nn.Linear(width, 3 * width, bias=False),
            nn.Linear(width, 2 * width, bias=False),
        )
        self.candidate, self.bias = (
            nn.Linear(width, width, bias=False),
            nn.Parameter(torch.full((width,), 2.0)),
        )

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        (yr, yz, yh), (xr, xz) = self.from_y(y).chunk(3, -1), self.from_x(x).chunk(2, -1)
        reset, update = torch.sigmoid(yr + xr), torch.sigmoid(yz + xz - self.bias)
        return (1 - update) * x + update * torch.tanh(yh + self.candidate(reset * x))


class GTrXL(nn.Module):
    """Parisotto et al., "Stabilizing Transformers for Reinforcement Learning": one layer over four past steps."""

    def __init__(self, observation_space: Box, action_space: Discrete) -> None:
        super().__init__()
        self.embed, self.norm1, self.norm2 = (
            nn.Linear(observation_space.shape[0], 16),
            nn.LayerNorm(16),
            nn.LayerNorm(16),
        )
        self.query, self.key_value, self.relative = (nn.Linear(16, n, bias=False) for n in (16, 32, 16))
        self.u, self.v = nn.Parameter(torch.zeros(2, 8)), nn.Parameter(torch.zeros(2, 8))
        self.out, self.gate1, self.gate2 = nn.Linear(16, 16), Gate(16), Gate(16)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
        self.register_buffer("frequencies", 10_000 ** (-torch.arange(0, 16, 2) / 16))
        self.policy, self.value = nn.Linear(16, action_space.n), nn.Linear(16, 1)

    def initial_state(self, n: int) -> Tensor:
        return torch.zeros(n, 4, 16)

    def forward(self, observation: Tensor, memory: Tensor):
        x = self.embed(observation)
        history = torch.cat([memory.detach(), x.unsqueeze(1)], dim=1)
        normed, length = self.norm1(history), history.size(1)
        q = self.query(normed[:, -1]).view(-1, 2, 8)
        k, v = self.key_value(normed).view(-1, length, 2, 16).split(8, dim=-1)
        angles = torch.arange(length - 1, -1, -1.0)[:, None] * self.frequencies
        r = self.relative(torch.cat([angles.sin(), angles.cos()], dim=-1)).view(length, 2, 8)
        scores = torch.einsum("bhd,bthd->bht", q + self.u, k) + torch.einsum("bhd,thd->bht", q + self.v, r)
        read = torch.einsum("bht,bthd->bhd", F.softmax(scores * 8**-0.5, dim=-1), v).reshape(-1, 16)
        x = self.gate1(x, F.relu(self.out(read)))
        x = self.gate2(x, F.relu(self.mlp(self.norm2(x))))
        return self.policy(x), self.value(x), history[:, 1:]


class LinearRecurrentUnit(nn.Module):
    """Orvieto et al., "Resurrecting Recurrent Neural Networks for Long Sequences": a complex diagonal recurrence."""

    def __init__(self, observation_space: Box, action_space: Discrete) -> None:
        super().__init__()
        radius = torch.empty(16).uniform_(0.5, 0.99)
        self.nu_log = nn.Parameter(torch.log(-torch.log(radius)))
        self.theta_log = nn.Parameter(torch.log(torch.empty(16).uniform_(0.01, math.pi)))
        self.gamma_log = nn.Parameter(torch.log(torch.sqrt(1 - radius**2)))
        self.embed, self.d = nn.Linear(observation_space.shape[0], 16), nn.Parameter(torch.randn(16))
        self.b_re, self.b_im, self.c_re, self.c_im = (nn.Linear(16, 16, bias=False) for _ in range(4))
        self.mix = nn.Linear(16, 32)
        self.policy, self.value = nn.Linear(16, action_space.n), nn.Linear(16, 1)

    def initial_state(self, n: int) -> Tensor:
        return torch.zeros(n, 16, 2)

    def forward(self, observation: Tensor, state: Tensor):
        u = self.embed(observation)
        decay = torch.exp(torch.complex(-self.nu_log.exp(), self.theta_log.exp()))
        h = decay * torch.view_as_complex(state) + self.gamma_log.exp() * torch.complex(
            self.b_re(u), self.b_im(u)
        )
        y = self.c_re(h.real) - self.c_im(h.imag) + self.d * u
        x = u + F.glu(self.mix(F.gelu(y)))
        return self.policy(x), self.value(x), torch.view_as_real(h)


class TuringMachine(nn.Module):
    """Graves et al., "Neural Turing Machines": one head that reads and writes, by content and by shifting."""

    def __init__(self, observation_space: Box, action_space: Discrete) -> None:
        super().__init__()
        self.controller = nn.LSTMCell(observation_space.shape[0] + 8, 16)
        self.sizes = [8, 1, 1, 3, 1, 8, 8]
        self.head = nn.Linear(16, sum(self.sizes))
        self.register_buffer("blank", torch.randn(6, 8) / 10)
        self.policy, self.value = nn.Linear(24, action_space.n), nn.Linear(24, 1)

    def initial_state(self, n: int) -> tuple[Tensor, ...]:
        memory, weights = self.blank.repeat(n, 1, 1), torch.full((n, 6), 1 / 6)
        return torch.zeros(n, 16), torch.zeros(n, 16), torch.zeros(n, 8), weights, memory

    def forward(self, observation: Tensor, state: tuple[Tensor, ...]):
        h, c, read, before, memory = state
        h, c = self.controller(torch.cat([observation, read], dim=1), (h, c))
        key, strength, gate, shift, sharpness, erase, add = self.head(h).split(self.sizes, dim=1)
        content = F.softmax(F.softplus(strength) * F.cosine_similarity(memory, key[:, None], dim=-1), dim=1)
        gated = gate.sigmoid() * content + (1 - gate.sigmoid()) * before
        around = torch.cat([gated[:, -1:], gated, gated[:, :1]], dim=1).unfold(1, 3, 1)
        weights = (around * shift.softmax(1)[:, None]).sum(-1) ** (1 + F.softplus(sharpness))
        weights = weights / (weights.sum(1, keepdim=True) + 1e-12)
        read = torch.matmul(weights[:, None], memory)[:, 0]
        memory = (
            memory * (1 - weights[..., None] * erase.sigmoid()[:, None]) + weights[..., None] * add[:, None]
        )
        x = torch.cat([h, read], dim=1)
        return self.policy(x), self.value(x), (h, c, read, weights, memory)


class RepeatedConvLSTM(nn.Module):
    """Guez et al., "An Investigation of Model-Free Planning": a convolutional LSTM that ticks thrice a step."""

    def __init__(self, observation_space: Box, action_space: Discrete) -> None:
        super().__init__()
        channels, height, width = observation_space.shape
        self.shape = (8, height // 2, width // 2)
        self.encode, self.gates = nn.Conv2d(channels, 8, 4, 2, 1), nn.Conv2d(24, 32, 3, padding=1)
        self.inject, self.fc = nn.Linear(16, 8), nn.Linear(2 * math.prod(self.shape), 32)
        self.policy, self.value = nn.Linear(32, action_space.n), nn.Linear(32, 1)

    def initial_state(self, n: int) -> tuple[Tensor, Tensor]:
        return torch.zeros(n, *self.shape), torch.zeros(n, *self.shape)

    def forward(self, observation: Tensor, state: tuple[Tensor, Tensor]):
        x, (h, c) = F.relu(self.encode(observation)), state
        for _ in range(3):
            pooled = self.inject(torch.cat([h.amax(dim=(2, 3)), h.mean(dim=(2, 3))], dim=1))
            i, f, o, g = self.gates(torch.cat([x, h, pooled[..., None, None].expand_as(h)], dim=1)).chunk(
                4, 1
            )
            c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
            h = torch.sigmoid(o) * torch.tanh(c)
        out = F.relu(self.fc(torch.cat([h, x], dim=1).flatten(1)))
        return self.policy(out), self.value(out), (h, c)


class TemporalBlock(nn.Module):
    def __init__(self, inputs: int, width: int, dilation: int) -> None:
        super().__init__()
        self.padding = 2 * dilation
        self.first, self.second = (
            nn.utils.parametrizations.weight_norm(
                nn.Conv1d(n, width, 3, padding=self.padding, dilation=dilation)
            )
            for n in (inputs, width)
        )
        self.skip = nn.Conv1d(inputs, width, 1) if inputs != width else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.first(x)[:, :, : -self.padding])
        return F.relu(F.relu(self.second(y)[:, :, : -self.padding]) + self.skip(x))


class TemporalConvolutions(nn.Module):
    """Bai et al., "An Empirical Evaluation of Generic Convolutional and Recurrent Networks for Sequence Modeling"."""

    def __init__(self, observation_space: Box, action_space: Box) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            TemporalBlock(observation_space.shape[1], 16, 1), TemporalBlock(16, 16, 2)
        )
        self.policy, self.value = nn.Linear(16, action_space.shape[0]), nn.Linear(16, 1)

    def forward(self, history: Tensor):
        x = self.blocks(history.permute(0, 2, 1))[:, :, -1]
        return self.policy(x), self.value(x)


CASES = {
    "gtrxl": Case(GTrXL, floats(5), Discrete(3)),
    "linear_recurrent_unit": Case(LinearRecurrentUnit, floats(4), Discrete(3)),
    "turing_machine": Case(TuringMachine, floats(4), Discrete(3)),
    "repeated_conv_lstm": Case(RepeatedConvLSTM, image(3, 8, 8), Discrete(4)),
    "temporal_convolutions": Case(TemporalConvolutions, floats(12, 3), floats(2)),
}
