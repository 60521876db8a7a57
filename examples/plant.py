"""From a plant's log to a controller in C: learn offline, estimate, fine-tune within a limit, compare and export.

A dryer earns more when it is hot, and pays for power at a price that drifts. It may be above 80 degrees for only 4 of a
shift's 48 steps, in the mean. The example first writes the CSV file that such a plant would have kept.
"""

import argparse
import csv
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box

import sounder

STEPS_IN_A_SHIFT = 48


class Dryer(gymnasium.Env):
    """A model of the plant. It observes the temperature and the price, and sets the heater."""

    observation_space = Box(np.float32([0, 0]), np.float32([150, 2]))
    action_space = Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature, self.price, self.time = 50.0, self.np_random.uniform(0.6, 1.4), 0
        return np.float32([self.temperature, self.price]), {}

    def step(self, action):
        heater, rng = float(action[0]), self.np_random
        self.temperature += 0.3 * (20 + 100 * heater - self.temperature) + rng.normal(0, 1)
        profit = np.tanh((self.temperature - 20) / 60) * 2.2 - self.price * heater
        self.price = np.clip(self.price + 0.1 * (1 - self.price) + rng.normal(0, 0.1), 0, 2)
        self.time += 1
        observation, is_over = np.float32([self.temperature, self.price]), self.time == STEPS_IN_A_SHIFT
        return observation, profit, False, is_over, {"too_hot": float(self.temperature > 80)}


def thermostat(observation, setpoint=70.0):
    """The rule that runs the plant today."""
    return np.float32([np.clip((setpoint - 20) / 100 + 0.01 * (setpoint - observation[0]), 0, 1)])


def write_log(path, shifts):
    """Each shift has an operator who prefers another setpoint, and whose hand is not steady."""
    plant, rng = Dryer(), np.random.default_rng(0)
    with path.open("w", newline="") as file:
        log = csv.writer(file)
        log.writerow(["shift", "temperature", "price", "heater", "profit"])
        for shift in range(shifts):
            (observation, _), setpoint = plant.reset(seed=shift), rng.uniform(45, 95)
            for _ in range(STEPS_IN_A_SHIFT):
                action = np.clip(thermostat(observation, setpoint) + rng.normal(0, 0.12), 0, 1)
                following, profit, *_ = plant.step(action)
                log.writerow([shift, *observation, *action, profit])
                observation = following


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/plant"), help="where the log and the C file go"
    )
    arguments = parser.parse_args()
    shifts, updates, steps = (20, 200, 600) if arguments.quick else (200, 5_000, 20_000)
    arguments.out.mkdir(parents=True, exist_ok=True)
    write_log(arguments.out / "log.csv", shifts)

    data = sounder.Dataset(
        arguments.out / "log.csv",
        observations=["temperature", "price"],
        actions=["heater"],
        rewards="profit",
        episodes="shift",
        observation_space=Dryer.observation_space,
        action_space=Dryer.action_space,
    )
    offline = sounder.train(data, "iql", steps=updates).agent
    print("From the log alone:", sounder.estimate(offline, data))

    limits = {"too_hot": 4}
    tuned = sounder.train(Dryer, "sac", init=offline, data=data, limits=limits, steps=steps).agent

    players = {"thermostat": thermostat, "offline": offline, "fine-tuned": tuned}
    print(sounder.compare(players, Dryer, limits=limits))
    print("Wrote", tuned.export(arguments.out / "dryer.c"))


if __name__ == "__main__":
    main()
