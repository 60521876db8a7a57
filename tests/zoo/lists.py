"""Networks on lists and graphs, as people write them. Each gives the logits of a `Pick` and a value."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

import sounder

WIDTH = 8
JOBS = spaces.Sequence(spaces.Box(-1, 1, (3,)), stack=True)
SHOP = spaces.Dict(jobs=JOBS, clock=spaces.Box(-1, 1, (2,)))


def mean_of(x, present):
    return (x * present[..., None]).sum(1) / present.sum(1, keepdim=True).clamp(min=1)


class OnJobs(nn.Module):
    observation_space, action_space = SHOP, sounder.Pick("jobs")

    def __init__(self, *spaces):
        super().__init__()
        self.embed, self.score, self.value = nn.Linear(3, WIDTH), nn.LazyLinear(1), nn.LazyLinear(1)

    def forward(self, observation):
        jobs, present = observation["jobs"]
        items = self.mix(self.embed(jobs).tanh(), present, observation)
        return self.score(items).squeeze(-1), self.value(mean_of(items, present))


class DeepSet(OnJobs):
    def mix(self, x, present, observation):
        mask = present.unsqueeze(-1)
        hidden = x.masked_fill(~mask, -2)
        ratio = (x * mask).mean(1) / present.float().mean(1, keepdim=True).clamp(min=1e-6)
        pools = ratio, (x * mask).sum(1), hidden.amax(1), hidden.max(1).values
        context = torch.cat([*pools, observation["clock"]], -1)[:, None].expand(-1, x.shape[1], -1)
        return torch.cat([x, context, observation["jobs"].values], -1).tanh()


class HandWrittenAttention(OnJobs):
    def __init__(self, *spaces):
        super().__init__()
        self.project, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH)

    def mix(self, x, present, observation):
        batch, size, _ = x.shape
        query, key, content = self.project(x).view(batch, size, 3, 2, -1).permute(2, 0, 3, 1, 4)
        points = observation["jobs"].values[..., :2]
        scores = query @ key.transpose(-1, -2) / math.sqrt(4) - torch.cdist(points, points)[:, None]
        others = present[:, None, :] & ~torch.eye(size, dtype=torch.bool)
        weights = scores.masked_fill(~others[:, None], -1e9).softmax(-1) * others[:, None]
        return self.norm(x + (weights @ content).transpose(1, 2).reshape(batch, size, -1))


class Transformer(OnJobs):
    """The rest of the observation is one more token."""

    def __init__(self, *spaces):
        super().__init__()
        self.token = nn.Linear(2, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True)

    def mix(self, x, present, observation):
        tokens = torch.cat([self.token(observation["clock"])[:, None], x], 1)
        return self.layer(tokens, src_key_padding_mask=functional.pad(~present, (1, 0)))[:, 1:]


class Pairs(OnJobs):
    def __init__(self, *spaces):
        super().__init__()
        self.pair = nn.Linear(5, WIDTH)

    def mix(self, x, present, observation):
        size, points = x.shape[1], observation["jobs"].values[..., :2]
        a, b = points[:, :, None].expand(-1, -1, size, -1), points[:, None].repeat(1, size, 1, 1)
        pairs = self.pair(torch.cat([a, b, (a - b).norm(dim=-1, keepdim=True)], -1)).tanh()
        return x + torch.einsum("bijd,bj->bid", pairs, present.float()) / 10


class CrossAttention(nn.Module):
    """Jobs are dicts. It picks one of each list, beside a choice and a number."""

    observation_space = spaces.Dict(
        jobs=spaces.Sequence(spaces.Dict(kind=spaces.Discrete(3), times=spaces.Box(0, 1, (2, 2)))),
        machines=JOBS,
    )
    action_space = spaces.Tuple(
        (sounder.Pick("machines"), spaces.Discrete(2), sounder.Pick("jobs"), spaces.Box(-1, 1, (1,)))
    )

    def __init__(self, *spaces):
        super().__init__()
        self.job, self.machine, self.head = nn.Linear(7, WIDTH), nn.Linear(3, WIDTH), nn.Linear(WIDTH, 4)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def forward(self, observation):
        jobs, machines = observation["jobs"], observation["machines"]
        x = self.job(torch.cat([jobs.values["kind"], jobs.values["times"].flatten(2)], -1))
        y = self.machine(machines.values)
        x = x + self.attention(x, y, y, key_padding_mask=~machines.present & machines.present[:, :1])[0]
        y = y + functional.scaled_dot_product_attention(y, x, x, attn_mask=jobs.present[:, None])
        both = torch.cat([x, y], 1), torch.cat([jobs.present, machines.present], 1)
        choice, mean, value = self.head(mean_of(*both)).split([2, 1, 1], -1)
        of_jobs = x.sum(-1).masked_fill(~jobs.present, -math.inf)
        return torch.cat([y.mean(-1), choice, of_jobs, mean], -1), value


class MessagePassing(nn.Module):
    """It has memory, and is told the node at which it stands."""

    observation_space = spaces.Dict(
        here=spaces.Box(0, 99, (1,), np.int64),
        roads=spaces.Graph(spaces.Box(-1, 1, (3,)), spaces.Box(0, 1, (2,))),
    )
    action_space = sounder.Pick("roads")

    def __init__(self, *spaces):
        super().__init__()
        self.embed, self.message = nn.Linear(3, WIDTH), nn.Linear(2 * WIDTH + 2, WIDTH)
        self.cell, self.value = nn.GRUCell(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def initial_state(self, n):
        return torch.zeros(n, WIDTH)

    def forward(self, observation, state):
        nodes, edges, links = observation["roads"]
        x, rows = self.embed(nodes.values), torch.arange(len(links))[:, None]
        sources, targets = links[..., 0], links[..., 1:].expand(-1, -1, WIDTH)
        sent = self.message(torch.cat([x[rows, sources], x.gather(1, targets), edges.values], -1)).tanh()
        sent = sent * edges.present[..., None]
        degrees = torch.zeros_like(nodes.present).long().scatter_add(1, links[..., 1], edges.present.long())
        x = x + torch.zeros_like(x).scatter_add_(1, targets, sent) / degrees.clamp(min=1)[..., None]
        x = x + torch.zeros_like(x).scatter_reduce(1, targets, sent, "amax")
        state = self.cell(x[rows, observation["here"].long()][:, 0], state)
        return (x @ state[..., None]).squeeze(2), self.value(state), state


class Encoder(nn.Module):
    """For `Model(encoder=)`. What it makes of the padding is not even finite."""

    observation_space, action_space = SHOP, sounder.Pick("jobs")

    def __init__(self, *spaces):
        super().__init__()
        self.embed = nn.Linear(3, WIDTH)

    def forward(self, observation):
        jobs, present = observation["jobs"]
        x = self.embed(jobs).tanh()
        summary = torch.cat([mean_of(x, present), observation["clock"]], 1)
        return summary, x.masked_fill(~present[..., None], math.nan)


ON_LISTS = DeepSet, HandWrittenAttention, Transformer, Pairs, CrossAttention, MessagePassing, Encoder
