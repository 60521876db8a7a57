"""Swinging up a pendulum with a motor that is too weak to lift it."""

import math

import numpy as np
from gymnasium import spaces

from sounder._compiled_env import CompiledEnv

_SECONDS, _TORQUE, _SPIN = 0.05, 2.0, 8.0
_BOUNDS = np.array([1, 1, _SPIN], np.float32)


class Pendulum(CompiledEnv):
    """The same task as Gymnasium's `Pendulum-v1`, with the same episodes from the same seed.

    - Observation: the cosine and sine of the angle from upright, and the spin.
    - Action: the torque.
    - Reward: minus the squares of the angle, the spin and the torque, weighted 1, 0.1 and 0.001.
    """

    observation_space = spaces.Box(-_BOUNDS, _BOUNDS)
    action_space = spaces.Box(-_TORQUE, _TORQUE, (1,))
    max_steps = 200

    gravity: float = 10.0
    mass: float = 1.0
    length: float = 1.0

    angle: float
    spin: float

    def start(self, rng: np.random.Generator) -> None:
        self.angle, self.spin = rng.uniform(-math.pi, math.pi), rng.uniform(-1.0, 1.0)

    def advance(self, action: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
        torque = min(max(action[0], -_TORQUE), _TORQUE)
        off_upright = (self.angle + math.pi) % math.tau - math.pi
        cost = off_upright**2 + 0.1 * self.spin**2 + 0.001 * torque**2

        weight = self.mass * self.gravity * self.length / 2 * math.sin(self.angle)
        inertia = self.mass * self.length**2 / 3
        self.spin = min(max(self.spin + _SECONDS * (weight + torque) / inertia, -_SPIN), _SPIN)
        self.angle += _SECONDS * self.spin
        return -cost, False

    def observe(self, out: np.ndarray) -> None:
        out[0], out[1], out[2] = math.cos(self.angle), math.sin(self.angle), self.spin
