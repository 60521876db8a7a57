"""PPO with an LSTM, after "Proximal Policy Optimization Algorithms" (Schulman et al., 2017)."""

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

import sounder

QUICK = 128
ENVS, LENGTH, WIDTH, GAMMA, LAMBDA, CLIP = 4, 8, 32, 0.99, 0.95, 0.2


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh())
        self.lstm = nn.LSTM(WIDTH, WIDTH)
        self.policy, self.value = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 1)

    def forward(self, obs, first, h, c):
        outputs = []
        for x, reset in zip(self.encoder(obs), first, strict=True):
            keep = (1.0 - reset).view(1, -1, 1)
            out, (h, c) = self.lstm(x.unsqueeze(0), (keep * h, keep * c))
            outputs.append(out)
        hidden = torch.cat(outputs)
        return Categorical(logits=self.policy(hidden)), self.value(hidden).squeeze(-1), (h, c)


def train(seed, steps):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * ENVS, autoreset_mode="SameStep")
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3, eps=1e-5)

    def sample(obs, first, h, c):
        dist, value, state = agent(obs[None], first[None], h, c)
        action = dist.sample()
        return action[0], dist.log_prob(action)[0], value[0], state

    def loss(obs, first, action, old_log_prob, old_value, advantage, h, c):
        dist, value, _ = agent(obs, first, h, c)
        goal = old_value + advantage
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        ratio = (dist.log_prob(action) - old_log_prob).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
        total = -gain + 0.5 * F.mse_loss(value, goal) - 0.01 * dist.entropy().mean()
        return total, {
            "clipped": ((ratio - 1).abs() > CLIP).float().mean(),
            "kl": (ratio - 1 - ratio.log()).mean(),
        }

    act = sounder.compile(sample)
    update = sounder.compile(loss, optimizer, max_grad_norm=0.5)

    obs, first = torch.as_tensor(envs.reset(seed=seed)[0]), torch.ones(ENVS)
    state = torch.zeros(1, ENVS, WIDTH), torch.zeros(1, ENVS, WIDTH)
    for t in range(0, steps, ENVS * LENGTH):
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - t / steps)
        start, rows = state, []
        for _ in range(LENGTH):
            action, log_prob, value, state = act(obs, first, *state)
            next_obs, reward, terminated, truncated, _ = envs.step(action.numpy())
            rows.append((obs, first, action, log_prob, value, torch.tensor(reward).float()))
            obs, first = torch.as_tensor(next_obs), torch.tensor(terminated | truncated).float()
        *batch, rewards = (torch.stack(x) for x in zip(*rows, strict=True))
        advantages, running = torch.zeros_like(rewards), 0
        next_value, alive = act(obs, first, *state)[2], 1 - first
        for i in reversed(range(LENGTH)):
            delta = rewards[i] + GAMMA * alive * next_value - batch[4][i]
            advantages[i] = running = delta + GAMMA * LAMBDA * alive * running
            next_value, alive = batch[4][i], 1 - batch[1][i]
        for _ in range(2):
            for columns in rng.permutation(ENVS).reshape(2, -1):
                update(*(x[:, columns] for x in (*batch, advantages, *start)))
    return [agent]
