"""Lists, graphs and `Pick` in rows."""

import dataclasses
import json
import warnings

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence, Tuple

from sounder import ConfigError, Pick
from sounder._data.batch import Batch, batch_fields
from sounder._data.normaliser import Moments, Scaling
from sounder._specs import structure
from sounder._specs.interface import Interface
from sounder._specs.lists import Outgrown
from sounder._specs.structure import Malformed
from sounder._workers.block import Block

PAIR = Box(-9, 9, (2,))
JOB = Dict(kind=Discrete(2, start=5), size=Box(0, 9, ()))
TWO = Discrete(2)


def interface_of(observed, acted=TWO, capacities=(), **more):
    described = structure.describe(observed), structure.describe(acted, "action")
    saved = dataclasses.asdict(Interface(*described, capacities=list(capacities), **more))
    return Interface.from_saved(json.loads(json.dumps(saved)))


def row_of(interface, observation):
    """The row starts as rubbish, as one does that held a longer list."""
    row = np.full(interface.observations.features, 7, np.float32)
    interface.observations.write(observation, row, np.zeros(0, np.uint8))
    return row


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize(
    ("item", "given", "expected"),
    [
        (PAIR, np.float32([[1, 2], [3, 4]]), [2, 1, 2, 3, 4, 0, 0]),
        (PAIR, (np.array([1, 2]), np.array([3, 4])), [2, 1, 2, 3, 4, 0, 0]),
        (PAIR, [[1, 2]], [1, 1, 2, 0, 0, 0, 0]),
        *[(PAIR, empty, [0] * 7) for empty in ((), [], np.zeros(0), np.zeros((0, 2)))],
        (Box(0, 9, ()), [4, 5.0], [2, 4, 5, 0]),
        (Box(0, 9, (1,)), np.array([4, 5]), [2, 4, 5, 0]),
        (TWO, (1, 0), [2, 0, 1, 1, 0, 0, 0]),
        (JOB, [{"size": 3, "kind": 6}], [1, 0, 1, 3, *[0] * 6]),
        (JOB, {"size": np.array([3]), "kind": [6]}, [1, 0, 1, 3, *[0] * 6]),
        (JOB, np.array([(6, 3)], [("kind", int), ("size", float)]), [1, 0, 1, 3, *[0] * 6]),
        (JOB, {"size": [], "kind": []}, [0] * 10),
    ],
)
def test_a_list_is_its_count_its_items_and_zeros(item, given, expected, stack):
    interface = interface_of(Sequence(item, stack=stack), capacities=[3])
    row = row_of(interface, given)
    assert row.tolist() == expected
    read = interface.observations.read(row, row[:0])
    assert isinstance(read, np.ndarray | dict) == stack
    assert row_of(interface, read).tolist() == expected
    assert row_of(interface, interface.observations.collections[0].copy(given)).tolist() == expected


def test_items_that_are_tuples_are_read_as_the_space_says():
    item, given = Tuple([Box(0, 9, ()), Box(0, 9, ())]), ((1, 2), (3, 4))
    assert row_of(interface_of(Sequence(item), capacities=[2]), given).tolist() == [2, 1, 2, 3, 4]
    stacked, arrays = interface_of(Sequence(item, stack=True), capacities=[2]), tuple(np.array(given))
    assert row_of(stacked, arrays).tolist() == [2, 1, 3, 2, 4]
    for items in (given, list(given), np.array(given)):  # They would be read transposed.
        with pytest.raises(Malformed, match="an array for each part"):
            row_of(stacked, items)
    with pytest.raises(Malformed, match="each item must be a tuple"):
        row_of(interface_of(Sequence(item), capacities=[2]), arrays)
    assert interface_of(Sequence(item)).mismatch(interface_of(Sequence(item, stack=True)))


