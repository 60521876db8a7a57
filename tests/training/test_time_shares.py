import pytest
from toy_envs import Endless

from sounder._training.config import read_config
from sounder._training.launch import open_trainer


def waits(reports):
    """Return `time_wait` of each row, for reports of (seconds since the last row, seconds worked)."""
    with open_trainer(read_config(Endless, steps=0, workers=2)) as trainer:
        trainer.start()
        for seconds, work in reports:
            trainer.log._seconds += seconds
            trainer.policies.metrics.totals["time_env"] += work
            row = trainer.log.add_row((), {})
            assert sum(value for name, value in row.items() if name.startswith("time_")) == pytest.approx(1)
    return [row["time_wait"] for row in trainer.log.rows]


def test_busy_workers_that_report_one_just_after_the_other_do_not_seem_to_wait():
    assert waits([(0.99, 1), (0.01, 1)] * 3)[1:] == pytest.approx([0] * 5, abs=1e-9)


def test_workers_that_are_idle_half_of_the_time_are_seen_to_wait():
    assert waits([(0.5, 0.5)] * 4) == pytest.approx([0.5] * 4)
