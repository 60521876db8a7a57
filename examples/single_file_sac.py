"""SAC on Pendulum in one file of plain PyTorch. The calls of `sounder.compile` are all that it uses of Sounder."""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal

import sounder

WIDTH, MINIBATCH, WARM_UP = 64, 128, 1_000
LR, GAMMA, TAU, TORQUE, TARGET_ENTROPY = 1e-3, 0.99, 0.005, 2.0, -1.0


def mlp(inputs, outputs):
    hidden = nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


def train(seed, steps):
    """Return the returns of the training episodes."""
    torch.manual_seed(seed)
    env, rng = gym.make("Pendulum-v1"), np.random.default_rng(seed)
    actor, critics = mlp(3, 2), nn.ModuleList([mlp(4, 1), mlp(4, 1)])
    targets, log_alpha = copy.deepcopy(critics), torch.zeros(1, requires_grad=True)
    critic_optimizer = torch.optim.Adam(critics.parameters(), LR, fused=True)
    actor_optimizer = torch.optim.Adam([*actor.parameters(), log_alpha], LR, fused=True)

    def sample(observations):
        mean, log_deviation = actor(observations).chunk(2, -1)
        policy = Normal(mean, log_deviation.clamp(-5, 2).exp())
        actions = (raw := policy.rsample()).tanh()
        return actions, policy.log_prob(raw) - (1 - actions.square() + 1e-6).log()

    def values(networks, observations, actions):
        return [network(torch.cat([observations, actions], 1)) for network in networks]

    def critic_loss(rows):
        observations, actions, rewards, following = rows.split([3, 1, 1, 3], 1)
        with torch.no_grad():
            next_actions, log_probs = sample(following)
            ahead = torch.min(*values(targets, following, next_actions)) - log_alpha.exp() * log_probs
        goals = rewards + GAMMA * ahead  # Pendulum's episodes end only at their time limit.
        return sum(F.mse_loss(each, goals) for each in values(critics, observations, actions))

    def actor_loss(rows):
        actions, log_probs = sample(rows[:, :3])
        soft = torch.min(*values(critics, rows[:, :3], actions)) - log_alpha.exp().detach() * log_probs
        return -soft.mean() - (log_alpha * (log_probs.detach() + TARGET_ENTROPY)).mean()

    slow, fast = list(targets.parameters()), list(critics.parameters())
    act = sounder.compile(lambda observation: sample(observation)[0])
    learn_critics = sounder.compile(critic_loss, critic_optimizer)
    learn_actor = sounder.compile(actor_loss, actor_optimizer)
    follow = sounder.compile(lambda: torch._foreach_lerp_(slow, fast, TAU))

    replay, scores = np.zeros((steps, 8), np.float32), [0.0]
    observation, _ = env.reset(seed=seed)
    for step in range(steps):
        action = rng.uniform(-1, 1, 1) if step < WARM_UP else act(torch.from_numpy(observation)).numpy()
        following, reward, _, truncated, _ = env.step(TORQUE * action)
        replay[step] = np.concatenate([observation, action, [reward], following])
        observation, scores[-1] = following, scores[-1] + reward
        if truncated:
            observation, _ = env.reset()
            scores.append(0.0)
        if step >= WARM_UP:
            rows = torch.from_numpy(replay.take(rng.integers(step + 1, size=MINIBATCH), 0))
            learn_critics(rows)
            learn_actor(rows)
            follow()
    return scores[:-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="stop after a few seconds")
    options = parser.parse_args()
    torch.set_num_threads(1)
    scores = train(options.seed, 1_200 if options.quick else 15_000)
    print(f"Mean return of the last 20 episodes: {np.mean(scores[-20:]):.0f}")
