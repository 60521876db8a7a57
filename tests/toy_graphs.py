"""Random graphs, with tables and weights for them."""

import numpy as np
import torch

from sounder._compiler.engines.pytorch.evaluation import TensorPass
from sounder._compiler.graph import Graph
from sounder._compiler.layout import Layout
from sounder._compiler.operations.batch import batch_max, batch_mean
from sounder._compiler.operations.convolution import Window, convolution
from sounder._compiler.operations.elementwise import Elementwise, relu, tanh, where
from sounder._compiler.operations.lists import indices, item_count, items, padded
from sounder._compiler.operations.movement import columns, join, put, take, transpose
from sounder._compiler.operations.normalisation import standardise
from sounder._compiler.operations.products import linear, matmul, sparse_linear
from sounder._compiler.operations.reductions import add_up, largest, spread
from sounder._compiler.operations.rows import load, observe, recall
from sounder._compiler.operations.sources import NOTHING, argument, constant, parameter
from sounder._compiler.sizes import size_of
from sounder._compiler.values import OPERATIONS

WIDTHS = (1, 2, 3, 7, 8, 16, 17, 32, 33, 70)
ELEMENTWISE = sorted(name for name, operation in OPERATIONS.items() if isinstance(operation, Elementwise))


class Parameters:
    """All that the PyTorch engine needs of a module."""

    call_own = None

    def __init__(self, layout, flat):
        self.named = {name: torch.nn.Parameter(view) for name, view in layout.views(flat).items()}

    def refresh(self): ...

    def stored(self, name):
        return self.named[name].reshape(1, -1)


