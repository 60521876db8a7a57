"""Teaching the running statistics of the user's module, between updates, from collected observations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sounder._agent.policy import Policy
from sounder._data.batch import Batch

_FEWEST_ROWS, _ROWS_IN_A_CALL, _MOST_CALLS = 8, 32, 16
"""A moving average takes a step with each call, and a variance needs several rows."""


def gatherer(policy: Policy) -> Callable[[Batch, int], None]:
    """Return a function that brings the statistics in the live policy's scaling up to date.

    It takes a batch, and the number of steps that this is all of or a sample of. It refuses a list that is too
    short for the module.
    """
    network = policy.network
    learn = _Gatherer(policy).add if network.statistics else None

    def gather(batch: Batch, steps: int) -> None:
        if network.short_faults:
            network.require_items(batch.features[:-1][batch.valid[:-1]])
        if learn:
            learn(batch, steps)

    return gather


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
        learnt = own.gather(
            self._arguments(*(x[picks] for x in rows)) for picks in np.array_split(order, calls)
        )
        self._policy.scaling.block["statistics"][:] = np.concatenate([x.ravel() for x in learnt.values()])

    def _rows(self, batch: Batch) -> list[np.ndarray]:
        """Return the valid steps: their features and then pixels, and the module's memory."""
        valid, own = batch.valid[:-1], self._module.own
        rows = [np.concatenate([batch.features[:-1][valid], batch.pixels[:-1][valid]], axis=1)]
        if own and own.state_size:
            rows += [batch.states[:-1, :, : own.state_size][valid], batch.starts[:-1][valid][:, None]]
        return rows

    def _arguments(self, observed: np.ndarray, *memory: np.ndarray) -> list[Any]:
        """Return some of those rows as the module takes them."""
        import torch

        from sounder._models.modules.observations import observed_rows

        scaling, limit = self._policy.scaling, self._policy.scaling.limit[0]
        scaled = ((observed - scaling.mean) * scaling.scale).clip(-limit, limit)
        rows = observed_rows(self._policy.architecture, observed, scaled)
        return rows + [torch.from_numpy(x).float() for x in memory]
