"""From an algorithm's loss, and the user's `extra_loss`, to what an engine minimises."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sounder._agent.runner import COEFFICIENTS, Runner
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.graph import Graph
from sounder._compiler.objective import TARGET, Objective
from sounder._compiler.operations.batch import SHARE
from sounder._compiler.operations.elementwise import add
from sounder._compiler.operations.sources import argument
from sounder._compiler.order import reachable
from sounder._compiler.tensor import Tensor
from sounder._compiler.values import Value
from sounder._data.batch import Batch
from sounder._learning import loss as stock
from sounder._learning.declarations import ANCHOR
from sounder._learning.steps import Steps, one_column
from sounder.errors import ConfigError

EXTRA_LOSS, LOGGED = "extra_loss", "logged/"
"""The outputs of a graph that `extra_loss` was lowered into: what it returns, and the prefix of what it logs."""
_MOST_LOSSES = 100
_FLOATS = float, np.floating

LossFunction = Callable[..., Any]
"""From `Steps` and keywords to a tensor, or to a tensor for each group of parameters that it trains."""


class Tables(NamedTuple):
    """Where a loss finds its steps: in a rollout's `batch`, or else in minibatches drawn with `n_step` returns."""

    arguments: Arguments
    batch: Batch | None
    n_step: int = 0


class BuiltLoss(NamedTuple):
    """An objective, and the name of each of its reports."""

    objective: Objective
    names: tuple[str, ...]

    def new_sums(self) -> np.ndarray:
        return np.zeros(2 + len(self.names))

    def means(self, sums: np.ndarray) -> dict[str, float]:
        """Return the mean of each report, from an engine's sums."""
        count, _, *totals = sums.tolist()
        return {name: total / count for name, total in zip(self.names, totals, strict=True)} if count else {}


def as_function(loss: LossFunction, keywords: dict[str, Any]) -> tuple[LossFunction, dict[str, Any]]:
    """Return a `Loss` as a function with keywords, so that one graph serves whatever its weights are."""
    if type(loss) is stock.Loss and not keywords:
        return stock.stock_loss, stock.keywords(loss)
    if not callable(loss):
        raise ConfigError(f"A loss must be a sounder.Loss or a function of the steps, not {loss!r:.80}.")
    return loss, keywords


def _with_lowered_extra(built: BuiltLoss, graph: Graph) -> BuiltLoss:
    objective, outputs = built.objective, graph.outputs
    logged = {name.removeprefix(LOGGED): x for name, x in outputs.items() if name.startswith(LOGGED)}
    terms = (*objective.terms, outputs[EXTRA_LOSS]) if EXTRA_LOSS in outputs else objective.terms
    objective = dataclasses.replace(objective, terms=terms, reports=(*objective.reports, *logged.values()))
    return BuiltLoss(objective, (*built.names, *logged))


