"""The user's encoder or network as values of a graph, in place of a call to it."""

import math

import numpy as np
from torch import nn

from sounder._envs.observations import Leaf
from sounder._networks.inputs import Inputs
from sounder._networks.layout import Layout
from sounder._networks.lowering.codes import Codebook, Codes
from sounder._networks.lowering.trace import Trace
from sounder._networks.lowering.tracer import Tracer
from sounder._networks.modules.own import OwnModule
from sounder._networks.operations.movement import join
from sounder._networks.operations.sources import parameter
from sounder._networks.values import Value

_ORDERS = {
    (nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention): (1, 0),
    nn.Conv1d: (2, 1, 0),
    nn.Conv2d: (2, 3, 1, 0),
}
"""As the kernels take these layers' weights. Any other order gives the same results, after a copy."""


def bind_parameters(tracer: Tracer, parameters: dict[str, nn.Parameter], layout: Layout) -> None:
    for name, tensor in parameters.items():
        order, shape = layout.orders[name], layout.shapes[name]
        stored = tracer.book.codes(parameter(name, math.prod(shape))).reshape([shape[axis] for axis in order])
        tracer.bind(tensor, stored.transpose(np.argsort(order)), writable=False)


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
                rows = own.examples(book.count)
                if memory:
                    rows[-2].requires_grad_()
            bind_parameters(tracer, own.parameters, layout)
            codes = [*(_as_stored(book, leaf, inputs.leaf(leaf)) for leaf in leaves), *map(book.rows, memory)]
            results = own.results(*map(tracer.bind, rows, codes))
            return {name: book.value_of_rows(tracer.result(tensor)) for name, tensor in results.items()}

        self.trace = Trace(run, [], own.module, own.parameters.values())
        values = dict(self.trace.values)
        if memory:
            inputs.remember(memory[0], values.pop("state"))
        return join(*values.values())
