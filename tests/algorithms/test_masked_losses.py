"""A loss of the user's own does not bootstrap from an action that is illegal."""

from dataclasses import dataclass

import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiDiscrete
from toy_envs import Endless
from toy_training import train

from sounder.learning import ActionValues, Heads, QLearning


class Fines(Endless):
    """Each of two steps costs 1. The last option is never legal, and at the end none is."""

    observation_space = Discrete(2)

    def __init__(self, action_space):
        self.action_space = action_space
        options = sum(getattr(action_space, "nvec", [3]))
        self.mask = np.int8(np.arange(options) < options - 1)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {"action_mask": self.mask}

    def step(self, action):
        self.time += 1
        return 1, -1.0, self.time == 2, False, {"action_mask": self.mask * (self.time < 2)}


def mellow(q, steps):
    return (q * 10).logsumexp(1) / 10 - steps.legal.sum(1).log() / 10


@pytest.mark.parametrize(
    ("space", "atoms", "best"),
    [
        (Discrete(3), 1, lambda q, steps: q.max(1).values),
        (Discrete(3), 1, mellow),
        (MultiDiscrete([2, 3]), 1, mellow),
        (Discrete(3), 2, lambda q, steps: q.amax(2)),
    ],
    ids=["a maximum", "a soft one", "of combinations", "of atoms"],
)
def test_a_maximum_of_action_values_is_over_the_legal_ones(space, atoms, best):
    @dataclass(frozen=True, kw_only=True)
    class Mine(QLearning):
        def heads(self, spaces):
            return Heads(ActionValues(atoms=atoms))

        def exploration(self, worker, progress):
            return 1.0

        def loss(self, steps):
            targets = steps.bootstrap(best(steps.target(steps.action_values), steps))
            errors = (steps.chosen(steps.action_values) - targets).square()
            return errors.mean(1) if atoms > 1 else errors

    algo = Mine(gamma=0.9, n_step=1, warmup=64, minibatch=32, tau=0.1, lr=3e-3, normalize_rewards=False)
    agent = train(lambda: Fines(space), algo, 1000).agent
    assert agent.value(0, mask=Fines(space).mask) == pytest.approx(-1.9, abs=0.05)
