"""Adam, RMSprop and SGD on the flat vector, for both paths."""

from typing import Protocol

import numpy as np

from sounder._kernels import records
from sounder._kernels.descent import descend
from sounder._workers.block import Fields

_RULES = {"adam": records.ADAM, "rmsprop": records.RMSPROP, "sgd": records.SGD}


def optimizer_fields(size: int, writers: int = 1) -> Fields:
    """The weights and all that an optimizer keeps. In shared memory, several processes can step them."""
    return dict.fromkeys(("weights", "first", "second"), ((size,), np.float32)) | {
        "counts": ((writers,), np.int64)
    }


class Applies(Protocol):
    def apply(self, gradient: np.ndarray, rate: float) -> None: ...


class Optimizer:
    """Clips, refuses a non-finite gradient, and steps. See `records.Descent` for `slot` and `totals`."""

    def __init__(
        self,
        arrays: dict[str, np.ndarray],
        rule: str,
        epsilon: float,
        max_norm: float,
        totals: np.ndarray,
        slot: int = 0,
    ) -> None:
        weights, first, second, counts = (arrays[name] for name in ("weights", "first", "second", "counts"))
        self.descent = records.Descent(
            _RULES[rule], epsilon, max_norm, weights, first, second, counts, slot, totals
        )

    def apply(self, gradient: np.ndarray, rate: float) -> None:
        descend(self.descent, gradient, rate)
