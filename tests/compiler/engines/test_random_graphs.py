"""The two engines agree on every operation, and on random graphs: in outputs, gradients, curvature and steps."""

import functools
import itertools

import numpy as np
import pytest
from toy_batches import assert_close
from toy_graphs import (
    ELEMENTWISE,
    RECIPES,
    WIDTHS,
    Parameters,
    Sketch,
    differentiable_inputs,
    grow,
    is_tame,
)

from sounder._compiler.derivatives import gradients
from sounder._compiler.engines.compiled import program
from sounder._compiler.engines.compiled.engine import CompiledEngine
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.engines.optimizer import Optimizer, Rule, optimizer_fields
from sounder._compiler.engines.pytorch.engine import PyTorchEngine
from sounder._compiler.graph import describe, rebuild
from sounder._compiler.objective import Objective
from sounder._compiler.operations.convolution import Window, convolution
from sounder._compiler.operations.elementwise import copy, detach
from sounder._compiler.operations.reductions import add_up
from sounder._compiler.operations.sources import NOTHING
from sounder._compiler.order import reachable
from sounder._compiler.values import OPERATIONS
from sounder._workers.block import Block

RANGES = [[(-2, 2)] * 4, [(0.2, 2)] * 4, [(0.2, 0.8)] * 4, [(1.2, 3)] * 4, [(-2, 2), (-1, 0), (0, 1), (1, 2)]]
"""Of each operand. Some of these suit any operation."""
EDGES = np.float32([-1e4, -100, -20, -3, -1, -0.5, -1e-4, 0, 1e-4, 0.5, 1, 2, 20, 80, 1e4])


def on_engine(kind, sketch, y, group="all", cores=1, further=True):
    """By name, what an engine makes of `y` and of a random weighting of its columns."""
    graph, weights = sketch.graph()
    state = Block(optimizer_fields(len(weights))).arrays
    state["weights"][:] = weights
    if kind is CompiledEngine:
        engine = CompiledEngine(graph, state["weights"], cores)
    else:
        engine = PyTorchEngine(graph, state["weights"], functools.partial(Parameters, graph.layout))
    written = {name: np.zeros((sketch.steps, x.width), "f") for name, x in {"y": y, **sketch.inputs}.items()}
    arguments = Arguments(sketch.arrays | written, sketch.envs)
    rows, length = np.random.default_rng(0).permutation(sketch.envs), sketch.length
    engine.forward((("y", y),), arguments, rows, length)
    sums, term = np.zeros(3), add_up(y * sketch.weighting)
    engine.differentiate(
        Objective((term,), group, (term * term,), sketch.inputs), arguments, rows, length, sums
    )
    found = written | {"gradient": engine.gradient.copy()}
    if further:
        outputs = copy(y)
        error, direction = outputs - detach(outputs), np.cos(np.arange(len(weights)), dtype=np.float32)
        found["curvature"] = engine.curvature(add_up(error * error), outputs, group, arguments, rows, length)(
            direction
        )
        engine.optimizer = Optimizer(graph, state, Rule("sgd", 0, 1.0, 0.1), np.zeros(3))
        edges = np.arange(4) * len(rows) // 3
        engine.train(Objective((term,), group, (None,)), arguments, rows, edges, length, sums, 0.01)
        found |= {"steps": state["weights"] - weights, "sums": sums}
    return found


def on_both(sketch, y, **options):
    sketch.weighting = sketch.table(sketch.normal(sketch.steps, y.width))
    return [on_engine(kind, sketch, y, **options) for kind in (CompiledEngine, PyTorchEngine)]


def assert_engines_agree(sketch, y, **options):
    compiled, reference = on_both(sketch, y, **options)
    for name, expected in reference.items():
        assert np.isfinite(expected).all(), name
        assert_close(compiled[name], expected, name, tolerance=3e-3 if name == "steps" else 3e-4)
    return reference


