"""PQN: "Simplifying Deep Temporal Difference Learning" (Gallici et al., 2025)."""

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import sounder

QUICK = 256
ENVS, LENGTH, EPOCHS, MINIBATCHES = 4, 16, 2, 2
GAMMA, LAMBDA = 0.99, 0.65


def block(inputs, outputs):
    linear = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(linear.weight, np.sqrt(2))
    return nn.Sequential(linear, nn.LayerNorm(outputs), nn.ReLU(inplace=True))


def train(seed, steps):
    torch.manual_seed(seed)
    envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * ENVS, autoreset_mode="SameStep")
    net = nn.Sequential(block(4, 64), block(64, 64), nn.Linear(64, 2))
    rounds = steps // (ENVS * LENGTH)
    optimizer = torch.optim.RAdam(net.parameters(), lr=2.5e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, rounds)

    def epsilon_greedy(obs, epsilon):
        value, greedy = net(obs).max(dim=1)
        explore = torch.rand(len(obs)) < epsilon
        return torch.where(explore, torch.randint(0, 2, greedy.shape), greedy), value

    def loss(obs, action, returns):
        q = (net(obs) * F.one_hot(action, 2)).sum(1)
        return F.mse_loss(q, returns), q.mean()

    act = sounder.compile(epsilon_greedy)
    update = sounder.compile(loss, optimizer, max_grad_norm=10.0)

    seen = torch.zeros(LENGTH, ENVS, 4)
    actions = torch.zeros(LENGTH, ENVS, dtype=torch.long)
    rewards, dones, values, returns = torch.zeros(4, LENGTH, ENVS)
    obs = torch.as_tensor(envs.reset(seed=seed)[0])
    for i in range(rounds):
        epsilon = torch.tensor(max(0.05, 1 - 2 * i / rounds))
        for t in range(LENGTH):
            seen[t] = obs
            actions[t], values[t] = act(obs, epsilon)
            next_obs, reward, terminated, truncated, _ = envs.step(actions[t].numpy())
            rewards[t], dones[t] = torch.as_tensor(reward), torch.as_tensor(terminated | truncated)
            obs = torch.as_tensor(next_obs)
        running = next_value = act(obs, epsilon)[1]
        for t in reversed(range(LENGTH)):
            running = rewards[t] + GAMMA * (1 - dones[t]) * (LAMBDA * running + (1 - LAMBDA) * next_value)
            returns[t], next_value = running, values[t]
        for _ in range(EPOCHS):
            for rows in torch.randperm(ENVS * LENGTH).chunk(MINIBATCHES):
                update(seen.flatten(0, 1)[rows], actions.flatten()[rows], returns.flatten()[rows])
        schedule.step()
    return [net]
