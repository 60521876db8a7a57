"""`track=` with the user's objects. The real clients are in tests/trackers."""

import threading

import pytest

import sounder
from sounder._cli import main
from sounder._runs.folder import RunFolder
from sounder._trackers import async_logger


class Notebook:
    def __init__(self, before=lambda step: None):
        self.rows, self.before = [], before

    def log(self, metrics, step):
        self.before(step)
        self.rows.append((step, metrics))


def train(track, **settings):
    quiet = {"steps": 3000, "workers": 1, "eval_every": 1000, "eval_episodes": 1, "progress": False}
    return sounder.train("CartPole-v1", track=track, **quiet | settings)


def as_logged(rows):
    return [(row["steps"], {k: v for k, v in row.items() if v is not None and k != "steps"}) for row in rows]


def test_each_tracker_gets_every_row_and_a_resumed_run_the_rest(tmp_path):
    first, second, third = Notebook(), Notebook(), Notebook()
    run = train([first, second], out=tmp_path)
    assert len(run.metrics) >= 3
    assert first.rows == second.rows == as_logged(run.metrics)
    later = sounder.resume(tmp_path, steps=5000, track=third, progress=False)
    assert first.rows + third.rows == as_logged(later.metrics)


def test_a_tracker_that_fails_is_named_once_and_still_gets_what_follows(caplog):
    def fail(step):
        if step < 3000:
            raise ConnectionError("no route")

    run = train(tracker := Notebook(fail))
    assert run.stop_reason == "steps"
    assert tracker.rows == as_logged(run.metrics[-1:])
    assert caplog.text.count("The tracker Notebook failed: ConnectionError: no route") == 1


def test_a_tracker_that_hangs_holds_up_neither_the_run_nor_another(monkeypatch, caplog):
    monkeypatch.setattr(async_logger, "PATIENCE", 1.0)
    released = threading.Event()
    stuck, other = Notebook(lambda step: released.wait()), Notebook()
    run = train([stuck, other])
    assert (stuck.rows, other.rows) == ([], as_logged(run.metrics))
    released.set()
    assert "The tracker Notebook has not finished" in caplog.text


@pytest.mark.parametrize(
    ("track", "message"),
    [("wanbd", "Did you mean 'wandb'"), (print, "an object with log"), (Notebook, "an object with log")],
)
def test_what_is_no_tracker_is_refused_before_anything_is_written(tmp_path, track, message):
    with pytest.raises(sounder.ConfigError, match=message):
        train(track, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_tensorboard_needs_a_folder():
    with pytest.raises(sounder.ConfigError, match="needs out"):
        train("tensorboard")


def test_the_old_tensorboard_argument_names_the_new_one_and_a_stored_one_is_migrated(tmp_path):
    with pytest.raises(sounder.ConfigError, match="Use track='tensorboard'"):
        sounder.train("CartPole-v1", tensorboard=True)
    assert main(["train", "ppo", "CartPole-v1", "--tensorboard"]) == 2
    (tmp_path / "config.toml").write_text('tensorboard = true\ntrack = ["mlflow"]')
    config = RunFolder(tmp_path).config()
    assert (config["track"], "tensorboard" in config) == (["mlflow", "tensorboard"], False)
