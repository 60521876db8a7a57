"""Balancing a pole on a cart (Barto, Sutton and Anderson 1983)."""

import math

import numpy as np
from gymnasium import spaces

from sounder._compiled_env import CompiledEnv

_SECONDS, _TRACK, _LEAN = 0.02, 2.4, math.radians(12)
_BOUNDS = np.array([2 * _TRACK, np.inf, 2 * _LEAN, np.inf], np.float32)


class CartPole(CompiledEnv):
    """The same task as Gymnasium's `CartPole-v1`, with the same episodes from the same seed.

    - Observation: the cart's position and speed, and the pole's angle and spin.
    - Action: 0 pushes left, and 1 right.
    - Reward: 1 for each step, until the pole leans by 12 degrees or the cart leaves the track.
    """

    observation_space = spaces.Box(-_BOUNDS, _BOUNDS)
    action_space = spaces.Discrete(2)
    max_steps = 500

    gravity: float = 9.8
    force: float = 10.0
    cart_mass: float = 1.0
    pole_mass: float = 0.1
    half_length: float = 0.5

    position: float
    speed: float
    angle: float
    spin: float

    def start(self, rng: np.random.Generator) -> None:
        self.position, self.speed = rng.uniform(-0.05, 0.05), rng.uniform(-0.05, 0.05)
        self.angle, self.spin = rng.uniform(-0.05, 0.05), rng.uniform(-0.05, 0.05)

    def advance(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        sine, cosine = math.sin(self.angle), math.cos(self.angle)
        share = 1 / (self.cart_mass + self.pole_mass)
        lever = self.pole_mass * self.half_length * share
        drive = self.force * (2 * action - 1) * share + lever * self.spin**2 * sine
        turning = (self.gravity * sine - drive * cosine) / (4 / 3 * self.half_length - lever * cosine**2)

        self.position += _SECONDS * self.speed
        self.speed += _SECONDS * (drive - lever * turning * cosine)
        self.angle += _SECONDS * self.spin
        self.spin += _SECONDS * turning
        return 1.0, abs(self.position) > _TRACK or abs(self.angle) > _LEAN

    def observe(self, out: np.ndarray) -> None:
        out[0], out[1], out[2], out[3] = self.position, self.speed, self.angle, self.spin
