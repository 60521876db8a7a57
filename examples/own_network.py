"""A3C on Pong with a whole network of your own: two convolutions, a linear layer, an LSTMCell, two heads."""

import argparse

import torch
from torch import nn

import sounder

GAME, MEMORY = "PongNoFrameskip-v4", 256


class Network(nn.Module):
    """Sounder gives it 4 × 84 × 84 frames from 0 to 1, and restarts its state with each episode."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(observation_space.shape[0], 16, 8, stride=4),
            nn.ReLU(),
            nn.Conv2d(16, 32, 4, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 9 * 9, 256),
            nn.ReLU(),
        )
        self.lstm = nn.LSTMCell(256, MEMORY)
        self.policy = nn.Linear(MEMORY, action_space.n)
        self.value = nn.Linear(MEMORY, 1)

    def initial_state(self, n):
        return torch.zeros(n, MEMORY), torch.zeros(n, MEMORY)

    def forward(self, frames, state):
        hidden, cell = self.lstm(self.body(frames), state)
        return self.policy(hidden), self.value(hidden), (hidden, cell)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few updates, to see that it runs")
    parser.add_argument("--out", help="the run folder to write")
    arguments = parser.parse_args()
    size = {"steps": 80, "envs": 2, "workers": 1} if arguments.quick else {"steps": "3M", "target": 18}

    algo = sounder.A3C(
        gamma=0.99,
        rollout=16,
        lr=sounder.Linear(7e-4, 0),
        gae_lambda=0.9,
        entropy=0.003,
        normalize_advantages=False,  # Many batches hold no reward, so it would only amplify noise.
        normalize_observations=True,  # Frames are nearly all background, which this takes away.
    )
    run = sounder.train(GAME, algo, model=Network, target_window=20, out=arguments.out, **size)

    # The saved agent holds the compiled graph, so it loads without the class.
    agent = sounder.load(run.path) if run.path else run.agent
    print(f"Trained for {run.steps:,} steps.")
    if not arguments.quick:
        print(sounder.evaluate(agent, GAME, episodes=10))


if __name__ == "__main__":
    main()
