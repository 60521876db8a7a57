"""The names that an algorithm is written with. The built-in algorithms use no others.

docs/new-algorithms.md shows how they fit together.

The names that need compiled kernels are imported on first use, so that an algorithm's settings load quickly.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from sounder._config.schedules import Linear, Progress, Schedule, read_schedule
from sounder._config.schema import choice, flag, inherit, integer, number, positive, setting, several
from sounder._config.tree_search import TreeSearch
from sounder._data.batch import Batch
from sounder._learning.base import Algorithm, Asynchronous, Offline, OffPolicy, QLearning
from sounder._learning.declarations import Spaces, TargetNetwork, Task
from sounder._learning.loss import Loss
from sounder._models.heads import (
    VALUE_OF_A_NAT,
    ActionCritics,
    ActionValues,
    Deterministic,
    Head,
    Heads,
    Parameter,
    Squashed,
    StateCritic,
    Stochastic,
)

if TYPE_CHECKING:
    from sounder._compiler.engines.optimizer import GroupOptions
    from sounder._compiler.tensor import Tensor, cat, stack, where
    from sounder._learning.learner import Learner
    from sounder._learning.steps import Steps

_HOMES = {
    "Learner": "_learning.learner",
    "Steps": "_learning.steps",
    "GroupOptions": "_compiler.engines.optimizer",
    **dict.fromkeys(("Tensor", "cat", "stack", "where"), "_compiler.tensor"),
}

__all__ = [
    "VALUE_OF_A_NAT",
    "ActionCritics",
    "ActionValues",
    "Algorithm",
    "Asynchronous",
    "Batch",
    "Deterministic",
    "GroupOptions",
    "Head",
    "Heads",
    "Learner",
    "Linear",
    "Loss",
    "OffPolicy",
    "Offline",
    "Parameter",
    "Progress",
    "QLearning",
    "Schedule",
    "Spaces",
    "Squashed",
    "StateCritic",
    "Steps",
    "Stochastic",
    "TargetNetwork",
    "Task",
    "Tensor",
    "TreeSearch",
    "cat",
    "choice",
    "flag",
    "inherit",
    "integer",
    "number",
    "positive",
    "read_schedule",
    "setting",
    "several",
    "stack",
    "where",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sounder.learning' has no attribute {name!r}")
    return pkgutil.resolve_name(f"sounder.{_HOMES[name]}:{name}")
