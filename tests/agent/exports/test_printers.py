"""Each printer agrees with PyTorch on every operation that a policy can have, and on random graphs."""

import dataclasses
import itertools

import numpy as np
import pytest
from toy_exports import CPolicy
from toy_graphs import ELEMENTWISE, RECIPES, WIDTHS, Sketch, grow

from sounder._agent.exports import runtimes
from sounder._agent.exports.c_source import CPrinter
from sounder._agent.exports.numpy_module import NumpyPrinter
from sounder._agent.exports.onnx_model import OnnxPrinter
from sounder._agent.exports.plain import plain
from sounder._agent.exports.ports import Port, input_port
from sounder._agent.exports.step import ActStep
from sounder._compiler.operations.movement import join, put, take
from sounder._compiler.operations.sources import argument, constant, parameter
from sounder._compiler.order import reachable
from sounder._compiler.values import OPERATIONS

ONLY_IN_GRADIENTS = {"frame_gradient", "product_where", "standardise_backward"}
ONLY_IN_GRADIENTS |= {name for name, operation in OPERATIONS.items() if operation.sums_steps}
ON_LISTS = {name for name, recipe in RECIPES.items() if recipe is RECIPES["items"]}
"""An export reads lists from inputs of their own, which test_exported_lists.py gives it."""
EDGES = np.float32([-1e4, -20, -3, -1, -0.5, -1e-4, 0, 1e-4, 0.5, 1, 2, 20, 80, np.nan])
FLOAT = np.dtype(np.float32)


def one_step(seed):
    sketch = Sketch(seed)
    return sketch if sketch.length == 1 else one_step([*seed, 1])


def printed(sketch, y, folder):
    """What each printer's code makes of `y`."""
    tables, sources = {}, {parameter(name, x.size): constant(x) for name, x in sketch.weights.items()}
    for name, array in sketch.arrays.items():
        source = argument(name, array.shape[-1], array.itemsize == 1)
        if array.ndim == 1:
            sources[source] = constant(array)
        else:
            port = dataclasses.replace(input_port(name, array.dtype, array.shape[1:]), is_checked=False)
            tables[port], sources[source] = array, port.value
    step = ActStep(list(tables), [], [Port("y", FLOAT, (y.width,), *plain([y], sources, {}, {}))])
    for suffix, text in zip([".c", ".h"], CPrinter(step, {}).files("policy"), strict=True):
        (folder / f"policy{suffix}").write_text(text)
    in_c = CPolicy(folder / "policy.c")
    source = "import base64, numpy as np\n" + NumpyPrinter(step).function()
    return {
        "C": np.stack([in_c.act(row) for row in np.concatenate(list(tables.values()), axis=1)]),
        "NumPy": runtimes.on_numpy(step, source).run(tables)[0],
        "ONNX": runtimes.on_onnxruntime(step, OnnxPrinter(step, None).model()).run(tables)[0],
    }


def assert_printers_agree(sketch, y, folder):
    for language, found in printed(sketch, y, folder).items():
        assert found.dtype == FLOAT
        np.testing.assert_allclose(found, sketch.evaluate(y)[0], rtol=1e-4, atol=1e-4, err_msg=language)


def test_every_elementwise_operation_on_ties_and_extremes(tmp_path):
    sketch, results, names = one_step([0]), [], []
    for name in ELEMENTWISE:
        operation = OPERATIONS[name]
        grid = np.float32(list(itertools.product(EDGES, repeat=operation.arity))).T
        grid = grid[:, ~(np.abs(grid[0]) > 3)] if name.endswith("_backward") else grid
        results.append(operation(*(sketch.table(np.tile(x, (sketch.steps, 1))) for x in grid)))
        names += [name] * grid.shape[1]
    wanted = sketch.evaluate(y := join(*results))[0].numpy()[0]
    for language, found in printed(sketch, y, tmp_path).items():
        same = np.isclose(found[0], wanted, rtol=1e-5, atol=4e-6, equal_nan=True)
        assert set(np.array(names)[~same]) == set(), language


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(RECIPES.keys() - ONLY_IN_GRADIENTS - ON_LISTS))
def test_any_other_operation(name, tmp_path):
    sketch = one_step([*name.encode()])
    inputs = (sketch.table(sketch.normal(sketch.steps, sketch.pick(WIDTHS[:8]))) for _ in range(6))
    y = join(*(RECIPES[name](sketch, x) for x in inputs))
    assert OPERATIONS[name] in {value.operation for value in reachable([y])}
    assert_printers_agree(sketch, y, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_random_graph(seed, tmp_path):
    sketch = one_step([seed])
    within_a_step = {
        name: recipe
        for name, recipe in RECIPES.items()
        if not name.startswith("batch_") and name not in ON_LISTS
    }
    assert_printers_agree(sketch, grow(sketch, 30, within_a_step), tmp_path)


def test_an_index_out_of_range_touches_no_memory(tmp_path):
    sketch = one_step([0])
    x, index = (
        sketch.table(np.float32([row] * sketch.steps)) for row in ([1, 2, 3, 4], [1, 2e9, -1, np.nan])
    )
    y = join(
        take(x, index, 1), take(constant([5, 6]), index, 1), take(x, constant([2, 0]), 2), put(x, index, 1, 2)
    )
    nan = np.nan
    for found in printed(sketch, y, tmp_path).values():
        np.testing.assert_array_equal(found[0], [2, nan, nan, nan, 6, nan, nan, nan, nan, nan, 1, 2, 0, 1])
