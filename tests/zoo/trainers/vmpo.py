""" "V-MPO: On-Policy Maximum a Posteriori Policy Optimization" (Song et al., 2020)."""

import copy
import math

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Independent, Normal, kl_divergence

import sounder

QUICK = 160
LENGTH, EPOCHS, GAMMA = 32, 3, 0.95
EPS_ETA, EPS_MEAN, EPS_STD = 0.01, 0.01, 5e-5


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 64), nn.LayerNorm(64), nn.Tanh(), nn.Linear(64, 64), nn.ELU())
        self.mean, self.std, self.value = nn.Linear(64, 1), nn.Linear(64, 1), nn.Linear(64, 1)
        self.eta = nn.Parameter(torch.tensor(1.0))
        self.alpha = nn.Parameter(torch.ones(2))

    def forward(self, obs):
        hidden = self.body(obs)
        return self.mean(hidden), F.softplus(self.std(hidden)) + 1e-3, self.value(hidden)[..., 0]


def gaussian(mean, std):
    return Independent(Normal(mean, std), 1)


def train(seed, steps):
    torch.manual_seed(seed)
    env = gym.make("Pendulum-v1")
    agent = Agent()
    old = copy.deepcopy(agent)
    optimizer = torch.optim.Adam(agent.parameters(), lr=3e-4)

    def loss(obs, action, returns):
        mean, std, value = agent(obs)
        with torch.no_grad():
            old_mean, old_std, _ = old(obs)
        best, rows = torch.topk((returns - value).detach(), len(obs) // 2)
        weight = F.softmax(best / agent.eta.detach(), dim=0)
        policy = -(weight * gaussian(mean, std).log_prob(action)[rows]).sum()
        temperature = agent.eta * (EPS_ETA + torch.logsumexp(best / agent.eta, 0) - math.log(len(best)))
        before = gaussian(old_mean, old_std)
        moved = gaussian(mean, old_std), gaussian(old_mean, std)
        kl = torch.stack([kl_divergence(before, after).mean() for after in moved])
        trust = agent.alpha * (torch.tensor([EPS_MEAN, EPS_STD]) - kl.detach()) + agent.alpha.detach() * kl
        return policy + temperature + trust.sum() + 0.5 * F.mse_loss(value, returns), kl

    def sample(obs):
        mean, std, value = old(obs)
        return gaussian(mean, std).sample(), value

    update = sounder.compile(loss, optimizer)
    act = sounder.compile(sample)

    obs, _ = env.reset(seed=seed)
    for _ in range(steps // LENGTH):
        seen, actions, rewards = [], [], []
        for _ in range(LENGTH):
            action, _ = act(torch.as_tensor(obs))
            seen.append(obs)
            actions.append(action)
            obs, reward, _, truncated, _ = env.step(action.numpy().clip(-2, 2))
            rewards.append((float(reward) / 10, truncated))
            if truncated:
                obs, _ = env.reset()
        running, returns = act(torch.as_tensor(obs))[1].item(), []
        for reward, truncated in reversed(rewards):
            running = reward + GAMMA * (not truncated) * running
            returns.insert(0, running)
        for _ in range(EPOCHS):
            update(torch.as_tensor(np.array(seen)), torch.stack(actions), torch.tensor(returns))
            agent.eta.data.clamp_(min=1e-8)
            agent.alpha.data.clamp_(min=1e-8)
        old.load_state_dict(agent.state_dict())
    return [agent]
