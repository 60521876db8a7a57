"""Adam, RMSprop and SGD on the flat vector."""

from typing import NamedTuple, Protocol

import numpy as np

from sounder._compiler.graph import Graph
from sounder._kernels.descent import NO_DESCENT, RULES, Descent, descend
from sounder._workers.block import Fields


def optimizer_fields(size: int, writers: int = 1) -> Fields:
    """The weights and all that an optimizer keeps. In shared memory, several processes can step them."""
    return dict.fromkeys(("weights", "first", "second"), ((size,), np.float32)) | {
        "counts": ((writers,), np.int64)
    }


class Rule(NamedTuple):
    name: str
    epsilon: float
    max_norm: float
    weight_decay: float = 0.0


class Lag(NamedTuple):
    """The weights of a `target` network follow each step by the share `tau`. The policy takes one step in `delay`."""

    target: np.ndarray = NO_DESCENT.target
    tau: float = 0.0
    delay: int = 1


NO_LAG = Lag()


class Applies(Protocol):
    def apply(self, gradient: np.ndarray, group: str, rate: float) -> None: ...


class Optimizer:
    """Clips, refuses a non-finite gradient, and steps one group. See `Descent` for `slot` and `totals`."""

    def __init__(
        self,
        graph: Graph,
        arrays: dict[str, np.ndarray],
        rule: Rule,
        totals: np.ndarray,
        slot: int = 0,
        lag: Lag = NO_LAG,
    ) -> None:
        weights, first, second, counts = (arrays[name] for name in ("weights", "first", "second", "counts"))
        numbers = float(rule.epsilon), float(rule.max_norm), float(rule.weight_decay)
        self.descent = Descent(
            RULES.index(rule.name), *numbers, weights, first, second, counts, slot, totals, *lag
        )
        delayed = set(graph.groups["policy"]) if lag.delay > 1 else set()
        self.ranges = {
            group: np.vstack(
                [
                    np.insert(graph.layout.ranges(part), 2, period, axis=1)
                    for part, period in ((set(names) - delayed, 1), (set(names) & delayed, lag.delay))
                ]
            )
            for group, names in graph.groups.items()
        }

    def apply(self, gradient: np.ndarray, group: str, rate: float) -> None:
        descend.unchecked(self.descent, gradient, self.ranges[group], rate)
