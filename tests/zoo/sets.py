"""Networks on sets of things."""

import torch
import torch.nn.functional as F
from gymnasium.spaces import Dict, Discrete, MultiBinary
from torch import nn

from zoo.case import Case, floats


class DeepSets(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        features = observation_space["items"].shape[1]
        self.phi = nn.Sequential(nn.Linear(features, 16), nn.ReLU(), nn.Linear(16, 16), nn.Tanh())
        self.rho = nn.Sequential(nn.Linear(32, 16), nn.ReLU())
        self.policy, self.value = nn.Linear(16, action_space.n), nn.Linear(16, 1)

    def forward(self, obs):
        present = obs["present"].unsqueeze(-1)
        x = self.phi(obs["items"])
        mean = (x * present).sum(dim=1) / present.sum(dim=1).clamp(min=1)
        largest = torch.where(present > 0.5, x, torch.full_like(x, -1)).amax(dim=1)
        x = self.rho(torch.cat([mean, largest], dim=-1))
        return self.policy(x), self.value(x)


class Pointer(nn.Module):
    """Reads the cities with an LSTM, and points at the next by additive attention from the current one."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.embed = nn.Linear(2, 16)
        self.encoder, self.decoder = nn.LSTM(16, 16, batch_first=True), nn.LSTMCell(16, 16)
        self.w_ref, self.w_query = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)
        self.v = nn.Parameter(torch.randn(16) / 4)
        self.value = nn.Linear(16, 1)

    def forward(self, obs):
        cities = self.embed(obs["cities"])
        references, (h, c) = self.encoder(cities)
        current = cities[torch.arange(cities.size(0)), obs["current"].argmax(dim=-1)]
        query, _ = self.decoder(current, (h[0], c[0]))
        scores = torch.tanh(self.w_ref(references) + self.w_query(query)[:, None, :]) @ self.v
        logits = (10 * torch.tanh(scores)).masked_fill(obs["visited"].bool() & (obs["current"] == 0), -1e9)
        glimpse = torch.bmm(F.softmax(logits, dim=1).unsqueeze(1), references).squeeze(1)
        return logits, self.value(glimpse)


class Neighbours(nn.Module):
    """Messages between all pairs, weighted by distance, and read at the node that `gather` picks."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.node = nn.Linear(observation_space["nodes"].shape[1], 8)
        self.edge = nn.Sequential(nn.Linear(16, 8), nn.SiLU())
        self.bilinear = nn.Parameter(torch.randn(8, 8) / 3)
        self.value = nn.Linear(8, 1)

    def forward(self, obs):
        x, places = self.node(obs["nodes"]), obs["nodes"][..., :2]
        n = x.shape[1]
        pairs = torch.cat([x.unsqueeze(2).expand(-1, -1, n, -1), x.unsqueeze(1).expand(-1, n, -1, -1)], -1)
        nearness = torch.exp(-(places[:, :, None] - places[:, None]).square().sum(-1)) * (1 - torch.eye(n))
        x = x + torch.einsum("bij,bijd->bid", nearness, self.edge(pairs))
        index = obs["me"].argmax(1).view(-1, 1, 1).expand(-1, 1, x.size(-1))
        me = x.gather(1, index).squeeze(1)
        return torch.einsum("bd,de,bne->bn", me, self.bilinear, x), torch.logsumexp(self.value(x), dim=1)


CASES = {
    "deep_sets": Case(DeepSets, Dict(items=floats(6, 3), present=MultiBinary(6)), Discrete(3)),
    "pointer": Case(
        Pointer, Dict(cities=floats(5, 2), current=Discrete(5), visited=MultiBinary(5)), Discrete(5)
    ),
    "neighbours": Case(Neighbours, Dict(nodes=floats(4, 3), me=Discrete(4)), Discrete(4)),
}
