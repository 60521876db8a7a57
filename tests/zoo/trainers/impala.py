""" "IMPALA: Scalable Distributed Deep-RL" with V-trace (Espeholt et al., 2018)."""

import copy

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import sounder

QUICK = 600
ENVS, LENGTH, GAMMA = 4, 10, 0.99


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.policy, self.baseline = nn.Linear(64, 2), nn.Linear(64, 1)

    def forward(self, obs):
        hidden = self.body(obs)
        return self.policy(hidden), self.baseline(hidden).squeeze(-1)


def log_prob(logits, action):
    return -F.cross_entropy(logits.flatten(0, 1), action.flatten(), reduction="none").view_as(action)


@torch.no_grad()
def vtrace(log_rho, discount, reward, value, bootstrap):
    rho = torch.clamp(log_rho.exp(), max=1.0)
    delta = rho * (reward + discount * torch.cat([value[1:], bootstrap[None]]) - value)
    corrected, running = torch.empty_like(value), torch.zeros_like(bootstrap)
    for t in reversed(range(len(value))):
        running = delta[t] + discount[t] * rho[t] * running
        corrected[t] = value[t] + running
    return corrected, rho * (reward + discount * torch.cat([corrected[1:], bootstrap[None]]) - value)


def train(seed, steps):
    torch.manual_seed(seed)
    envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * ENVS, autoreset_mode="SameStep")
    learner = Network()
    actor = copy.deepcopy(learner)
    updates = steps // (ENVS * LENGTH)
    optimizer = torch.optim.RMSprop(learner.parameters(), lr=6e-4, alpha=0.99, eps=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: 1 - i / updates)

    def sample(obs):
        logits, _ = actor(obs)
        return torch.multinomial(F.softmax(logits, dim=1), num_samples=1).squeeze(1), logits

    def loss(obs, action, behaviour, reward, done):
        logits, value = learner(obs)
        logits, value, bootstrap = logits[:-1], value[:-1], value[-1]
        taken = log_prob(logits, action)
        discount = (~done).float() * GAMMA
        goal, advantage = vtrace(
            taken - log_prob(behaviour, action), discount, reward.clamp(-1, 1), value, bootstrap
        )
        entropy = -torch.sum(F.softmax(logits, dim=-1) * F.log_softmax(logits, dim=-1))
        return -(taken * advantage).sum() + 0.25 * ((goal - value) ** 2).sum() - 0.01 * entropy

    act = sounder.compile(sample)
    update = sounder.compile(loss, optimizer, max_grad_norm=40.0)

    obs = torch.as_tensor(envs.reset(seed=seed)[0])
    for i in range(updates):
        if i % 3 == 0:  # The actor lags behind the learner, as a remote one would.
            actor.load_state_dict(learner.state_dict())
        seen, rows = [obs], []
        for _ in range(LENGTH):
            action, logits = act(obs)
            next_obs, reward, terminated, truncated, _ = envs.step(action.numpy())
            obs = torch.as_tensor(next_obs)
            seen.append(obs)
            rows.append(
                (
                    action,
                    logits,
                    torch.tensor(reward.astype(np.float32)),
                    torch.tensor(terminated | truncated),
                )
            )
        update(torch.stack(seen), *(torch.stack(x) for x in zip(*rows, strict=True)))
        schedule.step()
    return [learner]
