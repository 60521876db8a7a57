"""What an engine minimises."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sounder._networks.values import Value


@dataclass(frozen=True, eq=False)
class Objective:
    """The mean, over the steps that the table calls "valid", of the sum of the `terms`: one column each.

    Its gradient is with respect to one `group` of parameters, if any, and to the `inputs`, for which it is written
    to the tables of their names. Terms with no parameter in common are worked on side by side.

    An engine adds up the valid steps, their loss, and then each of the `reports` that is not None.
    """

    terms: tuple[Value, ...]
    group: str | None
    reports: tuple[Value | None, ...] = ()
    inputs: dict[str, Value] = field(default_factory=dict)
    extra: Callable[[Any, Any], Any] | None = None
    """One more term, which only PyTorch can run. It takes the steps' `Evaluation` and rows, and gives a mean."""