class Sketch:
    """A graph in the making, on `envs` sequences of `length` steps. It knows what each value comes to."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.length, self.envs = self.pick((1, 2, 5)), self.pick((3, 4, 13, 70))
        self.steps = self.length * self.envs
        self.arrays = {"valid": self.rng.random((self.steps, 1)) < 0.85}
        self.arrays["valid"][: self.envs] = True
        self.weights, self.inputs = {}, {}

        def reader(arrays):
            return lambda name: torch.tensor(np.atleast_2d(arrays[name]))

        sources, picks = (reader(self.weights), reader(self.arrays), None), torch.arange(self.steps)
        self.evaluate = TensorPass(*sources, "cpu", self.length, self.envs, picks)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def argument(self, array):
        self.arrays[name := f"argument {len(self.arrays)}"] = array
        return argument(name, array.shape[-1], array.itemsize == 1)

    def table(self, array):
        return load(*self.argument(array).settings)

    def input(self, array):
        """A table whose gradient is wanted."""
        value = self.inputs[f"slope {len(self.inputs)}"] = self.table(array.astype(np.float32))
        return value

    def parameter(self, array):
        self.weights[name := f"weight {len(self.weights)}"] = array.astype(np.float32).ravel()
        return parameter(name, array.size)

    def matrix(self, depth, width):
        return self.parameter(self.normal(depth, width) / depth**0.5)

    def resize(self, x, width):
        return x if x.width == width else linear(x, self.matrix(x.width, width), NOTHING, x.width, width)

    def divisor(self, x):
        return self.pick([size for size in range(1, x.width + 1) if x.width % size == 0][x.width > 1 :])

    def graph(self):
        """The graph and its weights. The group "some" has every other parameter."""
        layout = Layout()
        for name, array in self.weights.items():
            layout.add(name, array.shape)
        names = tuple(self.weights)
        return Graph({}, layout, {"all": names, "some": names[::2]}), layout.flatten(self.weights)


def _linear(sketch, x, product=linear):
    depth, width = sketch.divisor(x), sketch.pick(WIDTHS[:6])
    like_the_result = sketch.resize(x, x.width // depth * width)
    start = sketch.pick([NOTHING, sketch.parameter(sketch.normal(width)), like_the_result])
    return product(x, sketch.matrix(depth, width), start, depth, width)


def _matmul(sketch, x):
    count, height, depth, width = (sketch.pick(each) for each in ((1, 2), (1, 5), (1, 3), (1, 4, 17)))
    size = count * depth * width
    right = sketch.pick([tanh(sketch.resize(x, size)), sketch.parameter(sketch.normal(size))])
    return matmul(sketch.resize(x, count * height * depth), right, height, depth, width)


def _convolution(sketch, x):
    height, width, channels, filters = (sketch.pick(each) for each in ((3, 5), (4, 7), (1, 3), (1, 5, 16)))
    kernel_and_stride = (sketch.pick(each) for each in ((1, 2, 3), (1, 3), (1, 2), (1, 2)))
    window = Window(height, width, channels, filters, *kernel_and_stride)
    bias = sketch.pick([NOTHING, sketch.parameter(sketch.normal(filters))])
    frames = sketch.resize(x, height * width * channels)
    return convolution(frames, sketch.matrix(window.patch, filters), bias, window)


def _indices(sketch, count, options, per_step):
    numbers = sketch.rng.integers(options, size=(sketch.steps, count)).astype(np.float32)
    return sketch.table(numbers) if per_step else constant(numbers[0])


def _take(sketch, x, per_step=None):
    run, per_step = sketch.pick([1, sketch.divisor(x)]), per_step or sketch.pick([True, False])
    return take(x, _indices(sketch, sketch.pick((1, 3)), x.width // run, per_step), run)


def _put(sketch, x):
    run = sketch.pick([1, sketch.divisor(x)])
    return put(x, _indices(sketch, x.width // run, 3, sketch.pick([True, False])), run, 3 * run)


def _transpose(sketch, x):
    height, width = sketch.pick((2, 4, 9)), sketch.pick((3, 8))
    return transpose(sketch.resize(x, height * width * sketch.pick((1, 2))), height, width)


def _columns(sketch, x):
    width = sketch.pick(range(1, max(x.width, 2)))
    return columns(x, sketch.pick(range(x.width - width + 1)), width)


def _recall(sketch, x):
    first = sketch.pick([NOTHING, sketch.argument(sketch.normal(sketch.steps, x.width + 2))])
    before = recall(first, 1, x.width, 1)
    after = tanh(linear(before, sketch.matrix(x.width, x.width), x, x.width, x.width))
    recall.feed(before, after)
    return sketch.pick([after, before + after])


def _observe(sketch, x):
    planes, of_bytes = sketch.pick((1, 3, 4)), sketch.pick([True, False])
    numbers = sketch.rng.integers(6, size=(sketch.steps, 5 * planes + 3)).astype("u1" if of_bytes else "f")
    mean, scale = (sketch.argument(sketch.normal(5 * planes)) for _ in range(2))
    return join(x, observe(sketch.argument(numbers), mean, scale, constant(2), 2, planes, of_bytes))


def _sparse(sketch, x):
    return _linear(sketch, relu(x + sketch.table(sketch.normal(sketch.steps, x.width))), sparse_linear)


def _largest(sketch, x):
    return largest(x + sketch.table(sketch.normal(sketch.steps, x.width)), sketch.divisor(x))


def _list(sketch, x):
    """Attention among up to nine items, which `x` takes part in. A recipe that comes again reads the same list."""
    table = sketch.normal(sketch.steps, 2 + 9 * 4)
    table[:, 0] = sketch.rng.integers(sketch.pick((3, 10)), size=sketch.steps)
    count, size = item_count(sketch.argument(table), 0, 0, 9), size_of(0)
    mean, scale = (sketch.argument(sketch.normal(3)) for _ in range(2))
    context = take(sketch.resize(x, 5), indices(0, (size, 0)), 5)
    rows = tanh(linear(items(mean, scale, constant(2), count, 2, 4), sketch.matrix(3, 5), context, 3, 5))
    present = indices(0, (size, 1)) < count
    weights = matmul(rows, transpose(rows, size, 5), size, 5, size)
    mixed = matmul(tanh(weights), rows * spread(present, 5), size, size, 5)
    return padded(linear(mixed, sketch.matrix(5, 2), sketch.parameter(sketch.normal(2)), 5, 2), count)


RECIPES = {
    "add_up": lambda sketch, x: add_up(x, sketch.divisor(x)),
    "argument": lambda sketch, x: x * sketch.argument(sketch.normal(x.width)),
    "batch_max": lambda sketch, x: x - batch_max(x + sketch.table(sketch.normal(sketch.steps, x.width))),
    "batch_mean": lambda sketch, x: x * tanh(batch_mean(x * x)) + batch_mean(x),
    "columns": _columns,
    "constant": lambda sketch, x: x + constant(sketch.normal(x.width)),
    "join": lambda sketch, x: join(tanh(x), sketch.parameter(sketch.normal(3)), x, sketch.resize(x, 16) * 2),
    "largest": _largest,
    "load": lambda sketch, x: where(sketch.table(sketch.normal(sketch.steps, x.width) > 0), x, -2 * x),
    "matmul": _matmul,
    "observe": _observe,
    "put": _put,
    "put_total": lambda sketch, x: join(x, _take(sketch, sketch.parameter(sketch.normal(12)), per_step=True)),
    "recall": _recall,
    "spread": lambda sketch, x: spread(x, sketch.pick((2, 3))),
    "take": _take,
    "transpose": _transpose,
    **dict.fromkeys(
        ("parameter", "total"), lambda sketch, x: x * tanh(sketch.parameter(sketch.normal(x.width)))
    ),
    **dict.fromkeys(
        ("standardise", "standardise_backward"), lambda sketch, x: standardise(x, sketch.divisor(x), 0.1)
    ),
    **dict.fromkeys(("item_count", "items", "indices", "padded", "trimmed"), _list),
    **dict.fromkeys(("linear", "outer"), _linear),
    **dict.fromkeys(("sparse_linear", "sparse_outer", "product_where"), _sparse),
    **dict.fromkeys(("convolution", "frame_gradient", "filter_gradient"), _convolution),
}
"""For each operation that is not `Elementwise`, a function of a value whose graph, or its gradient's, has it."""