@pytest.mark.parametrize(
    ("edge", "given", "expected"),
    [
        (TWO, GraphInstance(np.array([3, 4]), np.array([1]), np.array([[1, 0]])), [2, 3, 4, 1, 0, 1, 1, 0]),
        (TWO, GraphInstance(np.array([3]), None, None), [1, 3, 0, 0, 0, 0, 0, 0]),
        (TWO, GraphInstance(np.zeros(0), np.zeros(0), np.zeros((0, 2))), [0] * 8),
        (None, GraphInstance([3, 4], None, [(0, 1)]), [2, 3, 4, 1, 0, 1]),
        (None, {"nodes": [3, 4], "edge_links": [(0, 1)]}, [2, 3, 4, 1, 0, 1]),
    ],
)
def test_a_graph_is_its_nodes_and_then_its_edges(edge, given, expected):
    interface = interface_of(Graph(Box(0, 9, ()), edge), capacities=[2, 1])
    row = row_of(interface, given)
    assert row.tolist() == expected
    assert row_of(interface, interface.observations.read(row, row[:0])).tolist() == expected
    assert row_of(interface, interface.observations.collections[0].copy(given)).tolist() == expected


@pytest.mark.parametrize(
    ("space", "given", "message"),
    [
        (Sequence(PAIR), None, "is None, not a list"),
        (Sequence(PAIR), np.zeros((2, 3)), r"has shape \(2, 3\)"),
        (Sequence(PAIR), np.zeros((4097, 2)), "4,097 items, and the most"),
        (Sequence(JOB), {"size": [1, 2], "kind": [5]}, "different lengths"),
        (Sequence(JOB), [{"size": 1, "kind": 4}], r"\['kind'\] is \[\[4\]\], which is outside"),
        (
            Graph(TWO, None),
            GraphInstance([0, 1], None, [(0, 1), (2, 0)]),
            r"links\[1\] is \[2, 0\].* 2 nodes",
        ),
        (Graph(TWO, None), GraphInstance([0, 1], None, [(-1, 0)]), r"is \[-1, 0\]"),
        (Graph(TWO, None), GraphInstance([0, 1], None, np.zeros((2, 3))), r"shape \(2, 3\)"),
        (Graph(TWO, TWO), GraphInstance([0, 1], None, [(0, 1)]), "0 edges, but 1 edge_links"),
    ],
)
def test_what_does_not_fit_is_named(space, given, message):
    with pytest.raises(Malformed, match=message):
        row_of(interface_of(space), given)


@pytest.mark.parametrize(
    ("observed", "acted", "message"),
    [
        (Sequence(Dict(a=Sequence(TWO))), TWO, "nested lists"),
        (Sequence(Box(0, 255, (8, 8, 3), np.uint8)), TWO, "lists of images"),
        (PAIR, Pick(), "has none"),
        (Dict(a=Sequence(TWO), b=Graph(TWO, None)), Pick(), r"Write Pick\('a'\) or Pick\('b'\)"),
        (Dict(a=Sequence(TWO), b=PAIR), Pick("b"), r"Write Pick\('a'\)"),
        (PAIR, Sequence(TWO), "sounder.Pick"),
    ],
)
def test_spaces_that_cannot_be_stored_are_refused(observed, acted, message):
    with pytest.raises(ConfigError, match=message):
        row_of(interface_of(observed, acted), interface_of(observed, acted).actions)


def test_rows_move_to_more_room_as_if_written_there():
    space = Dict(a=Sequence(PAIR), b=PAIR, c=Graph(TWO, None))
    given = {"a": [[1, 2]], "b": [8, 9], "c": GraphInstance([1, 0], None, [(0, 1)])}
    small = interface_of(space, Tuple([Pick("a"), TWO, Pick("c")]), [1, 2, 1])
    with pytest.raises(Outgrown) as raised:
        row_of(small, given | {"a": np.ones((10, 2))})
    large = small.grown(raised.value).grown(Outgrown(("c", True), 3))
    assert large.observations.capacities == [15, 4, 1]
    assert small.mismatch(large) is None
    row, wide = row_of(small, given), row_of(large, given)
    assert row[:2].tolist() == [8, 9]
    assert small.observations.moved(row, large.observations).tolist() == wide.tolist()
    moved = small.actions.moved(small.actions.present(row), large.actions)
    assert moved.tolist() == large.actions.present(wide).tolist()


