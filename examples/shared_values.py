"""The learner calibrates a sensor: three numbers that every actor's environment and encoder read live.

A point must be steered to the origin, and its position sensor has an unknown bias on each axis. The shared
value is the estimate of that bias. The encoder subtracts it from each reading. The environment's brake uses
it too, and holds the point once the corrected reading is near zero, so a wrong estimate parks the point in
the wrong place. Each reward is minus the true distance, from which the learner works the bias out.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import sounder

BIAS = np.array([0.8, -0.5, 0.3])
estimate = sounder.SharedValue("bias", np.zeros(3, np.float32))


class Parking(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(-0.3, 0.3, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.t = self.np_random.uniform(-1, 1, 3), 0
        return self.position + BIAS, {}

    def step(self, action):
        reward, self.t = -np.linalg.norm(self.position), self.t + 1
        if np.linalg.norm(self.position + BIAS - estimate.get()) > 0.15:
            self.position = self.position + action
        return self.position + BIAS, reward, False, self.t == 20, {}


class Corrected(nn.Module):
    def __init__(self, observation_space):
        super().__init__()

    def forward(self, readings):
        return readings - torch.tensor(estimate.get())


def calibrate(update):
    """A gradient step on the gap between the distances that the estimate implies and the true ones."""
    offsets = update.batch.observations.reshape(-1, 3) - estimate.get()
    distances = np.linalg.norm(offsets, axis=1, keepdims=True)
    errors = distances + update.batch.rewards.reshape(-1, 1)
    estimate.set(estimate.get() + 0.5 * (errors * offsets / (distances + 1e-6)).mean(0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run in one process")
    quick = parser.parse_args().quick

    run = sounder.train(
        Parking,
        sounder.IMPALA(lr=sounder.Linear(3e-3), gamma=0.9, rollout=20),
        model=sounder.Model(encoder=Corrected),
        shared=[estimate],
        on_update=calibrate,
        steps=20_000 if quick else 200_000,
        envs=16,
        workers=1 if quick else 2,
    )

    print(f"True bias {BIAS}, estimate {estimate.get().round(2)} after {estimate.version} updates.")
    print(f"With the estimate: {sounder.evaluate(run.agent, Parking, episodes=20)}")
    estimate.set(np.zeros(3))
    print(f"Without it:        {sounder.evaluate(run.agent, Parking, episodes=20)}")


if __name__ == "__main__":
    main()
