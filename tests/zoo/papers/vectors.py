"""Networks on vectors."""

import math

import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Dict, Discrete
from torch import Tensor, nn

from zoo.case import Case, floats


class NoisyLinear(nn.Module):
    """Its factorised noise is drawn outside `forward`, and is used only in training mode."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight_mu = nn.Parameter(torch.empty(outputs, inputs).uniform_(-bound, bound))
        self.bias_mu = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), bound / 2))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), bound / 2))
        for name, noise in (("noise_in", torch.randn(inputs)), ("noise_out", torch.randn(outputs))):
            self.register_buffer(name, noise.sign() * noise.abs().sqrt())

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return F.linear(x, self.weight_mu, self.bias_mu)
        weight = self.weight_mu + self.weight_sigma * torch.outer(self.noise_out, self.noise_in)
        return F.linear(x, weight, self.bias_mu + self.bias_sigma * self.noise_out)


class Rainbow(nn.Module):
    """Hessel et al., "Rainbow: Combining Improvements in Deep Reinforcement Learning": noisy, dueling, categorical."""

    def __init__(self, observation_space: Box, action_space: Discrete, atoms: int = 11) -> None:
        super().__init__()
        self.actions, self.atoms = int(action_space.n), atoms
        self.body = nn.Sequential(nn.Linear(observation_space.shape[0], 32), nn.ReLU())
        self.value = nn.Sequential(NoisyLinear(32, 32), nn.ReLU(), NoisyLinear(32, atoms))
        self.advantage = nn.Sequential(NoisyLinear(32, 32), nn.ReLU(), NoisyLinear(32, self.actions * atoms))
        self.register_buffer("support", torch.linspace(-10, 10, atoms))

    def forward(self, x: Tensor):
        x = self.body(x)
        advantage = self.advantage(x).view(-1, self.actions, self.atoms)
        logits = self.value(x).view(-1, 1, self.atoms) + advantage - advantage.mean(1, keepdim=True)
        q = torch.sum(F.softmax(logits, dim=2) * self.support, dim=2)
        return q, q.gather(1, q.argmax(1, keepdim=True))


class HypersphericalBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width, bias=False), nn.Linear(2 * width, width, bias=False)
        self.scale, self.alpha = nn.Parameter(torch.ones(2 * width)), nn.Parameter(torch.full((width,), 0.3))

    def forward(self, x: Tensor) -> Tensor:
        target = F.normalize(self.down(F.relu(self.up(x) * self.scale) + 1e-8), dim=-1)
        return F.normalize(x + self.alpha * (target - x), dim=-1)


class SimbaV2(nn.Module):
    """Lee et al., "Hyperspherical Normalization for Scalable Deep Reinforcement Learning"."""

    def __init__(self, observation_space: Box, action_space: Box) -> None:
        super().__init__()
        self.embed = nn.Linear(observation_space.shape[0] + 1, 32, bias=False)
        self.scale = nn.Parameter(torch.ones(32))
        self.blocks = nn.Sequential(HypersphericalBlock(32), HypersphericalBlock(32))
        self.mean, self.log_std = (nn.Linear(32, action_space.shape[0]) for _ in range(2))
        self.value = nn.Linear(32, 1)

    def forward(self, x: Tensor):
        x = F.normalize(torch.cat([x, torch.full_like(x[:, :1], 3.0)], dim=-1), dim=-1)
        x = self.blocks(F.normalize(self.embed(x) * self.scale, dim=-1))
        log_std = -3 + 2 * (1 + torch.tanh(self.log_std(x)))
        return torch.cat([self.mean(x), log_std], dim=-1), self.value(x)


class FourierFeatures(nn.Module):
    """Li and Pathak, "Functional Regularization for Reinforcement Learning via Learned Fourier Features"."""

    def __init__(self, observation_space: Box, action_space: Box) -> None:
        super().__init__()
        (size,), (actions,) = observation_space.shape, action_space.shape
        self.frequencies = nn.Parameter(0.1 * torch.randn(size, 16))
        self.mlp = nn.Sequential(nn.Linear(32 + size, 32), nn.ReLU(), nn.Linear(32, actions + 1))

    def forward(self, x: Tensor):
        phases = 2 * math.pi * x @ self.frequencies
        out = self.mlp(torch.cat([phases.sin(), phases.cos(), x], dim=-1))
        return out[..., :-1].tanh(), out[..., -1]


class SimNorm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, 8)).softmax(dim=-1).flatten(-2)


class TDMPC2(nn.Module):
    """Hansen et al., "TD-MPC2: Scalable, Robust World Models for Continuous Control": its encoder and heads."""

    def __init__(self, observation_space: Box, action_space: Box) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Linear(observation_space.shape[0], 32), nn.LayerNorm(32), nn.Mish()),
            *(nn.Linear(32, 32), nn.LayerNorm(32), SimNorm()),
        )
        self.policy, self.bins = nn.Linear(32, action_space.shape[0]), nn.Linear(32, 21)

    def forward(self, x: Tensor):
        z = self.encoder(x)
        squashed = self.bins(z).softmax(-1) @ torch.linspace(-5, 5, 21, device=x.device)
        return self.policy(z), torch.sign(squashed) * torch.expm1(squashed.abs())


class SparseExperts(nn.Module):
    """Shazeer et al., "Outrageously Large Neural Networks": the top two of four experts, with no gating noise."""

    def __init__(self, observation_space: Box, action_space: Discrete) -> None:
        super().__init__()
        self.stem, self.gate = nn.Linear(observation_space.shape[0], 16), nn.Linear(16, 4, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)) for _ in range(4)
        )
        self.policy, self.value = nn.Linear(16, action_space.n), nn.Linear(16, 1)

    def forward(self, x: Tensor):
        x = torch.tanh(self.stem(x))
        scores = self.gate(x)
        best, chosen = scores.topk(2, dim=-1)
        gates = torch.zeros_like(scores).scatter(1, chosen, best.softmax(-1))
        x = (torch.stack([expert(x) for expert in self.experts], dim=-1) * gates.unsqueeze(1)).sum(-1)
        return self.policy(x), self.value(x)


class HyperNetwork(nn.Module):
    """Sarafian et al., "Recomposing the Reinforcement Learning Building Blocks with Hypernetworks"."""

    def __init__(self, observation_space: Dict, action_space: Box) -> None:
        super().__init__()
        self.size = observation_space["state"].shape[0]
        self.primary = nn.Sequential(nn.Linear(observation_space["task"].shape[0], 16), nn.ReLU())
        self.weight, self.bias, self.gain = (
            nn.Linear(16, 16 * self.size),
            nn.Linear(16, 16),
            nn.Linear(16, 16),
        )
        self.policy, self.value = nn.Linear(16, action_space.shape[0]), nn.Linear(16, 1)

    def forward(self, observation: dict[str, Tensor]):
        z = self.primary(observation["task"])
        product = torch.bmm(self.weight(z).view(-1, 16, self.size), observation["state"].unsqueeze(2))
        x = F.relu(product.squeeze(2) * (1 + self.gain(z)) + self.bias(z))
        return self.policy(x), self.value(x)


CASES = {
    "rainbow": Case(Rainbow, floats(6), Discrete(4)),
    "simba_v2": Case(SimbaV2, floats(9), floats(3)),
    "fourier_features": Case(FourierFeatures, floats(5), floats(2)),
    "td_mpc2": Case(TDMPC2, floats(8), floats(2)),
    "sparse_experts": Case(SparseExperts, floats(6), Discrete(3)),
    "hypernetwork": Case(HyperNetwork, Dict(state=floats(5), task=floats(3)), floats(2)),
}