@pytest.mark.parametrize(
    ("a", "mask", "expected"),
    [
        ([0, 1], None, "110 11 100"),
        ([0, 1], {"first": [0, 1]}, "010 11 100"),
        ([0, 1], np.array([0, 1, 1, 0, 1]), "010 10 100"),
        ([0, 1], {"first": [0, 0]}, "100 11 100"),
        ([], {"first": [], "how": [0, 1]}, "100 01 100"),
        ([], [0, 0, 0], "100 00 000"),
    ],
)
def test_a_mask_is_as_long_as_each_list(a, mask, expected):
    acted = Dict(first=Pick("a"), how=TWO, second=Pick("b"))
    interface = interface_of(Dict(a=Sequence(TWO), b=Sequence(TWO)), acted, [3, 3])
    assert interface.actions.picks == {0: 0, 2: 1}
    row = row_of(interface, {"a": a, "b": [0]})
    assert interface.actions.flat_mask(mask, row).tolist() == [c == "1" for c in expected.replace(" ", "")]
    with pytest.raises(Malformed, match=rf"observation\['a'\] has {len(a)} items now"):
        interface.actions.flat_mask({"first": [1, 1, 1]}, row)


def test_pick_is_a_gymnasium_space():
    pick = Pick("jobs", seed=0)
    assert {int(pick.sample(np.int8([0, 1, 0, 1]))) for _ in range(30)} == {1, 3}
    assert pick.sample(probability=np.array([0, 0, 1.0])) == 2
    assert pick.sample(np.int8([])) == 0
    assert [x in pick for x in (3, np.int32(0), np.array(7), -1, 1.0, [1])] == [True] * 3 + [False] * 3
    assert pick == Pick("jobs") != Pick()


@pytest.mark.parametrize("capacity", [6, 40])
def test_items_share_a_normaliser_that_neither_padding_nor_order_moves(capacity):
    rng = np.random.default_rng(capacity)
    item = Dict(constant=Box(0, 9, ()), kind=TWO, size=Box(-99, 99, ()))
    interface = interface_of(Dict(jobs=Sequence(item), time=Box(0, 9, ())), capacities=[capacity])
    sizes = np.random.default_rng(0).normal(30, 2, 21).astype(np.float32)
    lists = np.split(rng.permutation(sizes), np.arange(7).cumsum()[:-1])
    batch = Batch(interface, Block(batch_fields(interface, 0, 0, len(lists), 1)))
    batch.valid[:] = True
    for t, own in enumerate(lists):
        batch.write({"time": t, "jobs": [{"size": x, "kind": 1, "constant": 0.3} for x in own]}, t, 0)
    layout = interface.observations
    moments = Moments.empty(layout.features)
    moments.add(batch)
    for room in (capacity, 2, 90):
        other = interface.resized([room]).observations
        scaling = Scaling(other, 0, normalise=True)
        scaling.fit_inputs(moments.moved(layout, other))
        np.testing.assert_allclose(scaling.mean, [3, 0, *[0.3, 0, 0, sizes.mean()] * room], rtol=1e-5)
        np.testing.assert_allclose(scaling.scale, [0.5, 1, *[1, 1, 1, 1 / sizes.std()] * room], rtol=1e-5)


def test_timestamps_in_items_keep_their_digits():
    space, late = Sequence(Box(0, np.inf, (), np.float64)), 1.7e9
    offsets = interface_of(space).observations.offsets_for([[], [late]])
    interface = interface_of(space, offsets=offsets)
    row = row_of(interface, [late + 0.25, late - 1])
    assert row.tolist() == [2, 0.25, -1, 0, 0]
    assert interface.observations.read(row, row[:0]) == (late + 0.25, late - 1)


def test_a_pick_that_is_sampled_without_a_length_says_so():
    with pytest.warns(UserWarning, match="always gives 0"):
        assert Pick().sample() == 0
    with warnings.catch_warnings(action="error"):
        assert Pick().sample(np.int8([0, 0, 1])) == 2
        assert structure.for_sampling(Dict(job=Pick(), speed=PAIR)).sample()["job"] == 0
