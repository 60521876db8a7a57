"""MuJoCo's runners under a speed limit, as Safety-Gymnasium defines it."""

import gymnasium

SPEEDS = {"Hopper-v5": 0.7402, "HalfCheetah-v5": 3.2096}
LIMITS = {"cost": 25}


class SpeedLimit(gymnasium.Wrapper):
    """A step costs 1 if the forward speed is above the limit."""

    def __init__(self, name):
        super().__init__(gymnasium.make(name, disable_env_checker=True))
        self._speed = SPEEDS[name]

    def step(self, action):
        *result, info = self.env.step(action)
        info["cost"] = float(info["x_velocity"] > self._speed)
        return *result, info
