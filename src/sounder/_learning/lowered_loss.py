"""The user's `extra_loss` as one more output of the network's graph."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sounder._agent import lowering
from sounder._agent.runner import Runner
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.graph import Graph
from sounder._compiler.modes import one_thread
from sounder._compiler.objective import Objective
from sounder._compiler.operations.elementwise import detach, where
from sounder._compiler.operations.rows import load
from sounder._compiler.operations.sources import constant
from sounder._compiler.torch_internals import storage_of, tensors_in
from sounder._compiler.tracing.codes import ANY, samples_of
from sounder._compiler.tracing.lowered import Lowered
from sounder._compiler.tracing.trace import Trace
from sounder._compiler.tracing.tracer import Tracer
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._compiler.values import Value
from sounder._data.batch import Batch
from sounder._learning.loss_context import LossContext, extra_term, one_number
from sounder._learning.objectives import EXTRA_LOSS, LOGGED
from sounder._models.modules.lowering import bind_parameters, bind_statistics, observed_ranges
from sounder._models.network import Network
from sounder._models.torch_module import module_on

_SUBJECT = "extra_loss"
_NOTHING = Objective((0 * load("valid", of_bytes=True),), "all")


@one_thread()
def with_extra_loss(network: Network, extra_loss: Callable[[Any], Any]) -> Network:
    """Return the network for a learner. If the loss cannot be lowered, it has a `refusal`."""
    if network.refusal:
        return network
    before = network.lowered or Lowered(network.graph)
    ours, theirs = lowering.example_runners(network)
    try:
        trace = _trace(extra_loss, ours, {name for _, _, earlier in before.traces for name in earlier.kept})
        graph = dataclasses.replace(before.graph, outputs=before.graph.outputs | trace.values)
        traces = (*before.traces, (_SUBJECT, extra_loss, trace))
        extended = dataclasses.replace(network, lowered=Lowered(graph, before.shared | trace.shared, traces))
        _compare(extra_loss, Runner(extended, ours.engine.weights, ours.scaling), theirs)
    except Unsupported as failure:
        return dataclasses.replace(network, refusal=failure.explain(_SUBJECT, extra_loss))
    return extended


class _TracedContext(LossContext):
    """What is not a tensor cannot be followed."""

    @property
    def batch(self) -> Any:
        raise Unsupported("reads context.batch")

    @property
    def index(self) -> Any:
        raise Unsupported("reads context.index")

    @functools.cached_property
    def observations(self) -> Any:
        if self._architecture.visible_lists:
            raise Unsupported("reads context.observations, which has lists")
        return super().observations


def _trace(extra_loss: Callable[[Any], Any], runner: Runner, kept: set[str]) -> Trace:
    """`kept` names the attributes in which the network's `forward` leaves tensors."""
    network = runner.network
    module = module_on(network, runner.engine.weights)

    @functools.cache
    def example(count: int) -> Batch:
        return lowering.example_batch(network, 1, count)

    @functools.cache
    def numbers(value: Value, count: int) -> np.ndarray:
        found = np.zeros((count, value.width), np.float32)
        arguments = Arguments({**arrays[count], "found": found}, count)
        runner.engine.forward((("found", value),), arguments, np.arange(count))
        return found

    left = {
        storage_of(x): name
        for part in module.modules()
        for name in kept & vars(part).keys()
        for x in tensors_in(vars(part)[name])
        if not isinstance(x, torch.nn.Parameter)
    }
    arrays = {count: runner.arguments(example(count)).arrays for count in (2, 3)}

    def run(tracer: Tracer) -> dict[str, Value]:
        book, logged = tracer.book, {}

        def tensor(value: Value) -> Tensor:
            with tracer.paused():
                found = torch.tensor(numbers(value, book.count), requires_grad=book.may_learn(value)).clone()
            if network.state:  # Sequences hold steps that are not valid. No NaN may come back from those.
                value = where(load("valid", of_bytes=True), value, detach(value))
            return tracer.bind(found, book.rows(value))

        def mean(number: Any) -> Value:
            codes = tracer.result(number) if isinstance(number, Tensor) else book.of_numbers(float(number))
            if codes.size != 1 or samples_of(codes).item() != ANY:
                raise Unsupported("gives a number that is not a mean or a sum over the batch")
            return book.value(codes)

        def log(name: str, number: Any) -> None:
            if LOGGED + name in logged:
                raise Unsupported(f"logs {name} twice")
            logged[LOGGED + name] = mean(number)

        bind_parameters(tracer, module.named, runner.graph.layout)
        if module.own and network.statistics:
            with tracer.paused():
                bind_statistics(tracer, module.own)
        batch = example(book.count)
        result = extra_loss(_TracedContext(runner, tensor, module.public, batch, batch.rows[0], log))
        if stale := tracer.read & left.keys():
            raise Unsupported(f"reads {left[stale.pop()]}, which forward leaves on the module")
        if result is None:
            return logged
        loss = mean(one_number(result))
        if (
            book.faults
        ):  # A gradient that is not finite has the update tried on PyTorch, which raises the error.
            loss = loss * sum(book.faults, constant(1))
        return {EXTRA_LOSS: loss} | logged

    return Trace(
        run, [extra_loss], module.public, module.named.values(), observed_ranges(network.architecture)
    )


@one_thread()
def compare_losses(extra_loss: Callable[[Any], Any], ours: Runner, theirs: Runner, batch: Batch) -> None:
    """Raise `Unsupported` unless the lowered loss has the number and the gradient of the user's."""
    if EXTRA_LOSS not in ours.graph.outputs:
        return

    def measure(runner: Runner) -> lowering.Measured:
        if runner is ours:
            objective = _alone(ours.graph)
        else:
            extra = extra_term(extra_loss, theirs, theirs.arguments(batch), batch, None)
            objective = dataclasses.replace(_NOTHING, extra=extra)
        runner.engine.differentiate(objective, runner.arguments(batch), batch.rows[0], 1, sums := np.zeros(2))
        return lowering.Measured(sums[1:] / batch.envs, runner.engine.gradient.copy())

    lowering.require_agreement(measure, ours, theirs)


@functools.lru_cache(2)
def _alone(graph: Graph) -> Objective:
    return dataclasses.replace(_NOTHING, terms=(*_NOTHING.terms, graph.outputs[EXTRA_LOSS]))


def _compare(extra_loss: Callable[[Any], Any], ours: Runner, theirs: Runner) -> None:
    for count in lowering.BATCH_SIZES[1:]:
        try:
            compare_losses(extra_loss, ours, theirs, lowering.example_batch(ours.network, 1, count))
        except Exception as error:
            raise Unsupported(f"fails on a batch of {count}: {error!r:.200}") from error
