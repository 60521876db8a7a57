"""What an engine minimises."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sounder._compiler.graph import Graph
from sounder._compiler.values import Value

TARGET = "target"
"""The argument that holds the weights of a target network, laid out as the weights are."""


@dataclass(frozen=True, eq=False)
class Objective:
    """The mean, over the steps that the table calls "valid", of the sum of the `terms`: one column each.

    A term may be one number for the whole minibatch, such as a function of means over it.
    Its gradient is with respect to one `group` of parameters, if any, and to the `inputs`, for which it is written
    to the tables of their names. Terms with no parameter in common are worked on side by side.

    An engine adds up the valid steps, their loss, and then each of the `reports` that is not None.
    """

    terms: tuple[Value, ...]
    group: str | None
    reports: tuple[Value | None, ...] = ()
    inputs: dict[str, Value] = field(default_factory=dict)
    extra: Callable[[Any, Any], Any] | None = None
    """One more term, which only PyTorch can run. It takes the steps' `TensorPass` and rows, and gives a mean."""
    owners: tuple[str | tuple[str, ...], ...] = ()
    """For each term, the group or groups that it trains. A term that names none trains all of `group`."""

    def trained_by(self, term: int, graph: Graph) -> tuple[str, ...] | None:
        """Return the parameters that the term at this place trains, or None if it names no group."""
        owners = self.owners[term] if term < len(self.owners) else ()
        if not owners:
            return None
        named = {
            name for group in ([owners] if isinstance(owners, str) else owners) for name in graph.group(group)
        }
        return tuple(name for name in graph.group(self.group) if name in named)
