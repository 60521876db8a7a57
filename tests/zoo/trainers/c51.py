"""C51: "A Distributional Perspective on Reinforcement Learning" (Bellemare et al., 2017)."""

import copy
import random
from collections import deque

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import sounder

QUICK = 55
ATOMS, V_MIN, V_MAX = 51, 0.0, 100.0
GAMMA, BATCH, WARMUP = 0.99, 32, 40


class Network(nn.Module):
    def __init__(self, inputs, actions):
        super().__init__()
        self.actions = actions
        self.body = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, actions * ATOMS))
        self.register_buffer("support", torch.linspace(V_MIN, V_MAX, ATOMS))

    def forward(self, obs):
        return F.log_softmax(self.body(obs).view(-1, self.actions, ATOMS), dim=-1)

    def greedy(self, obs):
        return (self(obs).exp() * self.support).sum(-1).argmax(-1)


def train(seed, steps):
    random.seed(seed)
    torch.manual_seed(seed)
    env = gym.make("CartPole-v1")
    net = Network(4, 2)
    target = copy.deepcopy(net)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3, eps=0.01 / BATCH)
    spacing = (V_MAX - V_MIN) / (ATOMS - 1)

    def loss(obs, action, reward, next_obs, done):
        rows = torch.arange(len(obs))
        with torch.no_grad():
            probs = target(next_obs).exp()[rows, target.greedy(next_obs)]
            moved = reward[:, None] + GAMMA * (1 - done[:, None]) * net.support
            position = (moved.clamp(V_MIN, V_MAX) - V_MIN) / spacing
            lower, upper = position.floor().long(), position.ceil().long()
            lower[(upper > 0) & (lower == upper)] -= 1
            upper[(lower < ATOMS - 1) & (lower == upper)] += 1
            projected = torch.zeros_like(probs)
            projected.scatter_add_(1, lower, probs * (upper - position))
            projected.scatter_add_(1, upper, probs * (position - lower))
        return -(projected * net(obs)[rows, action]).sum(-1).mean()

    update = sounder.compile(loss, optimizer)
    act = sounder.compile(lambda obs: net.greedy(obs))

    replay = deque(maxlen=10_000)
    obs, _ = env.reset(seed=seed)
    for t in range(steps):
        explore = random.random() < max(0.05, 1 - 2 * t / steps)
        action = random.randrange(2) if explore else act(torch.as_tensor(obs)[None]).item()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        replay.append((obs, action, np.float32(reward), next_obs, np.float32(terminated)))
        obs = env.reset()[0] if terminated or truncated else next_obs
        if t >= WARMUP:
            update(*(torch.as_tensor(np.array(x)) for x in zip(*random.sample(replay, BATCH), strict=True)))
        if t % 50 == 0:
            target.load_state_dict(net.state_dict())
    return [net]
