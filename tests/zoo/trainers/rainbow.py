"""Noisy, dueling, double and prioritised DQN, after "Rainbow" (Hessel et al., 2018)."""

import copy

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import sounder

QUICK = 55
GAMMA, BATCH, WARMUP, ALPHA = 0.99, 32, 40, 0.5


class NoisyLinear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))
        self.weight_scale = nn.Parameter(torch.full((outputs, inputs), 0.5 * bound))
        self.bias_scale = nn.Parameter(torch.full((outputs,), 0.5 * bound))
        self.register_buffer("weight_noise", torch.zeros(outputs, inputs))
        self.register_buffer("bias_noise", torch.zeros(outputs))

    def resample(self):
        rows, columns = (x.sign() * x.abs().sqrt() for x in map(torch.randn, self.weight.shape))
        self.weight_noise.copy_(torch.outer(rows, columns))
        self.bias_noise.copy_(rows)

    def forward(self, x):
        weight = self.weight + self.weight_scale * self.weight_noise
        return F.linear(x, weight, self.bias + self.bias_scale * self.bias_noise)


class Network(nn.Module):
    def __init__(self, inputs, actions):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU())
        self.value, self.advantage = NoisyLinear(64, 1), NoisyLinear(64, actions)

    def resample(self):
        self.value.resample()
        self.advantage.resample()

    def forward(self, obs):
        hidden = self.body(obs)
        advantage = self.advantage(hidden)
        return self.value(hidden) + advantage - advantage.mean(-1, keepdim=True)


def train(seed, steps):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    env = gym.make("CartPole-v1")
    net = Network(4, 2)
    target = copy.deepcopy(net)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3, eps=1.5e-4)

    def loss(obs, action, reward, next_obs, done, weight):
        net.resample()
        target.resample()
        with torch.no_grad():
            best = net(next_obs).argmax(1, keepdim=True)
            goal = reward + GAMMA * (1 - done) * target(next_obs).gather(1, best).squeeze(1)
        q = net(obs).gather(1, action.unsqueeze(1)).squeeze(1)
        return (weight * F.smooth_l1_loss(q, goal, reduction="none")).mean(), (q - goal).abs().detach()

    update = sounder.compile(loss, optimizer, max_grad_norm=10.0)
    act = sounder.compile(lambda obs: net(obs).argmax())

    replay, priority = [], np.ones(steps)
    obs, _ = env.reset(seed=seed)
    for t in range(steps):
        net.resample()
        action = act(torch.as_tensor(obs)).item()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        replay.append((obs, action, np.float32(reward), next_obs, np.float32(terminated)))
        priority[t] = priority.max()
        obs = env.reset()[0] if terminated or truncated else next_obs
        if t >= WARMUP:
            chance = priority[: t + 1] ** ALPHA / (priority[: t + 1] ** ALPHA).sum()
            rows = rng.choice(t + 1, BATCH, p=chance)
            weight = ((t + 1) * chance[rows]) ** -(0.4 + 0.6 * t / steps)
            batch = [torch.as_tensor(np.array(x)) for x in zip(*(replay[i] for i in rows), strict=True)]
            _, error = update(*batch, torch.tensor(weight / weight.max(), dtype=torch.float32))
            priority[rows] = error.numpy() + 1e-5
        if t % 50 == 0:
            target.load_state_dict(net.state_dict())
    return [net]
