from types import SimpleNamespace

import pytest
from toy_training import pinned, train

from sounder._schemes.job import State
from sounder._training.monitor import Monitor


def waits(reports):
    """`time_wait` of each row, when one of two workers reports (seconds since the last row, seconds worked)."""
    state = State(train("CartPole-v1", steps=64).agent._policy, pinned("ppo"), {})
    options = SimpleNamespace(target_window=10, workers=2, steps=None, seconds=None, eval_every=None)
    unset = dict.fromkeys(("teacher", "blueprints", "cast"))
    monitor = Monitor(
        SimpleNamespace(options=options, algorithm=SimpleNamespace(lr=0.1), shared={}, **unset), [state]
    )
    for seconds, work in reports:
        monitor._seconds += seconds
        state.metrics.totals["time_env"] += work
        row = monitor.add_row((), {})
        assert sum(value for name, value in row.items() if name.startswith("time_")) == pytest.approx(1)
    return [row["time_wait"] for row in monitor.rows]


def test_busy_workers_that_report_one_just_after_the_other_do_not_seem_to_wait():
    assert waits([(0.99, 1), (0.01, 1)] * 3)[1:] == pytest.approx([0] * 5, abs=1e-9)


def test_workers_that_are_idle_half_of_the_time_are_seen_to_wait():
    assert waits([(0.5, 0.5)] * 4) == pytest.approx([0.5] * 4)
