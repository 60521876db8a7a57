"""Learn to build short tours of 20 cities with an attention network, and try it on 50 as well."""

import argparse
import json

import torch
from torch import nn

import sounder
from sounder.tasks import Salesman

WIDTH, HEADS, LAYERS = 32, 2, 3
SETTINGS = {
    # Instances never repeat and cost nothing, so each step is used once. A rollout is one tour.
    "algo": sounder.PPO(
        lr=sounder.Linear(3e-3, 0),
        entropy=sounder.Linear(2e-3, 0),
        gamma=1.0,
        gae_lambda=0.7,
        value_weight=5.0,
        rollout=19,
        minibatch=608,
        epochs=1,
        normalize_observations=False,
        normalize_rewards=False,
    ),
    "envs": 256,
}


class Layer(nn.Module):
    """Each city attends to the others, and also sees their mean."""

    def __init__(self):
        super().__init__()
        self.query, self.context = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.mix, self.output = nn.Linear(2 * WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, cities, bias, shares):
        query, content = (x.unflatten(2, (HEADS, -1)).transpose(1, 2) for x in (self.query(cities), cities))
        weights = (query @ content.mT / query.shape[3] ** 0.5 + bias).softmax(3)
        heard = (weights @ content).transpose(1, 2).flatten(2)
        hidden = self.mix(torch.cat([cities, heard], 2)) + self.context(shares[:, None] @ cities)
        return cities + self.output(hidden.relu())


class Attention(nn.Module):
    """It scores each open city as the next stop, and values the rest of the tour."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(12, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.register_buffer("nearness", torch.linspace(3, 12, HEADS).view(HEADS, 1, 1))
        self.head = nn.Linear(WIDTH, 2, bias=False)
        self.value = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, 1))
        nn.init.normal_(self.head.weight, std=0.01)

    def forward(self, observation):
        # The open cities are padded to [batch, size, 4]. Nothing below lets an absent one reach a result.
        cities, present = observation["cities"]
        count = present.sum(1, keepdim=True).clamp(min=1)
        shares = present / count

        def mean(x):
            return (x * shares).sum(1, keepdim=True)

        # A map that is enlarged or mirrored has the same best tour, so the network sees neither change.
        scale = mean(cities[..., 2] + cities[..., 3]) + 1e-3
        ahead, left, from_here, from_home = (x / scale for x in cities.unbind(2))
        left = torch.where(mean(left) < 0, -left, left)

        squares = sum((x[:, :, None] - x[:, None]) ** 2 for x in (ahead, left))
        distances = squares.sqrt() + 3 * torch.eye(present.shape[1]) + 99 * ~present[:, None]

        # Good tours go round the middle, so each city is told its distance from there, and its bearing.
        middle_x, middle_y = mean(ahead), mean(left)
        x, y = ahead - middle_x, left - middle_y
        radius = (x * x + y * y + 1e-4).sqrt()
        unit = 2 * radius * (middle_x**2 + middle_y**2 + 1e-4).sqrt()
        features = [
            *(ahead, left, from_here, from_home, ahead / (3 * from_here + 3e-3)),
            *(radius, (x * middle_x + y * middle_y) / unit, (x * middle_y - y * middle_x) / unit),
            2 * distances.amin(2).clamp(max=0.6),
            from_here - from_here.masked_fill(~present, 99).amin(1, keepdim=True).clamp(max=2),
            *(each.expand_as(ahead) for each in (observation["home"] / scale, count.log() / 4)),
        ]
        cities = self.embed(4 * torch.stack(features, 2) - 1)
        for layer in self.layers:
            cities = layer(cities, -self.nearness * distances[:, None], shares)

        # It starts out near two known rules: go to the nearest city, and a tour grows as the root of its stops.
        scores, worth = self.head(cities).unbind(2)
        value = self.value((shares[:, None] @ cities)[:, 0]) + 0.3 * count * mean(worth) - 0.8 * count.sqrt()
        return 10 * (scores - from_here), scale * value


def nearest_neighbour(observation, mask):
    return observation["cities"][:, 2].argmin()


def mean_length(player, cities, instances):
    settings = {"env_kwargs": {"cities": cities}, "episodes": instances, "seed": 1_000_000}
    return -sounder.evaluate(player, Salesman, **settings).mean


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60, help="how long to train")
    parser.add_argument("--quick", action="store_true", help="stop after a few seconds")
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")
    options = parser.parse_args()

    budget = {"steps": 5_000} if options.quick else {"seconds": options.seconds}
    run = sounder.train("sounder/TSP-v1", model=Attention, seed=options.seed, **SETTINGS, **budget)

    instances = 10 if options.quick else 1_000
    results = {
        "instances": instances,
        "learned": mean_length(run.agent, 20, instances),
        "nearest_neighbour": mean_length(nearest_neighbour, 20, instances),
        "learned_50": mean_length(run.agent, 50, instances),
        "nearest_neighbour_50": mean_length(nearest_neighbour, 50, instances),
        "steps": run.steps,
        "training_seconds": run.seconds,
    }
    report = (
        "Mean tour of {instances} unseen instances: {learned:.3f}; nearest neighbour: {nearest_neighbour:.3f}\n"
        "With 50 cities: {learned_50:.3f}; nearest neighbour: {nearest_neighbour_50:.3f}"
    )
    print(json.dumps(results) if options.json else report.format(**results))


if __name__ == "__main__":
    main()
