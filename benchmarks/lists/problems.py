"""Maximum independent sets as an environment, and the usual rules for those and for job shops."""

import gymnasium
import numpy as np
from gymnasium import spaces

import sounder

_WORK_REMAINING = 2
"""That column of a job's row in `sounder/JobShop-v0`."""


class IndependentSet(gymnasium.Env):
    """Choose as many nodes of a random graph as possible, no two of them neighbours.

    `nodes` is a number, or the fewest and the most. Each pair is linked by chance, so that a node has `degree`
    neighbours in the mean. Choosing a node earns 1, and removes it and its neighbours. The observation is the graph
    that remains, with each edge in both directions. Every node's only feature is 1.
    """

    observation_space = spaces.Graph(spaces.Box(0, 1, (1,)), None)
    action_space = sounder.Pick()

    def __init__(self, nodes=(10, 20), degree=4.5):
        self._fewest, self._most = (nodes, nodes) if isinstance(nodes, int) else nodes
        self._degree = degree

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(self._fewest, self._most + 1)
        upper = np.triu(self.np_random.random((count, count)) < self._degree / (count - 1), 1)
        self._linked = upper | upper.T
        return self._observation(), {}

    def step(self, action):
        kept = ~self._linked[action]
        kept[action] = False
        self._linked = self._linked[kept][:, kept]
        return self._observation(), 1.0, not len(self._linked), False, {}

    def _observation(self):
        return spaces.GraphInstance(
            np.ones((len(self._linked), 1), np.float32), None, np.argwhere(self._linked)
        )


def minimum_degree(graph, mask=None):
    """Choose the node with the fewest neighbours in the graph that remains."""
    return np.bincount(graph.edge_links[:, 0], minlength=len(graph.nodes)).argmin()


def most_work_remaining(observation, mask):
    """Start the waiting job that has the most work left."""
    return np.where(mask, observation["jobs"][:, _WORK_REMAINING], -1).argmax()
