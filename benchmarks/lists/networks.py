"""Networks of a user's own on a list of jobs, for the rates."""

import torch
from torch import nn

_WIDTH = 32


def _mean(x, present):
    return (x * present[..., None]).sum(1) / present.sum(1, keepdim=True).clamp(min=1)


class DeepSet(nn.Module):
    """Each job is scored from its own features, their mean over the jobs, and the clock."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        features = observation_space["jobs"].feature_space.shape[0]
        self.embed = nn.Sequential(
            nn.Linear(features, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU()
        )
        self.score = nn.Sequential(nn.Linear(2 * _WIDTH + 1, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, 1))
        self.value = nn.Sequential(nn.Linear(_WIDTH + 1, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, 1))

    def encode(self, jobs, present):
        return self.embed(jobs)

    def forward(self, observation):
        jobs, present = observation["jobs"]
        x = self.encode(jobs, present)
        context = torch.cat([_mean(x, present), observation["clock"]], 1)
        scores = self.score(torch.cat([x, context[:, None].expand(-1, x.shape[1], -1)], 2))
        return scores.squeeze(2), self.value(context)


class Transformer(DeepSet):
    """The same, with one of PyTorch's encoder layers after the embedding."""

    def __init__(self, observation_space, action_space):
        super().__init__(observation_space, action_space)
        self.layer = nn.TransformerEncoderLayer(_WIDTH, 2, 2 * _WIDTH, dropout=0, batch_first=True)

    def encode(self, jobs, present):
        return self.layer(self.embed(jobs), src_key_padding_mask=~present)
