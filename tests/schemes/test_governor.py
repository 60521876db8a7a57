import itertools

import pytest

from sounder._schemes.governor import Governor


@pytest.fixture
def choices(monkeypatch):
    """The ways taken in 100 runs, when the plain one takes a second and the other the given times."""
    clock, ways = [0.0], []
    monkeypatch.setattr("sounder._schemes.governor.clock", lambda: clock[0])

    def take(way, seconds):
        clock[0] += seconds
        ways.append(way)

    def run(times):
        governor = Governor()
        for _ in range(100):
            governor.run(lambda: take("plain", 1), lambda: take("spinning", next(times)), steps=1)
        return ways

    return run


def test_spinning_that_loses_badly_is_rested(choices):
    ways = choices(itertools.repeat(10))
    assert ways[:2] == ["plain", "spinning"]
    assert ways.count("spinning") == 2


def test_spinning_that_gains_on_the_whole_outlasts_a_slow_start_and_hiccups(choices):
    assert choices(itertools.cycle([2.5, *[0.6] * 9])).count("plain") == 1


def test_a_long_gain_does_not_excuse_a_lasting_loss(choices):
    ways = choices(itertools.chain([0.1] * 50, itertools.repeat(3)))
    assert ways.index("plain", 1) <= 56
