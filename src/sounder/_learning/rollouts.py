"""A fresh rollout as a source of minibatches."""

import math

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.batch import FIELD, Batch, as_table
from sounder._learning.objectives import Tables


def rollout_tables(runner: Runner, batch: Batch, vectors: dict[str, np.ndarray]) -> Tables:
    """Return the tables of a batch, with its declared fields and the algorithm's `vectors`."""
    arguments = runner.arguments(batch)
    if vectors or batch.fields:
        assert isinstance(arguments.arrays, dict)
        arguments.arrays.update(vectors | {FIELD + name: as_table(x) for name, x in batch.fields.items()})
    return Tables(arguments, batch)


def sequences(batch: Batch, minibatch: int) -> tuple[np.ndarray, int]:
    """Return the first rows and the length of the pieces that a batch is shuffled in.

    Without memory they are single valid steps. With it they are whole rollouts, or else the shortest equal
    parts of one that fill a minibatch.
    """
    if not batch.states.size:
        return np.flatnonzero(batch.valid[:-1]), 1
    length = next(n for n in range(min(minibatch, batch.steps), batch.steps + 1) if batch.steps % n == 0)
    return batch.rows[:-1:length].ravel(), length


def minibatch_count(rows: np.ndarray, length: int, minibatch: int) -> int:
    return max(1, min(len(rows), math.ceil(len(rows) * length / minibatch)))


def edges(rows: np.ndarray, parts: int) -> np.ndarray:
    """Return where to cut `rows` into near-equal parts, both ends included."""
    return np.arange(parts + 1) * len(rows) // parts if parts > 1 else np.array([0, len(rows)])
