"""A3C on CartPole in plain PyTorch. Sounder supplies the shared optimizer, the workers' seeds and the compiler."""

import argparse
import copy

import gymnasium as gym
import torch
import torch.multiprocessing as mp
from torch import nn

import sounder
from sounder.optim import SharedAdam, seed_worker

GAMMA, ROLLOUT, WORKERS = 0.99, 64, 2


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
        self.value = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1), nn.Flatten(-2))


def work(rank, seed, steps, shared, optimizer):
    torch.set_num_threads(1)
    env, local = gym.make("CartPole-v1"), copy.deepcopy(shared)
    observation, _ = env.reset(seed=seed_worker(seed, rank))
    lr, taken = optimizer.defaults["lr"], 0

    def loss(inputs, actions, returns):
        advantages = returns - local.value(inputs)
        log_probabilities = local.policy(inputs).log_softmax(1).gather(1, actions)[:, 0]
        return (advantages.square() - log_probabilities * advantages.detach()).sum()

    learn = sounder.compile(loss, optimizer, max_grad_norm=5.0)  # It pushes the gradient of what was pulled.
    act = sounder.compile(lambda x: local.policy(x).softmax(0).multinomial(1))
    while taken < steps:
        optimizer.pull(local)
        observations, actions, rewards = [torch.from_numpy(observation)], [], []
        for _ in range(ROLLOUT):
            actions.append(act(observations[-1]))
            observation, reward, terminated, truncated, _ = env.step(actions[-1].item())
            observations.append(torch.from_numpy(observation))
            rewards.append(reward * (1 - GAMMA))  # Values then lie between 0 and 1.
            if terminated or truncated:
                observation, _ = env.reset()
                break
        taken += len(rewards)

        # A time limit is not the end of the world.
        returns = [0.0 if terminated else local.value(observations[-1][None]).item()]
        for reward in reversed(rewards):
            returns.append(reward + GAMMA * returns[-1])
        learn(torch.stack(observations[:-1]), torch.stack(actions), torch.tensor(returns[:0:-1]))
        if rank == 0:  # The learning rate is shared too.
            optimizer.param_groups[0]["lr"] = lr * max(0.0, 1 - taken / steps)


def greedy_return(model, seed):
    env, total, done = gym.make("CartPole-v1"), 0.0, False
    observation, _ = env.reset(seed=seed)
    while not done:
        action = model.policy(torch.tensor(observation)).argmax().item()
        observation, reward, terminated, truncated, _ = env.step(action)
        total, done = total + reward, terminated or truncated
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="stop after a few seconds")
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    model = ActorCritic()
    optimizer = SharedAdam(model.parameters(), lr=3e-3)
    steps = 1_000 if options.quick else 60_000
    mp.spawn(work, (options.seed, steps, model, optimizer), WORKERS)
    print(
        f"Mean return of 10 greedy episodes: {sum(greedy_return(model, seed) for seed in range(10)) / 10:.0f}"
    )


if __name__ == "__main__":
    main()
