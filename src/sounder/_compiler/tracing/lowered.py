"""A graph with the user's code traced into it, and the one place to ask whether it still does what that code does.

This module imports no PyTorch, as a worker has the graph alone.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sounder._compiler.graph import Graph
from sounder._compiler.tracing.watches import SettingWatch
from sounder._shared_values import SharedValue

if TYPE_CHECKING:
    from sounder._compiler.tracing.trace import Trace


@dataclass(frozen=True, eq=False)
class Lowered:
    """The `graph` reads the `shared` values.

    Each of the `traces` has a name for some code, that code, and its `Trace`. They stay in the process that made them.
    A worker gets `watches` instead.
    """

    graph: Graph
    shared: dict[str, SharedValue] = field(default_factory=dict)
    traces: tuple[tuple[str, Any, "Trace"], ...] = ()
    watches: tuple[SettingWatch, ...] = ()

    def check(self) -> str | None:
        """Run every guard before the graph is used, and return the `failure`. A change in a worker raises instead."""
        for watch in self.watches:
            watch.check()
        return self.failure()

    def failure(self) -> str | None:
        """Return why the graph no longer does what the code does, if that is so."""
        for subject, code, trace in self.traces:
            if failure := trace.failure():
                return failure.explain(subject, code)
        return None

    @property
    def misleads(self) -> bool:
        """Whether the graph has turned out wrong in every process, and not only where some Python state changed."""
        return any(trace.is_refuted for _, _, trace in self.traces)

    def for_worker(self) -> "Lowered":
        watches = tuple(watch for _, _, trace in self.traces for watch in trace.guards.watches())
        return dataclasses.replace(self, watches=watches)

    def __reduce__(self) -> tuple[Any, ...]:
        return (type(None), ()) if self.failure() else (Lowered, (self.graph, self.shared, (), self.watches))