def differentiable_inputs(operation):
    x = load("anything")

    def has_rule(k):
        try:
            operation.derivative(k, x, x, *[x] * operation.arity)
        except NotImplementedError:
            return False
        return True

    return [k for k in range(operation.arity) if has_rule(k)]


def is_tame(sketch, operation, operands):
    """Whether the result and its slopes are moderate, and would hardly change if the operands were rounded."""
    results = []
    for nudge in (0, 1e-5, -1e-5):
        tensors = [x + nudge * (k + 1) for k, x in enumerate(sketch.evaluate(*operands))]
        y = operation.reference(sketch.evaluate, *(x.requires_grad_() for x in tensors))
        slopes = torch.autograd.grad(y.mean(0).sum(), tensors, allow_unused=True) if y.requires_grad else ()
        slopes = [slope * len(slope) for slope in slopes if slope is not None]
        results.append(torch.cat([each.detach().ravel() for each in (y, *slopes)]))
    exact, *nudged = results
    return bool(exact.abs().max() < 30) and all((each - exact).abs().max() < 3e-3 for each in nudged)


def _elementwise(sketch, x, others):
    """Operands may be earlier values, shared rows, columns or numbers. None if the draw does not suit."""
    operation = OPERATIONS[sketch.pick(ELEMENTWISE)]
    makers = [
        lambda: sketch.resize(sketch.pick(others), x.width),
        lambda: sketch.resize(sketch.pick(others), x.width),
        lambda: sketch.resize(sketch.pick(others), 1),
        lambda: sketch.parameter(sketch.normal(sketch.pick([1, x.width]))),
        lambda: constant(sketch.normal(1)),
    ]
    operands = [
        sketch.pick([x, x, 0.3 * tanh(x) + 0.5]),
        *(sketch.pick(makers)() for _ in range(operation.arity - 1)),
    ]
    y = operation(*operands[:: sketch.pick((1, -1)) if operation.arity == 2 else 1])
    has_rules = len(differentiable_inputs(operation)) == operation.arity
    return y if has_rules and y.operation is operation and is_tame(sketch, operation, y.inputs) else None


def grow(sketch, size, recipes=RECIPES):
    """Some `size` values, each made from those before it. Returns a few of them side by side."""
    values = [
        sketch.resize(sketch.input(sketch.normal(sketch.steps, 5)), sketch.pick(WIDTHS)) for _ in range(2)
    ]
    while len(values) < size:
        x = sketch.pick(values[-4:])
        if sketch.rng.random() < 0.6:
            y = _elementwise(sketch, x, values)
        else:
            y = sketch.pick(list(recipes.values()))(sketch, x)
        if y is not None and y.width < 300 and sketch.evaluate(y)[0].abs().max() < 30:
            values.append(y)
    return join(*values[-3:], sketch.pick(values), values[0])
