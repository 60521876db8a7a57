"""TQC: truncated quantile critics, after "Controlling Overestimation Bias" (Kuznetsov et al., 2020)."""

import copy
import math
import random

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal

import sounder

QUICK = 55
GAMMA, TAU, BATCH, WARMUP = 0.99, 0.005, 32, 40
CRITICS, QUANTILES, DROPPED = 3, 10, 6


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(3, 2)
        self.log_alpha = nn.Parameter(torch.zeros(()))

    def forward(self, obs):
        mean, log_std = self.net(obs).chunk(2, dim=-1)
        normal = Normal(mean, log_std.clamp(-20, 2).exp())
        raw = normal.rsample()
        squash = 2 * math.log(2) + F.logsigmoid(2 * raw) + F.logsigmoid(-2 * raw)
        return raw.tanh(), (normal.log_prob(raw) - squash).sum(-1, keepdim=True)


class Critics(nn.Module):
    def __init__(self):
        super().__init__()
        self.nets = nn.ModuleList(mlp(4, QUANTILES) for _ in range(CRITICS))

    def forward(self, obs, action):
        return torch.stack([net(torch.cat((obs, action), dim=1)) for net in self.nets], dim=1)


def train(seed, steps):
    random.seed(seed)
    torch.manual_seed(seed)
    env = gym.make("Pendulum-v1")
    actor, critics = Actor(), Critics()
    target = copy.deepcopy(critics)

    def critic_loss(obs, action, reward, next_obs):
        with torch.no_grad():
            next_action, log_prob = actor(next_obs)
            pooled, _ = torch.sort(target(next_obs, next_action).flatten(1))
            goal = reward[:, None] + GAMMA * (pooled[:, :-DROPPED] - actor.log_alpha.exp() * log_prob)
        error = goal[:, None, None, :] - critics(obs, action)[..., None]
        huber = F.huber_loss(error, torch.zeros_like(error), reduction="none")
        tau = (torch.arange(QUANTILES, dtype=torch.float32) + 0.5) / QUANTILES
        return (torch.abs(tau[:, None] - (error < 0).float()) * huber).mean()

    def actor_loss(obs):
        action, log_prob = actor(obs)
        q = critics(obs, action).mean(dim=(1, 2)).unsqueeze(1)
        return (actor.log_alpha.exp().detach() * log_prob - q).mean(), log_prob.detach()

    def alpha_loss(log_prob):
        return -actor.log_alpha * (log_prob - 1.0).mean()

    update_critics = sounder.compile(critic_loss, torch.optim.Adam(critics.parameters(), lr=3e-4))
    update_actor = sounder.compile(actor_loss, torch.optim.Adam(actor.net.parameters(), lr=3e-4))
    update_alpha = sounder.compile(alpha_loss, torch.optim.Adam([actor.log_alpha], lr=3e-4))
    act = sounder.compile(lambda obs: actor(obs)[0])

    replay = []
    obs, _ = env.reset(seed=seed)
    for t in range(steps):
        action = act(torch.as_tensor(obs)).numpy()
        next_obs, reward, _, truncated, _ = env.step(2 * action)
        replay.append((obs, action, np.float32(reward), next_obs))
        obs = env.reset()[0] if truncated else next_obs
        if t >= WARMUP:
            batch = [torch.as_tensor(np.array(x)) for x in zip(*random.sample(replay, BATCH), strict=True)]
            update_critics(*batch)
            update_alpha(update_actor(batch[0])[1])
            with torch.no_grad():
                for p, q in zip(critics.parameters(), target.parameters(), strict=True):
                    q.lerp_(p, TAU)
    return [actor, critics]
