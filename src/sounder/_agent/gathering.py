"""Teaching the running statistics of the user's module, between updates, from collected observations."""

from collections.abc import Callable

import numpy as np

from sounder._agent.policy import Policy
from sounder._data.batch import Batch

_FEWEST_ROWS, _ROWS_IN_A_CALL, _MOST_CALLS = 8, 32, 16
"""A moving average takes a step with each call, and a variance needs several rows."""


def gatherer(policy: Policy) -> Callable[[Batch, int], None]:
    """Return a function that brings the statistics in the live policy's scaling up to date.

    It takes a batch, and the number of steps that this is all of or a sample of.
    """
    return _Gatherer(policy).add if policy.network.statistics else lambda batch, steps: None


class _Gatherer:
    """Holds the one copy of the module that is in training mode. All others are given its statistics."""

    def __init__(self, policy: Policy) -> None:
        from sounder._models.torch_module import module_on

        self._policy, self._waiting = policy, list[list[np.ndarray]]()
        self._steps = 0
        self._module = module_on(policy.network, policy.weights)
        self._module.public  # noqa: B018  It asks for the code, if only the graph is at hand.

    def add(self, batch: Batch, steps: int) -> None:
        self._waiting.append(self._rows(batch))
        self._steps += steps
        if (count := sum(len(rows[0]) for rows in self._waiting)) < _FEWEST_ROWS:
            return
        rows, self._waiting = [np.concatenate(parts) for parts in zip(*self._waiting, strict=True)], []
        # A sample is repeated, so that a moving average keeps up with the steps that it stands for.
        size, self._steps = max(count, min(self._steps, _ROWS_IN_A_CALL * _MOST_CALLS)), 0
        calls, own = min(max(1, size // _ROWS_IN_A_CALL), _MOST_CALLS), self._module.own
        assert own is not None
        self._module.refresh()
        # Each call gets rows from all over the rollout, so that the last one leaves no bias.
        order = np.resize(np.random.default_rng(count).permutation(count), size)
        learnt = own.gather([[x[picks] for x in rows] for picks in np.array_split(order, calls)])
        self._policy.scaling.block["statistics"][:] = np.concatenate([x.ravel() for x in learnt.values()])

    def _rows(self, batch: Batch) -> list[np.ndarray]:
        """Return the valid steps as the module takes them."""
        scaling, valid, own = self._policy.scaling, batch.valid[:-1], self._module.own
        features, limit, rows = batch.features.shape[2], scaling.limit[0], []
        for leaf in self._policy.architecture.visible:
            table, first = (batch.pixels, features) if leaf.in_pixels else (batch.features, 0)
            mean, scale = (x[first:][leaf.columns] for x in (scaling.mean, scaling.scale))
            rows.append(((table[:-1, :, leaf.columns][valid] - mean) * scale).clip(-limit, limit))
        if own and own.state_size:
            rows += [batch.states[:-1, :, : own.state_size][valid], batch.starts[:-1][valid][:, None]]
        return rows