def test_every_operation_is_tested_here():
    only_for_one_engine = {"call_module", "call_target_module", "store", "report", "dots"}
    assert set(OPERATIONS) - {*ELEMENTWISE, *RECIPES} == only_for_one_engine, "add it to toy_graphs.RECIPES"


@pytest.mark.slow
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_operation_on_rows_columns_and_numbers(name):
    operation, compared = OPERATIONS[name], 0
    differentiable = differentiable_inputs(operation)
    for seed, (bounds, form) in enumerate(itertools.product(RANGES, range(4))):
        sketch, operands = Sketch(seed), []
        shapes = list(itertools.product((True, False), (sketch.pick(WIDTHS[:7]), 1)))
        for k in range(operation.arity):
            # PyTorch cannot differentiate a clamp whose first operand is smaller than its bounds.
            per_step, own_width = shapes[0 if (k, operation.arity) == (0, 3) else (form + k * seed) % 4]
            numbers = sketch.rng.uniform(*bounds[k], (sketch.steps, own_width)).astype(np.float32)
            if per_step:
                operands.append((sketch.input if k in differentiable else sketch.table)(numbers))
            else:
                operands.append((sketch.parameter if k in differentiable else sketch.argument)(numbers[0]))
        y = operation(*operands)
        if y.operation is operation and is_tame(sketch, operation, y.inputs):
            assert_engines_agree(sketch, y + sketch.parameter(sketch.normal(1)), further=False)
            compared += 1
    assert compared > 1


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_operation_on_ties_and_extremes(name):
    """Where PyTorch's result is not finite, the kernel's must not be either."""
    operation, sketch = OPERATIONS[name], Sketch(0)
    grid = np.float32(list(itertools.product([*EDGES, np.nan], repeat=operation.arity))).T
    y = operation(*(sketch.table(np.tile(x, (sketch.steps, 1))) for x in grid))
    sketch.parameter(np.zeros(1))
    compiled, reference = (found["y"][0] for found in on_both(sketch, y, group=None, further=False))
    finite = np.isfinite(reference)
    np.testing.assert_array_equal(np.isfinite(compiled), finite)
    factor = np.fmax(1, np.abs(grid[0, finite])) if name.endswith("_backward") else 1
    np.testing.assert_allclose(compiled[finite] / factor, reference[finite] / factor, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("name", RECIPES)
def test_any_other_operation(name):
    used = set()
    for seed in range(5):
        sketch = Sketch([seed, *name.encode()])
        x = sketch.input(sketch.normal(sketch.steps, sketch.pick(WIDTHS)))
        y = RECIPES[name](sketch, x + sketch.parameter(sketch.normal(1)))
        assert_engines_agree(sketch, y)
        parameters = list(map(sketch.graph()[0].parameter, sketch.weights))
        used |= {value.operation.name for value in reachable([y, *gradients([(y, y)], parameters)])}
    assert name in used


@pytest.mark.parametrize("width", [3, 4])
def test_a_strided_convolution_that_leaves_one_column_of_one_channel(width):
    sketch, window = Sketch(39), Window(5, width, 1, 5, 3, 3, 1, 2)
    frames = sketch.input(sketch.normal(sketch.steps, 5 * width))
    assert_engines_agree(sketch, convolution(frames, sketch.matrix(window.patch, 5), NOTHING, window))


@pytest.mark.parametrize("seed", range(24))
def test_a_random_graph(seed, monkeypatch):
    monkeypatch.setattr(program, "_SHARD_COST", 1)
    sketch = Sketch(seed)
    y = grow(sketch, size=sketch.pick((6, 12, 30)))
    found = assert_engines_agree(sketch, y, group=("all", "some")[seed % 3 == 0], cores=(1, 3)[seed % 2])
    assert found["gradient"].any()


@pytest.mark.parametrize("seed", range(4))
def test_a_graph_that_is_rebuilt_from_its_description_computes_the_same(seed):
    sketch = Sketch(seed)
    y = grow(sketch, size=30)
    original, rebuilt = sketch.evaluate(y, rebuild(describe({"y": y}))["y"])
    assert original.equal(rebuilt)
