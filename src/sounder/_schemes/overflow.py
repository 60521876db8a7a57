"""How a worker says that a list has outgrown the run's batches."""

from typing import NamedTuple

from sounder._specs.lists import Outgrown


class Overflow(NamedTuple):
    """A worker's answer in place of a rollout. The scheme raises `outgrown`, and the trainer starts another.

    `moment` orders the overflows of workers that step together, as one worker with all environments would meet them.
    """

    moment: tuple[int, bool]
    outgrown: Outgrown
