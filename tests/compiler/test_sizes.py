"""A `Size` does what the integer that it stands for would do, at every length of the lists."""

import itertools

import numpy as np
import pytest

from sounder._compiler.operations.lists import indices
from sounder._compiler.operations.movement import columns
from sounder._compiler.operations.sources import parameter
from sounder._compiler.sizes import evaluated, polynomial, size_of

N, M = size_of(0), size_of(1)
LENGTHS = [dict(enumerate(pair)) for pair in itertools.product((1, 2, 7, 1000), repeat=2)]


def random_size(rng):
    lists = [(), (0,), (1,), (0, 0), (0, 1)]
    return polynomial((lists[k], int(rng.integers(-2, 5))) for k in rng.integers(5, size=3))


def test_arithmetic_and_comparisons_hold_at_every_length():
    rng, decided = np.random.default_rng(0), 0
    for _ in range(200):
        a, b = random_size(rng), random_size(rng)
        numbers = np.array([[evaluated(x, at) for x in (a, b, a + b, a - b, a * b)] for at in LENGTHS]).T
        x, y, *results = numbers
        np.testing.assert_array_equal(results, [x + y, x - y, x * y])
        if b != 0:
            assert ((a * b) // b, (a * b) % b) == (a, 0)
        try:
            is_at_most = a <= b
        except ValueError:
            continue
        assert (x <= y).all() if is_at_most else (x >= y).all()
        decided += 1
    assert decided > 100


def test_lengths_that_cancel_leave_an_integer():
    assert [(type(x), x) for x in (32 * N // N, N + 3 - N, (N + 1) * (N - 1) - N * N)] == [
        (int, 32),
        (int, 3),
        (int, -1),
    ]


def test_what_depends_on_the_lengths_is_refused():
    assert N % 2 != 0
    for question in (lambda: N < 16, lambda: N < M, lambda: N // 2, lambda: 6 // N):
        with pytest.raises(ValueError, match="lengths of the lists"):
            question()
    with pytest.raises(ValueError, match="lengths of the lists"):
        columns(indices(0, (N, 1)), 0, 2)
    with pytest.raises(ValueError, match="lengths of the lists"):
        columns(parameter("weights", 8), 0, N)
