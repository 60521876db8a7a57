"""Running the actor's and the critic's halves of an epoch on two threads, for as long as that is faster."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sounder._kernels.epoch import GONE, MEETING_SHAPE
from sounder._schemes.governor import Governor

Work = Callable[[np.ndarray], None]
"""Runs the epoch kernel with the given meeting place."""


class Pair:
    """The threads spin when they meet, which is slow if other work wants their cores."""

    def __init__(self) -> None:
        self._partner, self._governor = ThreadPoolExecutor(1, "sounder-critic"), Governor()

    def run(self, whole: Work, actor: Work, critic: Work, steps: int) -> None:
        meeting = np.zeros(MEETING_SHAPE)

        def paired() -> None:
            try:
                partner = self._partner.submit(critic, meeting)
                actor(meeting)
                partner.result()
            finally:
                meeting[0, 0] = GONE  # In case an interrupt came before this thread's half began.

        self._governor.run(lambda: whole(meeting), paired, steps)
