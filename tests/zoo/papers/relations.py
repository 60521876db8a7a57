"""Networks on entities, sets and graphs."""

import math

import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from torch import Tensor, nn

from zoo.case import Case, floats, image


class Relational(nn.Module):
    """Zambaldi et al., "Deep Reinforcement Learning with Relational Inductive Biases"."""

    def __init__(self, observation_space: Box, action_space: Discrete) -> None:
        super().__init__()
        self.convs = nn.Sequential(
            nn.Conv2d(observation_space.shape[0], 8, 2), nn.ReLU(), nn.Conv2d(8, 14, 2), nn.ReLU()
        )
        self.qkv, self.qkv_norm = nn.Linear(16, 48), nn.LayerNorm(48)
        self.mlp, self.norm = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)), nn.LayerNorm(16)
        self.head = nn.Sequential(nn.Linear(16, 32), nn.ReLU())
        self.policy, self.baseline = nn.Linear(32, action_space.n), nn.Linear(32, 1)

    def forward(self, x: Tensor):
        x = self.convs(x)
        batch, _, height, width = x.shape
        rows = torch.linspace(-1, 1, height).view(1, 1, height, 1).expand(batch, 1, height, width)
        columns = torch.linspace(-1, 1, width).view(1, 1, 1, width).expand(batch, 1, height, width)
        entities = torch.cat([x, rows, columns], dim=1).flatten(2).mT
        for _ in range(2):
            q, k, v = self.qkv_norm(self.qkv(entities)).view(batch, -1, 2, 24).chunk(3, dim=-1)
            weights = (torch.einsum("bihd,bjhd->bhij", q, k) / math.sqrt(8)).softmax(-1)
            mixed = torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2)
            entities = self.norm(entities + self.mlp(mixed))
        x = self.head(entities.max(dim=1).values)
        return self.policy(x), self.baseline(x)


class RoutingAttention(nn.Module):
    """Kool et al., "Attention, Learn to Solve Routing Problems!"."""

    def __init__(self, observation_space: Dict, action_space: Discrete) -> None:
        super().__init__()
        self.embed, self.attention = (
            nn.Linear(2, 16),
            nn.MultiheadAttention(16, 4, bias=False, batch_first=True),
        )
        self.feed_forward = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
        self.bn1, self.bn2 = nn.BatchNorm1d(16), nn.BatchNorm1d(16)
        self.context, self.keys = nn.Linear(48, 16, bias=False), nn.Linear(16, 16, bias=False)
        self.glimpse, self.value = nn.MultiheadAttention(16, 4, batch_first=True), nn.Linear(16, 1)

    def forward(self, observation: dict[str, Tensor]):
        h = self.embed(observation["nodes"])
        h = self.bn1((h + self.attention(h, h, h, need_weights=False)[0]).view(-1, 16)).view(h.shape)
        h = self.bn2((h + self.feed_forward(h)).view(-1, 16)).view(h.shape)
        current = torch.take_along_dim(h, observation["current"].argmax(-1)[:, None, None], dim=1)
        query = self.context(torch.cat([h.mean(1, keepdim=True), h[:, :1], current], dim=-1))
        closed = observation["visited"] > 0
        closed[:, 0] = False  # The depot.
        query, _ = self.glimpse(query, h, h, key_padding_mask=closed)
        logits = 10 * torch.tanh((query @ self.keys(h).transpose(1, 2)).squeeze(1) / math.sqrt(16))
        return logits.masked_fill(closed, -1e8), self.value(query[:, 0])


class GraphAttentionLayer(nn.Module):
    def __init__(self, inputs: int, heads: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(inputs, heads * width, bias=False)
        self.source, self.target = (nn.Parameter(torch.randn(heads, width) / 3) for _ in range(2))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        h = self.project(x).unflatten(-1, self.source.shape)
        scores = (h * self.source).sum(-1).unsqueeze(2) + (h * self.target).sum(-1).unsqueeze(1)
        weights = torch.where(edges.unsqueeze(-1), F.leaky_relu(scores, 0.2), -torch.inf).softmax(dim=2)
        return F.elu(torch.einsum("bijh,bjhd->bihd", weights, h).flatten(2))


class GraphAttention(nn.Module):
    """Veličković et al., "Graph Attention Networks", on a dense adjacency matrix."""

    def __init__(self, observation_space: Dict, action_space: Discrete) -> None:
        super().__init__()
        self.first = GraphAttentionLayer(observation_space["nodes"].shape[1], 2, 8)
        self.second = GraphAttentionLayer(16, 2, 8)
        self.score, self.value = nn.Linear(16, 1), nn.Linear(16, 1)

    def forward(self, observation: dict[str, Tensor]):
        adjacency = observation["adjacency"]
        edges = torch.logical_or(adjacency.bool(), torch.eye(adjacency.size(-1), dtype=torch.bool))
        x = self.second(self.first(observation["nodes"], edges), edges)
        return self.score(x).squeeze(-1), self.value(x.mean(dim=1))


class AttentionBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention, self.fc = nn.MultiheadAttention(width, 2, batch_first=True), nn.Linear(width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, queries: Tensor, items: Tensor) -> Tensor:
        x = self.norm1(queries + self.attention(queries, items, items)[0])
        return self.norm2(x + F.relu(self.fc(x)))


class SetTransformer(nn.Module):
    """Lee et al., "Set Transformer": attention through inducing points, then pooling by a seed for each head."""

    def __init__(self, observation_space: Box, action_space: Discrete) -> None:
        super().__init__()
        self.embed = nn.Linear(observation_space.shape[1], 16)
        self.inducing, self.seeds = nn.Parameter(torch.randn(1, 3, 16)), nn.Parameter(torch.randn(1, 2, 16))
        self.induce, self.spread, self.pool = (AttentionBlock(16) for _ in range(3))
        self.policy, self.value = nn.Linear(16, action_space.n), nn.Linear(16, 1)

    def forward(self, items: Tensor):
        x = self.embed(items)
        x = self.spread(x, self.induce(self.inducing.repeat(x.size(0), 1, 1), x))
        for_policy, for_value = self.pool(self.seeds.repeat(x.size(0), 1, 1), x).unbind(dim=1)
        return self.policy(for_policy), self.value(for_value)


CASES = {
    "relational": Case(Relational, image(3, 6, 6), Discrete(4)),
    "routing_attention": Case(
        RoutingAttention, Dict(nodes=floats(6, 2), current=Discrete(6), visited=MultiBinary(6)), Discrete(6)
    ),
    "graph_attention": Case(
        GraphAttention, Dict(nodes=floats(5, 3), adjacency=MultiBinary((5, 5))), Discrete(5)
    ),
    "set_transformer": Case(SetTransformer, floats(7, 3), Discrete(4)),
}
