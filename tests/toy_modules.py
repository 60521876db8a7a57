"""Small modules of a user's, and ways to run them on both engines."""

import functools

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import nn

from sounder import Model
from sounder._agent.lowering import example_batch, lowered_network
from sounder._agent.runner import Runner
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.objective import Objective
from sounder._compiler.operations.reductions import add_up
from sounder._compiler.operations.rows import load
from sounder._models.architecture import architecture_for
from sounder._specs import structure
from sounder._specs.interface import Interface


class Small(nn.Module):
    """A whole network, the same every time, whose subclasses change how it `reads` an observation."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(observation_space.shape[0], 8)
        self.policy, self.value = nn.Linear(8, int(action_space.n)), nn.Linear(8, 1)

    def forward(self, x):
        features = self.read(x)
        return self.policy(features), self.value(features)

    def read(self, x):
        return self.body(x).tanh()


def lowered_encoder(function, space):
    """Its input is shifted by a parameter of zeros, which so gets the input's gradient."""

    class Encoder(nn.Module):
        def __init__(self, space):
            super().__init__()
            self.shift = nn.Parameter(torch.zeros(space.shape))

        def forward(self, x):
            return function(x + self.shift)

    interface = Interface(*map(structure.describe, (space, Discrete(2))))
    return lowered_network(architecture_for(interface, Model(encoder=Encoder, hidden=())))


@functools.lru_cache(1)
def _runners(network):
    weights, found = network.initial_weights(0), []
    for compiled in (True, False):
        runner = Runner(network, weights, network.new_scaling(normalise=False), compiled)
        encoded = runner.graph.outputs["encoded"]
        found.append((runner, Objective((add_up(encoded * load("slopes", encoded.width)),), "all")))
    return found


def both_engines(network, rows):
    """The encoder's results and a gradient of them: compiled, and then on PyTorch."""
    batch, results = example_batch(network, 1, len(rows)), []
    batch.features[0] = rows
    for runner, objective in _runners(network):
        encoded = runner.graph.outputs["encoded"]
        slopes = np.random.default_rng(0).standard_normal((len(rows), encoded.width), np.float32)
        tables = {"found": np.zeros_like(slopes), "slopes": slopes}
        arguments = Arguments({**runner.arguments(batch).arrays, **tables}, len(rows))
        runner.engine.forward((("found", encoded),), arguments, batch.rows[0])
        runner.engine.differentiate(objective, arguments, batch.rows[0], 1, np.zeros(2))
        results.append((tables["found"], runner.engine.gradient.copy()))
    return results
