"""The user's encoder or network as values of a graph, in place of a call to it."""

import math
from collections.abc import Callable

import numpy as np
from gymnasium import spaces
from torch import nn

from sounder._compiler.graph import STATISTICS
from sounder._compiler.layout import Layout
from sounder._compiler.operations.movement import join
from sounder._compiler.operations.sources import argument, parameter
from sounder._compiler.tracing.codes import Codebook, Codes
from sounder._compiler.tracing.ranges import Extent
from sounder._compiler.tracing.trace import Trace
from sounder._compiler.tracing.tracer import Tracer
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._compiler.values import Value
from sounder._data.normaliser import LIMIT
from sounder._models.architecture import Architecture
from sounder._models.inputs import Inputs
from sounder._models.modules.own import OwnModule
from sounder._specs.leaf import Leaf

_ORDERS = {
    (nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention): (1, 0),
    nn.Conv1d: (2, 1, 0),
    nn.Conv2d: (2, 3, 1, 0),
}
"""The orders in which the kernels take these layers' weights. Any other gives the same results, after a copy."""


def bind_parameters(tracer: Tracer, parameters: dict[str, nn.Parameter], layout: Layout) -> None:
    for name, tensor in parameters.items():
        order, shape = layout.orders[name], layout.shapes[name]
        stored = tracer.book.codes(parameter(name, math.prod(shape))).reshape([shape[axis] for axis in order])
        tracer.bind(tensor, stored.transpose(np.argsort(order)), writable=False)


def bind_statistics(tracer: Tracer, own: OwnModule) -> None:
    statistics, offset = own.statistics.read(), 0
    codes = tracer.book.codes(argument(STATISTICS, sum(x.size for x in statistics.values())))
    for name, x in statistics.items():
        if own.statistics.is_tensor(name):
            tracer.bind(own.statistics.slots[name].get(), codes[offset:][: x.size].reshape(x.shape), False)
        offset += x.size


def observed_ranges(architecture: Architecture) -> dict[Value, Extent]:
    """Return bounds on each visible leaf that hold whether or not it is normalised."""
    inputs, found = Inputs(architecture.interface, architecture.features, 0), dict[Value, Extent]()
    examples = architecture.own.examples if architecture.own else None
    for leaf in architecture.visible:
        size: np.ndarray = np.array([LIMIT])
        if isinstance(leaf.space, spaces.Box) and not leaf.in_pixels:
            ends = [size, *(np.abs(end.astype(float)).ravel() for end in (leaf.space.low, leaf.space.high))]
            ends += [] if examples is None else list(np.abs(examples[:, leaf.columns]))
            size = np.max(np.broadcast_arrays(*ends), axis=None if leaf.image else 0)
        values = inputs.leaf(leaf), inputs.read(leaf.columns, leaf.in_pixels)
        found |= dict.fromkeys(values, Extent(-size, size))
    return found


def _as_stored(book: Codebook, leaf: Leaf, value: Value) -> Codes:
    """From `Inputs.leaf`, which turns an image's channels last."""
    rows = book.rows(value)
    if leaf.image and not leaf.channels_last:
        return rows.reshape(book.count, -1, leaf.image[0]).swapaxes(1, 2).reshape(rows.shape)
    return rows


class LoweredModule:
    """It has an `OwnModule`'s `add_to`, which leaves a `trace`."""

    def __init__(self, own: OwnModule) -> None:
        self._own = own

    def add_to(self, inputs: Inputs, layout: Layout) -> Value:
        own, leaves = self._own, self._own.architecture.visible
        orders = {
            id(tensor): order
            for part in own.module.modules()
            for kinds, order in _ORDERS.items()
            if isinstance(part, kinds)  # type: ignore[arg-type]
            for tensor in part.parameters(recurse=False)
            if tensor.ndim == len(order)
        }
        for name, tensor in own.parameters.items():
            layout.add(name, tuple(tensor.shape), orders.get(id(tensor)))
        memory = [inputs.recall(own.state_size), inputs.starts] if own.state_size else []

        def run(tracer: Tracer) -> dict[str, Value]:
            book = tracer.book
            with tracer.paused():
                if own.statistics.slots:
                    bind_statistics(tracer, own)
                rows = own.examples(book.count)
                if memory:
                    rows[-2].requires_grad_()
            bind_parameters(tracer, own.parameters, layout)
            codes = [*(_as_stored(book, leaf, inputs.leaf(leaf)) for leaf in leaves), *map(book.rows, memory)]
            results = own.results(*map(tracer.bind, rows, codes))
            values = {name: book.value_of_rows(tracer.result(tensor)) for name, tensor in results.items()}
            first = next(iter(values))  # What is acted on, so that a fault stops the run.
            return values | {first: sum(book.faults, values[first])}

        def trace() -> Trace:
            return Trace(run, [], own.module, own.parameters.values(), observed_ranges(own.architecture))

        self.trace = trace()
        self._require_live_statistics(trace)
        values = dict(self.trace.values)
        if memory:
            inputs.remember(memory[0], values.pop("state"))
        return join(*values.values())

    def _require_live_statistics(self, trace: Callable[[], Trace]) -> None:
        """Those that are no tensors would be constants of the graph, so it must be the same whatever they hold."""
        statistics = self._own.statistics
        for name, numbers in statistics.read().items():
            for other in () if statistics.is_tensor(name) else (numbers == 0, np.abs(numbers) + 10**9):
                statistics.write({name: other})
                try:
                    if trace().values != self.trace.values:
                        raise Unsupported(f"works on its running statistic {name} outside PyTorch")
                finally:
                    statistics.write({name: numbers})
