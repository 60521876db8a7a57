"""PPO on CartPole in one file of plain PyTorch. The two calls of `sounder.compile` are all that it uses of Sounder."""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import sounder

ENVS, ROLLOUT, EPOCHS, MINIBATCH = 8, 256, 10, 64
LR, GAMMA, LAMBDA, CLIP = 3e-4, 0.99, 0.95, 0.2


def mlp(outputs, gain):
    layers = nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, scale in zip(layers, (2**0.5, 2**0.5, gain), strict=True):
        nn.init.orthogonal_(layer.weight, scale)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def train(seed, steps):
    """Return the returns of the training episodes."""
    torch.manual_seed(seed)
    envs = gym.make_vec("CartPole-v1", ENVS, "sync", vector_kwargs={"autoreset_mode": "SameStep"})
    actor, critic = mlp(2, 0.01), mlp(1, 1.0)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LR, eps=1e-5, fused=True)

    def act(observations):
        policy = Categorical(logits=actor(observations))
        actions = policy.sample()
        return actions, policy.log_prob(actions), critic(observations)[:, 0]

    def loss(rows):
        observations, actions, old_log_probs, advantages, returns = (each[rows] for each in batch)
        ratio = (Categorical(logits=actor(observations)).log_prob(actions) - old_log_probs).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        surrogate = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        return 0.5 * (critic(observations)[:, 0] - returns).square().mean() - surrogate.mean()

    act = sounder.compile(act)
    learn = sounder.compile(loss, optimizer, max_grad_norm=0.5)

    observations = np.zeros((ROLLOUT + 1, ENVS, 4), np.float32)
    log_probs, values, rewards, ended = np.zeros((4, ROLLOUT + 1, ENVS), np.float32)
    actions, so_far, scores = np.zeros((ROLLOUT, ENVS), np.int64), np.zeros(ENVS), []
    observations[-1], _ = envs.reset(seed=seed)
    for taken in range(0, steps, ENVS * ROLLOUT):
        observations[0] = observations[-1]
        for t in range(ROLLOUT):
            actions[t], log_probs[t], values[t] = (x.numpy() for x in act(torch.from_numpy(observations[t])))
            observations[t + 1], rewards[t], terminated, truncated, info = envs.step(actions[t])
            ended[t], so_far = terminated | truncated, so_far + rewards[t]
            for n in ended[t].nonzero()[0]:
                scores.append(so_far[n])
                so_far[n] = 0
                if not terminated[n]:  # A time limit is not the end of the world.
                    rewards[t, n] += GAMMA * critic(torch.from_numpy(info["final_obs"][n])).item()
        values[-1] = act(torch.from_numpy(observations[-1]))[2].numpy()

        advantages = np.zeros_like(values)
        errors = rewards[:-1] + GAMMA * (1 - ended[:-1]) * values[1:] - values[:-1]
        for t in reversed(range(ROLLOUT)):
            advantages[t] = errors[t] + GAMMA * LAMBDA * (1 - ended[t]) * advantages[t + 1]
        tables = observations, actions, log_probs, advantages, advantages + values
        batch = [torch.from_numpy(each[:ROLLOUT]).flatten(0, 1) for each in tables]

        optimizer.param_groups[0]["lr"] = LR * (1 - taken / steps)
        for _ in range(EPOCHS):
            for rows in torch.randperm(ENVS * ROLLOUT).split(MINIBATCH):
                learn(rows)
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="stop after a few seconds")
    options = parser.parse_args()
    torch.set_num_threads(1)
    scores = train(options.seed, 6_000 if options.quick else 200_000)
    print(f"Mean return of the last 20 episodes: {np.mean(scores[-20:]):.0f}")
