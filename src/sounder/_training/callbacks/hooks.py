"""`on_update`, and the `Update` that it is given."""

from functools import cached_property
from typing import Any

from sounder._agent.agent import Agent
from sounder._config.measure import ENV_CHANGES, EVALUATED, INFO_COUNT, MULTIPLIER, OF_EPISODES
from sounder._data.experience import Experience
from sounder._envs.compiled.constants import require_as_in_workers
from sounder._specs.structure import Malformed
from sounder._specs.values import one_number
from sounder._training.trainer import Callback, Trainer
from sounder.errors import ConfigError, SounderError

_RESERVED = (*EVALUATED, *OF_EPISODES, INFO_COUNT, MULTIPLIER, ENV_CHANGES, "pace/", "policy/")
"""How the columns begin that Sounder writes in some rows only."""


class Update:
    """The argument of an `on_update` hook. See docs/shared-values.md.

    Its `metrics`, `batch` and `agent` are copies, made when they are first read. Read them inside the hook. Those that
    have been read may be kept.
    """

    def __init__(self, steps: int, hooks: "Hooks") -> None:
        self.steps = steps
        """The steps that the run has taken."""
        self.algo = hooks._plan.config.algorithm
        """The settings that made this update. Under "auto" they tell the candidates apart."""
        self._hooks: Hooks | None = hooks
        self._stopped = False

    @cached_property
    def batch(self) -> Experience:
        """The rollout of this update, as `[time, env, ...]` arrays in the environment's own terms."""
        return Experience(self._live()._trainer.batches[0])

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """A row like those of `run.metrics`, covering the time since the last of those."""
        return self._live().row()

    @cached_property
    def agent(self) -> Agent:
        """The agent as it is after this update."""
        return self._live()._trainer.policies.agent()

    @cached_property
    def agents(self) -> dict[Any, Agent]:
        """A game's agents that learn, as in `run.agents`."""
        return self._live()._trainer.policies.agents()

    def log(self, name: str, value: float) -> None:
        """Add a column to the metrics. A row has the mean of what was logged since the last."""
        self._live().log(name, value)

    def stop(self) -> None:
        """End the run when the hooks have returned."""
        self._stopped = True

    def _live(self) -> "Hooks":
        if self._hooks is None:
            raise SounderError(
                "This update is over. Read its metrics, batch and agent inside on_update, and keep those."
            )
        return self._hooks


class Hooks(Callback):
    """Calls the user's functions in their order, all with the same `Update`."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._measure = trainer.plan.measure
        self._measured = False

    def on_update(self) -> None:
        trainer = self._trainer
        measured_before, self._measured = self._measured, False
        update = Update(self._log.spent.steps, self)
        try:
            with self._log.env_changes.watching(trainer.steps):
                for function in self._plan.config.on_update:
                    function(update)
        finally:
            update._hooks = None
        if not trainer.pool.in_process:
            require_as_in_workers(self._plan.source)
        if update._stopped:
            trainer.stop_reason = "stopped"
        # The run's measure, when it is logged after a pause, is about these very weights.
        trainer.row_wanted |= self._measured and not measured_before

    def row(self) -> dict[str, Any]:
        return self._log.row(self._trainer.batches, self._trainer.scores)

    def log(self, name: str, value: Any) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"update.log takes a column's name and then a number, not {name!r:.80} first.")
        if name not in self._log.logged_by_hooks:
            if name.startswith(_RESERVED) or name in self.row():
                raise ConfigError(
                    f"The column {name!r} is not the hook's to write. Log it under another name."
                )
            self._log.logged_by_hooks.add(name)
        try:
            self._trainer.policies.metrics.log(name, float(one_number(f"the value of {name!r}", value)))
        except Malformed as error:
            raise ConfigError(f"Cannot log: {error}.") from None
        self._measured |= name == self._measure.column
