"""The runs in fixtures/format-1, which the first release trained for 256 steps each."""

import numpy as np
from gymnasium.spaces import Box, Dict
from torch import nn
from toy_envs import Match, Walk

import sounder


def encoder(space):
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.GELU())


class Recurrent(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.cell, self.policy, self.value = nn.GRUCell(3, 4), nn.Linear(4, 2), nn.Linear(4, 1)

    def initial_state(self, n):
        return self.policy.weight.new_ones(n, 4)

    def forward(self, observation, state):
        state = self.cell(observation, state)
        return self.policy(state), self.value(state), state


def mixed():
    images = {"board": Box(-1, 1, (5, 6, 2)), "view": Box(0, 255, (2, 6, 5), np.uint8)}
    return Match(Dict(images | {"speed": Box(-1, 1, (2,))}), Box(-2, 4, (2,)))


def steered():
    return Match(action_space=Box(-2, 4, (2,)))


CASES = {
    "gru": (steered, sounder.TRPO(rollout=8), sounder.Model(hidden=(6,), memory="gru", memory_size=3)),
    "mixed": (
        mixed,
        sounder.A2C(rollout=8),
        sounder.Model(hidden=(6,), memory="lstm", memory_size=3, feedback=True),
    ),
    "q": (Walk, sounder.NStepQ(rollout=8, target_interval=100), sounder.Model(hidden=(6,))),
    "encoder": (steered, sounder.PPO(rollout=8), sounder.Model(hidden=(6,), encoder=encoder)),
    "network": (steered, sounder.IMPALA(rollout=8), Recurrent),
}


def observations(env):
    env.observation_space.seed(0)
    return [env.observation_space.sample() for _ in range(4)]
