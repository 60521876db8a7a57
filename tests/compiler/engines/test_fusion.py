"""The rewriting of a graph for the kernels. The random graphs hold its results to PyTorch's."""

import numpy as np

from sounder._compiler.engines.compiled import fusion
from sounder._compiler.engines.compiled.engine import CompiledEngine
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.graph import Graph
from sounder._compiler.layout import Layout, zeros
from sounder._compiler.operations.elementwise import floor, sigmoid, tanh
from sounder._compiler.operations.movement import transpose
from sounder._compiler.operations.products import linear, outer
from sounder._compiler.operations.rows import load
from sounder._compiler.operations.sources import NOTHING, argument
from sounder._compiler.order import reachable

A, B = load("a", 32), load("b", 32)


def computed(*roots, rows=None):
    values = reachable(fusion.quickened(roots, rows))
    return [value.operation.name for value in values if value.inputs and value.operation is not load]


def test_a_chain_is_one_operation_unless_something_else_reads_a_link():
    gate = sigmoid(A + B)
    assert computed(gate * tanh(B)) == ["multiply sigmoid add 0 1 tanh 1"]
    assert computed(gate * tanh(B), gate) == ["sigmoid add 0 1", "multiply 0 tanh 1"]
    assert computed(tanh(load("narrow", 2) + 1)) == ["add", "tanh"]


def test_a_chain_rounds_as_its_operations_would_alone():
    """A product and a sum in one rounding would put some of these into the bin below."""
    a = np.float32(np.arange(3200).reshape(100, 32) / 10 + 0.05)
    tables = {"a": a, "bins": np.empty_like(a), "other": np.empty_like(a)}
    outputs = ("bins", floor(A * 10 - 1600.5)), ("other", floor(A * 10.5 + -1600.5))
    engine = CompiledEngine(Graph({}, Layout(), {}), zeros(1))
    engine.forward(outputs, Arguments(tables, 1), np.arange(100))
    assert (tables["bins"] != np.floor(a.astype(float) * 10 - 1600.5)).any()
    np.testing.assert_array_equal(tables["bins"], np.floor(a * 10 - np.float32(1600.5)))
    np.testing.assert_array_equal(tables["other"], np.floor(a * np.float32(10.5) - np.float32(1600.5)))


def test_weights_in_pytorchs_order_are_not_transposed_for_a_few_rows_or_for_their_gradient():
    product = linear(A, transpose(argument("w", 32 * 32), 32, 32), NOTHING, 32, 32)
    assert computed(product, rows=1) == ["dots"]
    assert computed(product, rows=64) == computed(product) == ["transpose", "linear"]
    assert fusion.quickened([transpose(outer(A, B, 32, 32), 32, 32)], None) == [outer(B, A, 32, 32)]
