"""TD3: "Addressing Function Approximation Error in Actor-Critic Methods" (Fujimoto et al., 2018)."""

import copy
import random

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import sounder

QUICK = 70
GAMMA, TAU, BATCH, WARMUP, LIMIT = 0.99, 0.005, 32, 40, 2.0


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(4, 1), mlp(4, 1)

    def forward(self, obs, action):
        both = torch.cat([obs, action], 1)
        return self.first(both), self.second(both)


def train(seed, steps):
    random.seed(seed)
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    env = gym.make("Pendulum-v1")
    actor, critic = mlp(3, 1).append(nn.Tanh()), Critic()
    actor_target, critic_target = copy.deepcopy(actor), copy.deepcopy(critic)

    def critic_loss(obs, action, reward, next_obs):
        with torch.no_grad():
            noise = (torch.randn_like(action) * 0.2 * LIMIT).clamp(-0.5 * LIMIT, 0.5 * LIMIT)
            next_action = (LIMIT * actor_target(next_obs) + noise).clamp(-LIMIT, LIMIT)
            goal = reward.unsqueeze(1) + GAMMA * torch.min(*critic_target(next_obs, next_action))
        return sum(F.mse_loss(q, goal) for q in critic(obs, action))

    def actor_loss(obs):
        return -critic(obs, LIMIT * actor(obs))[0].mean()

    update_critic = sounder.compile(critic_loss, torch.optim.Adam(critic.parameters(), lr=3e-4))
    update_actor = sounder.compile(actor_loss, torch.optim.Adam(actor.parameters(), lr=3e-4))
    act = sounder.compile(lambda obs: LIMIT * actor(obs))

    replay = []
    obs, _ = env.reset(seed=seed)
    for t in range(steps):
        if t < WARMUP:
            action = rng.uniform(-LIMIT, LIMIT, 1)
        else:
            action = act(torch.as_tensor(obs)).numpy() + rng.normal(0, 0.1 * LIMIT, 1)
        action = action.clip(-LIMIT, LIMIT).astype(np.float32)
        next_obs, reward, _, truncated, _ = env.step(action)
        replay.append((obs, action, reward, next_obs))
        obs = env.reset()[0] if truncated else next_obs
        if t < WARMUP:
            continue
        batch = [torch.FloatTensor(np.array(x)) for x in zip(*random.sample(replay, BATCH), strict=True)]
        update_critic(*batch)
        if t % 2 == 0:
            update_actor(batch[0])
            for online, slow in ((actor, actor_target), (critic, critic_target)):
                for p, q in zip(online.parameters(), slow.parameters(), strict=True):
                    q.data.copy_(TAU * p.data + (1 - TAU) * q.data)
    return [actor, critic]
