"""The user's encoder or network as values of a graph, in place of a call to it."""

import functools
import math
from collections.abc import Callable

import numpy as np
from gymnasium import spaces
from torch import nn

from sounder._compiler.graph import STATISTICS
from sounder._compiler.layout import Layout
from sounder._compiler.operations.elementwise import copy, for_each_step
from sounder._compiler.operations.movement import join
from sounder._compiler.operations.sources import argument, parameter
from sounder._compiler.sizes import Size
from sounder._compiler.tracing.codes import Codebook, Codes
from sounder._compiler.tracing.lengths.codebook import ListCodebook, at_lengths
from sounder._compiler.tracing.lengths.generalise import Lengths, for_all_lengths, lengths_to_trace
from sounder._compiler.tracing.ranges import Extent
from sounder._compiler.tracing.trace import Trace
from sounder._compiler.tracing.tracer import Tracer
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._compiler.values import Value
from sounder._data.normaliser import LIMIT
from sounder._models.architecture import Architecture
from sounder._models.inputs import Inputs
from sounder._models.modules.observations import list_values
from sounder._models.modules.own import OwnModule
from sounder._specs.leaf import Leaf
from sounder._specs.lists import MOST_ITEMS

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


def _examples(architecture: Architecture) -> np.ndarray:
    """Return the real observations that are known, if any."""
    own, layout = architecture.own, architecture.interface.observations
    return (
        own.examples if own and own.examples is not None else np.zeros((0, layout.features + layout.pixels))
    )


def _largest_size(leaf: Leaf, examples: np.ndarray) -> np.ndarray:
    if not isinstance(leaf.space, spaces.Box) or leaf.in_pixels:
        return np.array([LIMIT])
    bounds = (np.abs(end.astype(float)).ravel() for end in (leaf.space.low, leaf.space.high))
    ends = np.broadcast_arrays(np.array([LIMIT]), *bounds, np.abs(examples).max(0, initial=0))
    return np.max(ends, axis=None if leaf.image else 0)


def observed_ranges(architecture: Architecture) -> dict[Value, Extent]:
    """Return bounds on each visible leaf that hold whether or not it is normalised."""
    inputs, found = Inputs(architecture.interface, architecture.features, 0), dict[Value, Extent]()
    for leaf in architecture.visible:
        size = _largest_size(leaf, _examples(architecture)[:, leaf.columns])
        values = inputs.leaf(leaf), inputs.read(leaf.columns, leaf.in_pixels)
        found |= dict.fromkeys(values, Extent(-size, size))
    return found


def _list_ranges(architecture: Architecture, lengths: Lengths) -> dict[Value, Extent]:
    """Return bounds on the `list_values` at some lengths, which hold whether or not they are normalised."""
    inputs, found = Inputs(architecture.interface, architecture.features, 0), dict[Value, Extent]()
    examples = _examples(architecture)
    for each in architecture.visible_lists:
        read, sizes = inputs.items(each), []
        for leaf in each.leaves:
            seen = each.slots(examples)[..., leaf.columns]
            sizes.append(_largest_size(leaf, seen.reshape(-1, seen.shape[-1])) + np.zeros(seen.shape[-1]))
        size = np.tile(np.concatenate([np.zeros(0), *sizes]), lengths[each.number])
        bounds = {read.values: Extent(-size, size), read.present: Extent(0, 1)}
        bounds |= dict.fromkeys(read.links, Extent(0, MOST_ITEMS))
        found |= {at_lengths(value, lengths): extent for value, extent in bounds.items()}
    return found


def _as_stored(book: Codebook, leaf: Leaf, value: Value) -> Codes:
    """From `Inputs.leaf`, which turns an image's channels last."""
    rows = book.rows(value)
    if leaf.image and not leaf.channels_last:
        return rows.reshape(book.count, -1, leaf.image[0]).swapaxes(1, 2).reshape(rows.shape)
    return rows


def _as_result(value: Value) -> Value:
    """A join is sliced part by part, and whether a seam lies within a slice might depend on the lengths of lists."""
    return copy(value) if value.operation is join and isinstance(value.width, Size) else for_each_step(value)


class LoweredModule:
    """It has an `OwnModule`'s `add_to`, which leaves a `trace`."""

    def __init__(self, own: OwnModule) -> None:
        self._own = own

    def add_to(self, inputs: Inputs, layout: Layout) -> dict[str, Value]:
        own, architecture = self._own, self._own.architecture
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

        def run(lengths: Lengths, tracer: Tracer) -> dict[str, Value]:
            book = tracer.book
            with tracer.paused():
                if own.statistics.slots:
                    bind_statistics(tracer, own)
                rows = own.examples(book.count, lengths)
                if memory:
                    rows[-2].requires_grad_()
            bind_parameters(tracer, own.parameters, layout)
            codes = [_as_stored(book, leaf, inputs.leaf(leaf)) for leaf in architecture.visible]
            codes += [
                book.rows(at_lengths(x, lengths)) for x in (*list_values(architecture, inputs), *memory)
            ]
            results = own.results(*map(tracer.bind, rows, codes))
            values = {name: book.value_of_rows(tracer.result(tensor)) for name, tensor in results.items()}
            first = next(iter(values))  # What is acted on, so that a fault stops the run.
            return values | {first: sum(book.faults, values[first])}

        def at(lengths: Lengths) -> tuple[Callable[[Tracer], dict[str, Value]], dict[Value, Extent]]:
            ranges = observed_ranges(architecture) | _list_ranges(architecture, lengths)
            return functools.partial(run, lengths), ranges

        lists, widths = [each.number for each in architecture.visible_lists], self._fixed_widths()

        def trace() -> Trace:
            first, ranges = at(lengths_to_trace(lists, widths)[0])
            return Trace(
                first, [], own.module, own.parameters.values(), ranges, ListCodebook if lists else Codebook
            )

        self.trace = trace()
        self._require_live_statistics(trace)
        values = self.trace.values
        if lists:
            values = for_all_lengths(lambda lengths: self.trace.of(*at(lengths)), lists, widths)
        if {name: value.width for name, value in values.items()} != own.widths:
            raise Unsupported("gives results whose shapes change from call to call")
        values = {name: _as_result(value) for name, value in values.items()}
        if memory:
            inputs.remember(memory[0], values["state"])
        return values

    def _fixed_widths(self) -> set[int]:
        """Return the sizes of axes that have nothing to do with the length of a list."""
        architecture = self._own.architecture
        leaves = [
            *architecture.visible,
            *(leaf for each in architecture.visible_lists for leaf in each.leaves),
        ]
        shapes = [x.shape for x in self._own.parameters.values()]
        return {size for shape in shapes for size in shape} | {
            x.columns.stop - x.columns.start for x in leaves
        }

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
