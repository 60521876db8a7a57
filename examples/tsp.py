"""Learn to build short tours of 20 cities with an attention network, and compare with nearest neighbour."""

import argparse
import json

import numpy as np
import torch
from torch import nn

import sounder
from sounder.tasks import TSP

WIDTH, HEADS = 32, 2


class Attention(nn.Module):
    """Each city attends to those still open, preferring near ones, then scores itself as the next stop."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(8, WIDTH), nn.ReLU())
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.nearness = nn.Parameter(torch.linspace(0, 8, HEADS).view(HEADS, 1, 1))
        self.mix = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.ReLU())
        self.score = nn.Linear(WIDTH, 1)
        self.value = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, cities, state):
        points, visited, current = cities[..., :2], cities[..., 2], cities[..., 3:]
        here, home = (points * current).sum(1, keepdim=True), points[:, :1]
        # Only distances go in, so a tour learnt once holds however the map is turned or shifted.
        waiting = (1 - visited).unsqueeze(2)
        count = waiting.sum(1, keepdim=True).clamp(min=1)
        middle = (points * waiting).sum(1, keepdim=True) / count
        distances = torch.cdist(points, points)
        reach = [(points - place).norm(dim=2, keepdim=True) for place in (here, home, middle)]
        gaps = [(a - b).norm(dim=2, keepdim=True) for a, b in ((here, home), (here, middle), (home, middle))]
        overall = torch.cat([*gaps, count / 20], dim=2).expand(-1, points.shape[1], -1)
        nodes = self.embed(torch.cat([4 * torch.cat([*reach, overall], dim=2) - 1.5, waiting], dim=2))

        query, key, content = self.project(nodes).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        bias = -self.nearness * distances[:, None] - 30 * visited[:, None, None]
        weights = (query @ key.transpose(2, 3) / query.shape[3] ** 0.5 + bias).softmax(3)
        nodes = self.mix(torch.cat([nodes, (weights @ content).transpose(1, 2).flatten(2)], dim=2))

        summary = torch.cat([(nodes * waiting).sum(1) / 10, (nodes * current).sum(1)], dim=1)
        # Sounder applies the environment's action mask to these logits.
        return 10 * self.score(nodes).squeeze(2), self.value(summary), state


def nearest_neighbour(cities, mask):
    distances = np.linalg.norm(cities[:, :2] - cities[cities[:, 3].argmax(), :2], axis=1)
    return np.where(mask, distances, np.inf).argmin()


def mean_length(policy, instances):
    env, total = TSP(), 0.0
    for points in instances:
        (observation, info), done = env.reset(options={"cities": points}), False
        while not done:
            observation, reward, done, _, info = env.step(policy(observation, mask=info["action_mask"]))
            total -= reward
    return total / len(instances)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="stop after a few seconds")
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")
    options = parser.parse_args()

    torch.set_num_threads(1)
    algo = sounder.PPO(
        lr=sounder.Linear(2e-3, 0),
        gamma=1.0,
        gae_lambda=0.9,
        rollout=19,
        minibatch=304,
        epochs=2,
        entropy=0.0,
        normalize_observations=False,
        normalize_rewards=False,
    )
    steps = 2_000 if options.quick else 500_000
    run = sounder.train(
        "sounder/TSP-v0", algo, model=Attention, steps=steps, envs=64, workers=1, seed=options.seed
    )

    instances = np.random.default_rng(2024).random((10 if options.quick else 1_000, 20, 2))
    results = {
        "instances": len(instances),
        "learned": mean_length(run.agent.act, instances),
        "nearest_neighbour": mean_length(nearest_neighbour, instances),
        "steps": run.steps,
        "training_seconds": run.seconds,
        "workers": 1,
    }
    report = (
        "Mean tour of {instances} unseen instances: {learned:.3f}; nearest neighbour: {nearest_neighbour:.3f}"
    )
    print(json.dumps(results) if options.json else report.format(**results))


if __name__ == "__main__":
    main()
