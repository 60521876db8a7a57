"""From an algorithm's `Loss`, and the user's `extra_loss`, to what an engine minimises."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from sounder._agent.runner import Runner
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.graph import Graph
from sounder._compiler.objective import Objective, Shortcut
from sounder._compiler.operations.rows import load
from sounder._compiler.values import Value
from sounder._data.batch import Batch
from sounder._models.loss import Loss
from sounder._models.losses import COEFFICIENTS, Losses

EXTRA_LOSS, LOGGED = "extra_loss", "logged/"
"""The outputs of a graph that `extra_loss` was lowered into: what it returns, and the prefix of what it logs."""


def _heads(runner: Runner) -> tuple[Value, ...]:
    """Return the outputs of the network that `Losses` reads."""
    outputs = runner.graph.outputs
    return tuple(outputs[name] for name in ("outputs", "values", "action_values") if name in outputs)


def losses_of(runner: Runner) -> Losses:
    return Losses(runner.network.architecture, *_heads(runner))


def with_lowered_extra(objective: Objective, graph: Graph, log: Callable[..., None]) -> Objective:
    terms = [value for name, value in graph.outputs.items() if name == EXTRA_LOSS]
    logged = tuple(
        (value, functools.partial(log, name.removeprefix(LOGGED)))
        for name, value in graph.outputs.items()
        if name.startswith(LOGGED)
    )
    return dataclasses.replace(objective, terms=(*objective.terms, *terms), logged=logged)


class Objectives:
    """`log(name, value, weight=1)` receives what `extra_loss` logs."""

    def __init__(
        self, runner: Runner, extra_loss: Callable[[Any], Any] | None, log: Callable[..., None]
    ) -> None:
        self._runner, self._extra_loss, self._log = runner, extra_loss, log
        self._made: dict[Any, Objective] = {}
        self._tables: weakref.WeakKeyDictionary[Batch, Arguments] = weakref.WeakKeyDictionary()
        self._loss: Loss | None = None

    def of(self, loss: Loss, batch: Batch) -> Objective:
        """It holds until the next is asked for."""
        terms = bool(loss.kl), bool(loss.entropy), bool(loss.saturation)
        return self._find(loss, batch, Losses.objective, loss.policy, *terms)

    def surrogate(self, entropy: float, batch: Batch, group: str | None) -> Objective:
        return self._find(Loss("ratio", entropy=entropy), batch, Losses.surrogate, group)

    def _find(self, loss: Loss, batch: Batch, make: Callable[..., Objective], *form: Any) -> Objective:
        if loss is not self._loss:
            self._loss, self._runner.coefficients[:] = loss, [vars(loss)[name] for name in COEFFICIENTS]
        runner = self._runner
        if (objective := self._made.get(key := (runner.graph, *form))) is None:
            objective = with_lowered_extra(make(losses_of(runner), *form), runner.graph, self._log)
            self._made[key] = objective
        if runner.is_compiled:
            return objective
        if runner.device == "cpu" and (self._extra_loss or not runner.graph.compiles):
            objective = dataclasses.replace(objective, shortcut=self._shortcut(batch, make, form))
        if self._extra_loss is None:
            return objective
        from sounder._algorithms.loss_context import extra_term

        extra = extra_term(self._extra_loss, runner, losses_of(runner), batch, self._log)
        return dataclasses.replace(objective, extra=extra)

    def _shortcut(self, batch: Batch, make: Callable[..., Objective], form: tuple[Any, ...]) -> Shortcut:
        """The loss has more operations than a small network, and none of them is the user's."""
        runner = self._runner
        values = _heads(runner)
        tables = {f"head {n}": load(f"head {n}", value.width) for n, value in enumerate(values)}
        if form not in self._made:
            whole = make(Losses(runner.network.architecture, *tables.values()), *form)
            self._made[form] = dataclasses.replace(whole, group=None, inputs=tables)
        if batch not in self._tables:
            own = {name: np.zeros((batch.rows.size, x.width), np.float32) for name, x in tables.items()}
            self._tables[batch] = Arguments({**runner.arguments(batch).arrays, **own}, batch.envs)
        objective, arguments = self._made[form], self._tables[batch]

        def differentiate(rows: np.ndarray, arrays: list[np.ndarray], sums: np.ndarray) -> list[np.ndarray]:
            for name, array in zip(tables, arrays, strict=True):
                arguments.arrays[name][rows] = array
            # It writes each gradient over its value.
            runner.scorer.differentiate(objective, arguments, rows, 1, sums)
            return [arguments.arrays[name][rows] for name in tables]

        return Shortcut(values, differentiate)
