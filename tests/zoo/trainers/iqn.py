"""IQN: "Implicit Quantile Networks for Distributional Reinforcement Learning" (Dabney et al., 2018)."""

import copy
import math
import random
from collections import deque

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import sounder

QUICK = 55
GAMMA, BATCH, WARMUP, KAPPA = 0.99, 32, 40, 1.0


class Network(nn.Module):
    def __init__(self, inputs, actions, width=64, cosines=32):
        super().__init__()
        self.cosines = cosines
        self.state = nn.Sequential(nn.Linear(inputs, width), nn.ReLU())
        self.level = nn.Linear(cosines, width)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, actions))

    def forward(self, obs, samples):
        tau = torch.rand(obs.shape[0], samples, 1, device=obs.device)
        harmonics = torch.arange(1, self.cosines + 1, device=obs.device).float()
        level = F.relu(self.level(torch.cos(math.pi * harmonics * tau)))
        return self.head(self.state(obs).unsqueeze(1) * level), tau


def train(seed, steps):
    random.seed(seed)
    torch.manual_seed(seed)
    env = gym.make("CartPole-v1")
    net = Network(4, 2)
    target = copy.deepcopy(net).requires_grad_(False)
    optimizer = torch.optim.Adam(net.parameters(), lr=5e-4, eps=3e-4)

    def loss(obs, action, reward, next_obs, done):
        quantiles, tau = net(obs, 8)
        chosen = quantiles.gather(2, action.view(-1, 1, 1).expand(-1, 8, 1))
        with torch.no_grad():
            best = target(next_obs, 16)[0].mean(1).argmax(1)
            future = target(next_obs, 8)[0].gather(2, best[:, None, None].repeat(1, 8, 1)).transpose(1, 2)
            goal = reward.view(-1, 1, 1) + GAMMA * (~done).view(-1, 1, 1) * future
        error = goal - chosen
        huber = torch.where(error.abs() <= KAPPA, 0.5 * error.pow(2), KAPPA * (error.abs() - 0.5 * KAPPA))
        weight = (tau - (error.detach() < 0).float()).abs()
        return (weight * huber / KAPPA).sum(1).mean(), chosen.mean()

    update = sounder.compile(loss, optimizer, max_grad_norm=10.0)
    act = sounder.compile(lambda obs: net(obs.unsqueeze(0), 16)[0].mean(1).argmax())

    replay = deque(maxlen=10_000)
    obs, _ = env.reset(seed=seed)
    for t in range(steps):
        explore = random.random() < max(0.05, 1 - 2 * t / steps)
        action = random.randrange(2) if explore else int(act(torch.from_numpy(obs)))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        replay.append((obs, action, np.float32(reward), next_obs, terminated))
        obs = env.reset()[0] if terminated or truncated else next_obs
        if t >= WARMUP:
            update(*(torch.as_tensor(np.array(x)) for x in zip(*random.sample(replay, BATCH), strict=True)))
        if t % 50 == 0:
            target.load_state_dict(net.state_dict())
    return [net]
