"""Transformers."""

import math

import torch
import torch.nn.functional as F
from gymnasium.spaces import Dict, Discrete, MultiBinary
from torch import nn

from zoo.case import Case, floats, integers


class PaddedTransformer(nn.Module):
    """A class token, which is never padding, reads the entities that are present."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.embed = nn.Linear(observation_space["entities"].shape[1], 16)
        self.cls = nn.Parameter(torch.randn(1, 1, 16))
        layer = nn.TransformerEncoderLayer(16, 2, dim_feedforward=32, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2, enable_nested_tensor=False)
        self.policy, self.value = nn.Linear(16, action_space.n), nn.Linear(16, 1)

    def forward(self, obs):
        x = self.embed(obs["entities"])
        x = torch.cat([self.cls.expand(x.size(0), -1, -1), x], dim=1)
        padding = F.pad(~obs["present"].bool(), (1, 0), value=False)
        x = self.encoder(x, src_key_padding_mask=padding)[:, 0]
        return self.policy(x), self.value(x)


class HandWrittenAttention(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        length, features = observation_space.shape
        self.heads, self.width = 4, 16
        self.embed, self.position = nn.Linear(features, 16), nn.Embedding(length, 16)
        self.query, self.key, self.content, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.norm, self.dropout = nn.LayerNorm(16), nn.Dropout(0.1)
        self.register_buffer("allowed", torch.tril(torch.ones(length, length)).view(1, 1, length, length))
        self.policy, self.value = nn.Linear(16, action_space.n), nn.Linear(16, 1)

    def forward(self, tokens):
        batch, length, _ = tokens.size()
        x = self.embed(tokens) + self.position(torch.arange(length, device=tokens.device))
        q, k, v = (
            layer(x).view(batch, length, self.heads, self.width // self.heads).transpose(1, 2)
            for layer in (self.query, self.key, self.content)
        )
        scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        scores = scores.masked_fill(self.allowed[:, :, :length, :length] == 0, float("-inf"))
        mixed = self.dropout(F.softmax(scores, dim=-1)) @ v
        x = self.norm(x + self.out(mixed.transpose(1, 2).contiguous().view(batch, length, self.width)))
        return self.policy(x[:, -1, :]), self.value(x[:, -1, :])


def rotate(x):
    """Rotary positions, on [batch, heads, length, width]."""
    length, width = x.shape[-2:]
    angles = torch.outer(torch.arange(length).float(), 100 ** (-torch.arange(0, width, 2) / width))
    even, odd = x[..., 0::2], x[..., 1::2]
    turned = (even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos())
    return torch.stack(turned, dim=-1).flatten(-2)


class CausalTransformer(nn.Module):
    """Its head is tied to its embedding."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.embedding = nn.Embedding(action_space.n, 16)
        self.ln1, self.ln2 = nn.LayerNorm(16), nn.LayerNorm(16)
        self.qkv, self.project = nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(approximate="tanh"), nn.Linear(32, 16))
        self.head, self.value = nn.Linear(16, action_space.n, bias=False), nn.Linear(16, 1)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.3)

    def forward(self, tokens):
        x = self.embedding(tokens.to(torch.int64))
        b, t, c = x.shape
        q, k, v = self.qkv(self.ln1(x)).reshape(b, t, 3, 2, c // 2).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).reshape(b, t, c))
        x = x + self.mlp(self.ln2(x))
        return self.head(x[:, -1]), self.value(x[:, -1])


class TransformerWithMemory(nn.Module):
    """Embeddings, a transformer layer and a GRU cell."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.embedding = nn.Embedding(int(observation_space.high.max()) + 1, 16)
        self.position = nn.Parameter(torch.randn(observation_space.shape[0], 16) / 10)
        self.layer = nn.TransformerEncoderLayer(
            16, 4, 32, activation="gelu", batch_first=True, norm_first=True
        )
        self.cell = nn.GRUCell(16, 24)
        self.policy, self.value = nn.Linear(24, action_space.n), nn.Linear(24, 1)

    def initial_state(self, n):
        return torch.zeros(n, 24)

    def forward(self, tokens, state):
        x = self.layer(self.embedding(tokens.long()) + self.position)
        state = self.cell(x.mean(1), state)
        return self.policy(state), self.value(state), state


class CrossAttention(nn.Module):
    """The agent's own features ask about the others', through `nn.MultiheadAttention` with the batch on axis 1."""

    def __init__(self, observation_space):
        super().__init__()
        others = observation_space["others"].shape[1]
        self.query = nn.Linear(observation_space["ego"].shape[0], 16)
        self.attention = nn.MultiheadAttention(16, 2, kdim=others, vdim=others)

    def forward(self, obs):
        query, others = self.query(obs["ego"]).unsqueeze(0), obs["others"].transpose(0, 1)
        answer, _ = self.attention(query, others, others)
        return (query + answer).squeeze(0)


CASES = {
    "padded_transformer": Case(
        PaddedTransformer, Dict(entities=floats(5, 3), present=MultiBinary(5)), Discrete(4)
    ),
    "hand_written_attention": Case(HandWrittenAttention, floats(6, 3), Discrete(3)),
    "causal_transformer": Case(CausalTransformer, integers(9, 6), Discrete(9)),
    "transformer_with_memory": Case(TransformerWithMemory, integers(10, 4), Discrete(3)),
    "cross_attention_encoder": Case(
        CrossAttention, Dict(ego=floats(4), others=floats(5, 3)), floats(2), "encoder"
    ),
}
