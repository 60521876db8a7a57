""" "CrossQ: Batch Normalization in Deep Reinforcement Learning" (Bhatt et al., 2024)."""

import random

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal

import sounder

QUICK = 55
GAMMA, BATCH, WARMUP, ALPHA = 0.99, 32, 40, 0.2


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.BatchNorm1d(inputs, momentum=0.01),
        nn.Linear(inputs, 64),
        nn.ReLU(),
        nn.BatchNorm1d(64, momentum=0.01),
        nn.Linear(64, outputs),
    )


def train(seed, steps):
    random.seed(seed)
    torch.manual_seed(seed)
    env = gym.make("Pendulum-v1")
    actor = mlp(3, 2).eval()
    critics = nn.ModuleList([mlp(4, 1), mlp(4, 1)]).eval()

    def policy(obs):
        mean, spread = actor(obs).split(1, dim=1)
        normal = Normal(mean, F.softplus(spread) + 1e-4)
        raw = normal.rsample()
        action = torch.tanh(raw)
        return action, (normal.log_prob(raw) - torch.log(1 - action**2 + 1e-6)).sum(1)

    def values(obs, action):
        return torch.stack([critic(torch.cat([obs, action], dim=1)).squeeze(1) for critic in critics])

    def critic_loss(obs, action, reward, next_obs):
        with torch.no_grad():
            next_action, log_prob = policy(next_obs)
        critics.train()  # One pass over both halves, so that they share their batch statistics.
        q, next_q = values(torch.cat([obs, next_obs]), torch.cat([action, next_action])).chunk(2, dim=1)
        critics.eval()
        goal = reward + GAMMA * (next_q.min(dim=0).values - ALPHA * log_prob)
        return 0.5 * (q - goal.detach()).square().mean(1).sum()

    def actor_loss(obs):
        actor.train()
        action, log_prob = policy(obs)
        actor.eval()
        return (ALPHA * log_prob - values(obs, action).amin(0)).mean()

    update_critics = sounder.compile(
        critic_loss, torch.optim.Adam(critics.parameters(), 1e-3, betas=(0.5, 0.999))
    )
    update_actor = sounder.compile(actor_loss, torch.optim.Adam(actor.parameters(), 1e-3, betas=(0.5, 0.999)))
    act = sounder.compile(lambda obs: policy(obs[None])[0][0])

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
            update_actor(batch[0])
    return [actor, critics]