class Objectives:
    """Builds the graph of each loss once. `log` gets what an `extra_loss` on PyTorch logs, and over how many steps."""

    def __init__(
        self,
        runner: Runner,
        extra_loss: Callable[[Any], Any] | None,
        log: Callable[[str, float, int], None],
        fields: Mapping[str, int] = {},
    ) -> None:
        self._runner, self._extra_loss, self._log, self._fields = runner, extra_loss, log, fields
        self._by_function: dict[Any, BuiltLoss] = {}
        self._by_graph: dict[Any, BuiltLoss] = {}
        """A function that is made anew for each update is called again, and then found here."""
        self._latest: tuple[Any, BuiltLoss] | None = None

    def of(
        self,
        loss: LossFunction,
        keywords: dict[str, Any],
        tables: Tables,
        trains: bool = True,
        logs: bool = True,
    ) -> BuiltLoss:
        """Return the loss's objective, which holds until the next is asked for.

        Keywords that are floats reach the loss as tensors. Each value of any other kind gets a graph of its own.
        """
        if type(loss) is not stock.Loss or keywords or self._extra_loss:
            self._latest = None
            return self._find(loss, keywords, tables, trains, logs)
        key = (
            self._runner.graph,
            loss,
            tables.n_step,
            trains,
        )  # Small updates repeat one `Loss` many times over.
        if not self._latest or self._latest[0] != key:
            self._latest = key, self._find(loss, keywords, tables, trains, logs)
        return self._latest[1]

    def _find(
        self, loss: LossFunction, keywords: dict[str, Any], tables: Tables, trains: bool, logs: bool
    ) -> BuiltLoss:
        runner, (loss, keywords) = self._runner, as_function(loss, keywords)
        live = {name: x for name, x in keywords.items() if isinstance(x, _FLOATS)}
        if len(live) > len(COEFFICIENTS):
            raise ConfigError(f"A loss takes at most {len(COEFFICIENTS)} numbers, not {len(live)}.")
        runner.coefficients[: len(live)] = list(live.values())
        form = tuple((keywords | dict.fromkeys(live, float)).items())
        key = runner.graph, loss, form, tables.n_step, trains
        try:
            built = self._by_function.get(key)
        except TypeError as error:
            raise ConfigError(
                f"A loss and its keywords must be hashable ({error}). Declare arrays as fields."
            ) from None
        if built is None:
            if len(self._by_function) > _MOST_LOSSES:
                self._by_function.clear()
            numbers = {
                name: Tensor(argument(slot, 1), ()) for name, slot in zip(live, COEFFICIENTS, strict=False)
            }
            built = self._by_function[key] = self._build(loss, keywords | numbers, tables, trains)
        if self._extra_loss is None or runner.is_compiled:
            return built
        from sounder._learning.loss_context import extra_term

        extra = extra_term(
            self._extra_loss, runner, tables.arguments, tables.batch, self._log if logs else None
        )
        return built._replace(objective=dataclasses.replace(built.objective, extra=extra))

    def _build(self, loss: LossFunction, keywords: dict[str, Any], tables: Tables, trains: bool) -> BuiltLoss:
        graph = self._runner.graph
        steps = Steps(self._runner.network.architecture, graph, self._fields, tables.n_step)
        terms, group, owners = _terms(loss(steps, **keywords), graph)
        terms += steps._implied_terms
        key = graph, terms, group, owners, tuple(steps._reports.items()), trains
        if key not in self._by_graph:
            if len(self._by_graph) >= _MOST_LOSSES:
                raise ConfigError(
                    f"The loss has had {_MOST_LOSSES} forms, each of which is compiled. Make it a method, and pass a "
                    "number that changes as a keyword, as in learner.step(batch, self.loss, weight=0.5)."
                )
            objective = Objective(
                terms, group if trains else None, tuple(steps._reports.values()), owners=owners
            )
            self._by_graph[key] = _with_lowered_extra(BuiltLoss(objective, tuple(steps._reports)), graph)
        _require_tables(self._by_graph[key].objective, tables)
        return self._by_graph[key]


def _terms(result: Any, graph: Graph) -> tuple[tuple[Value, ...], str, tuple[str, ...]]:
    """Return the terms of what a loss gave, the group that is stepped, and the group that each term trains."""
    by_group = result if isinstance(result, Mapping) else {"all": result}
    if not by_group or not all(isinstance(term, Tensor) for term in by_group.values()):
        raise ConfigError(f"A loss must return a tensor, or a dict of them by group, not {result!r:.80}.")
    for group in by_group:
        graph.group(group)  # It refuses an unknown one.
    terms = tuple(one_column(term, "A loss") for term in by_group.values())
    if len(terms) > 1:
        return terms, "all", tuple(by_group)
    # The two sides of a sum are worked on side by side, if they have no parameter in common.
    return terms[0].inputs if terms[0].operation is add else terms, next(iter(by_group)), ()


def _require_tables(objective: Objective, tables: Tables) -> None:
    values = reachable([*objective.terms, *filter(None, objective.reports)])
    names = {value.settings[0] for value in values if value.operation is argument}
    missing = sorted(names - {SHARE, *tables.arguments.arrays})
    for copy in {TARGET, ANCHOR}.intersection(missing):
        raise ConfigError(
            f"The loss asks the {copy} network, and the algorithm's {copy}_network() declares none."
        )
    if missing and tables.batch is None:
        raise ConfigError(f"A loss reads a rollout's {missing[0]}, and replayed steps have none.")
    if missing:
        raise ConfigError(
            f"A loss reads {missing[0]}, which only replayed steps have. Subclass OffPolicy, and use learner.replay."
        )
