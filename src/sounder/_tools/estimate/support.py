"""Where a log shows what the player's action would lead to.

Each choice has its options, and each direction of the continuous actions is cut into bins. A network learns how often
the log takes each at an observation. It supports an action whose every option or bin is taken there now and then.
"""

import math
from typing import NamedTuple

import numpy as np

from sounder._compiler.objective import Objective
from sounder._compiler.operations.rows import load
from sounder._compiler.tensor import Tensor, cat
from sounder._tools.estimate.perceptron import Perceptron, updates_for
from sounder._tools.estimate.transitions import Transitions

_BINS, _NARROWEST_BIN, _MOST_COMBINATIONS = 24, 0.01, 256
_SELDOM, _SELDOM_OF_CHANCE = 0.01, 0.2
"""An option is as good as untried below the first share of steps, and also below that multiple of an even share."""
_UPDATES, _AT_ONCE = 2000, 2**14
_OUTERMOST, _BEYOND = 0.02, 0.1
"""The edge of a log is so many deviations beyond where all but this share of its episodes stay."""
_MOST_AT_THE_EDGE = 0.01
"""It moves further out if it would hold more than this share of the steps, as with short episodes or many sensors."""


class Support(NamedTuple):
    """Each array has a flag for each row."""

    supported: np.ndarray
    unheard_of: np.ndarray
    """The log takes no such action anywhere."""
    at_the_edge: np.ndarray
    """The observation is among the log's most extreme, so little is known of what lies beyond it."""
    alike: int
    """The number of steps at which the log acts like the player, in that respect in which it does so least."""


class _Axis(NamedTuple):
    """The log's option or bin in each row, and the player's. Bins within `reach` of each other count as alike."""

    taken: np.ndarray
    chosen: np.ndarray
    size: int
    reach: int = 0

    def near(self, rows: np.ndarray) -> np.ndarray:
        return np.abs(np.arange(self.size) - self.chosen[rows, None]) <= self.reach


def support_of(log: Transitions, rng: np.random.Generator) -> Support:
    axes = [*_choices(log), *_directions(log)]
    edges = np.cumsum([0, *(axis.size for axis in axes)])
    network = Perceptron(log.observations.shape[1], int(edges[-1]))
    logits, taken = network("observations"), Tensor(load("taken", len(axes)))
    log_shares = [logits[:, edges[n] : edges[n + 1]].log_softmax(1) for n in range(len(axes))]
    loss = -cat([x.gather(1, taken[:, n : n + 1]) for n, x in enumerate(log_shares)], 1).sum(1)
    tables = {"observations": log.observations}
    labels = np.column_stack([axis.taken for axis in axes]).astype(np.float32)
    updates = updates_for(len(log.steps), _UPDATES)
    network.fit(Objective((loss.value,), "all"), tables | {"taken": labels}, log.steps, rng, updates)

    supported, heard_of = np.ones((2, len(labels)), bool)
    occurs = [np.bincount(axis.taken[log.steps], minlength=axis.size) > 0 for axis in axes]
    every = cat(log_shares, 1).exp()
    for rows in np.array_split(np.arange(len(labels)), 1 + len(labels) // _AT_ONCE):
        shares = np.split(network.compute(every, tables, rows), edges[1:-1], axis=1)
        for axis, own, occurring in zip(axes, shares, occurs, strict=True):
            near = axis.near(rows) & occurring
            heard_of[rows] &= near.any(1)
            supported[rows] &= (own * near).sum(1) >= min(_SELDOM, _SELDOM_OF_CHANCE / axis.size)
    alike = min(np.count_nonzero(np.abs(x.taken - x.chosen)[log.steps] <= x.reach) for x in axes)
    return Support(supported, ~heard_of, _at_the_edge(log), int(alike))


def _choices(log: Transitions) -> list[_Axis]:
    """Return one axis for all the choices together or, if they have too many combinations, one for each."""
    sizes = log.layout.sizes.tolist()
    taken, chosen = (actions[:, : len(sizes)].astype(int).T for actions in (log.taken, log.chosen))
    if sizes and math.prod(sizes) <= _MOST_COMBINATIONS:
        joint = (np.ravel_multi_index(tuple(each), sizes) for each in (taken, chosen))
        return [_Axis(np.asarray(next(joint)), np.asarray(next(joint)), math.prod(sizes))]
    return list(map(_Axis, taken, chosen, sizes))


def _directions(log: Transitions) -> list[_Axis]:
    """Principal axes are added to the actions' own, for a log that has only ever moved some of them together."""
    taken, chosen = (actions[:, len(log.layout.sizes) :] for actions in (log.taken, log.chosen))
    if taken.shape[1] > 1:
        principal = np.linalg.eigh(np.cov(taken[log.steps].T, ddof=0)).eigenvectors
        taken, chosen = (np.hstack([each, each @ principal]) for each in (taken, chosen))
    low, high = taken[log.steps].min(0), taken[log.steps].max(0)
    width = np.maximum((high - low) / (_BINS - 1), _NARROWEST_BIN)
    taken, chosen = (
        np.rint((each - low) / width).clip(-2, _BINS + 1).astype(int).T for each in (taken, chosen)
    )
    return [_Axis(one.clip(0, _BINS - 1), other, _BINS, 1) for one, other in zip(taken, chosen, strict=True)]


def _at_the_edge(log: Transitions) -> np.ndarray:
    firsts, seen = np.flatnonzero(np.diff(log.blocks, prepend=-1)), log.observations[log.steps]
    low = np.quantile(np.minimum.reduceat(seen, firsts), _OUTERMOST, axis=0)
    high = np.quantile(np.maximum.reduceat(seen, firsts), 1 - _OUTERMOST, axis=0)
    beyond = np.maximum(low - log.observations, log.observations - high).max(1)
    return beyond > max(_BEYOND, np.quantile(beyond[log.steps], 1 - _MOST_AT_THE_EDGE))
