"""`on_update`, and the `Update` that it is given."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from sounder._agent.agent import Agent
from sounder._config.measure import ENV_CHANGES, EVALUATED, INFO, INFO_COUNT, Measure
from sounder._data.batch import Batch
from sounder._data.experience import Experience
from sounder._specs.structure import Malformed
from sounder._specs.values import one_number
from sounder._training.lineup import Lineup
from sounder._training.monitor import Monitor
from sounder.errors import ConfigError, SounderError

_RESERVED = (*EVALUATED, INFO, INFO_COUNT, ENV_CHANGES, "pace/", "policy/")
"""How the columns begin that Sounder writes in some rows only."""


class Update:
    """What `on_update` is given. `metrics`, `batch` and `agent` are copies, made when first read.

    Read them inside the hook; those that have been read may be kept.
    """

    def __init__(self, steps: int, hook: "Hook") -> None:
        self.steps = steps
        self._hook: Hook | None = hook
        self._stopped = False

    @cached_property
    def batch(self) -> Experience:
        return Experience(self._live().batches[0])

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """A row like those of `run.metrics`, covering the time since the last of those."""
        return self._live().row()

    @cached_property
    def agent(self) -> Agent:
        return self._live().lineup.agent()

    @cached_property
    def agents(self) -> dict[Any, Agent]:
        """In a game, as `run.agents`."""
        return self._live().lineup.agents()

    def log(self, name: str, value: float) -> None:
        """Add a column to the metrics. A row has the mean of what was logged since the last."""
        self._live().log(name, value)

    def stop(self) -> None:
        """End the run when the hook returns."""
        self._stopped = True

    def _live(self) -> "Hook":
        if self._hook is None:
            raise SounderError(
                "This update is over. Read its metrics, batch and agent inside on_update, and keep those."
            )
        return self._hook


class Hook:
    batches: Sequence[Batch]

    def __init__(
        self, function: Callable[[Update], object], lineup: Lineup, monitor: Monitor, measure: Measure
    ) -> None:
        self._function, self.lineup, self._monitor, self._measure = function, lineup, monitor, measure
        self._columns: set[str] = set()
        self._measured = False

    def call(self, batches: Sequence[Batch], scores: dict[str, Any]) -> tuple[bool, bool]:
        """Whether it stopped the run, and whether it needs a row now.

        It does if it logged the run's measure after a pause, since that number is about these very weights.
        """
        self.batches, self._scores = batches, scores
        measured_before, self._measured = self._measured, False
        update = Update(self.lineup.steps, self)
        try:
            with self._monitor.stages.watching(update.steps):
                self._function(update)
        finally:
            update._hook = None
        return update._stopped, self._measured and not measured_before

    def row(self) -> dict[str, Any]:
        return self._monitor.row(self.batches, self._scores)

    def log(self, name: str, value: Any) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"update.log takes a column's name and then a number, not {name!r:.80} first.")
        if name not in self._columns:
            if name.startswith(_RESERVED) or name in self.row():
                raise ConfigError(
                    f"The column {name!r} is not the hook's to write. Log it under another name."
                )
            self._columns.add(name)
        try:
            self.lineup.metrics.log(name, float(one_number(f"the value of {name!r}", value)))
        except Malformed as error:
            raise ConfigError(f"Cannot log: {error}.") from None
        self._measured |= name == self._measure.column
