import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from toy_workers import importing_tests
from victims import (
    SCHEMES,
    Command,
    Victim,
    alive,
    assert_whole,
    eventually,
    marks,
    train,
    workers,
)

import sounder
from sounder._cli import main
from sounder._runs.folder import RunFolder

VICTIM = "victims:Victim"


def start(algo, folder, *more):
    settings = [
        "--workers",
        2,
        "--envs",
        4,
        "--hidden",
        8,
        "--seconds",
        200,
        "--json",
        "--out",
        folder / "run",
    ]
    return Command("train", algo, VICTIM, "--env-kwargs", f"folder={str(folder)!r}", *settings, *more)


def wait_for_rows(command, folder, count=2):
    eventually(lambda: command.poll() is not None or len(folder.metrics()) >= count)
    assert command.poll() is None, command.communicate()[1]


@pytest.mark.parametrize(
    ("algo", "number"),
    [("a3c", signal.SIGINT), ("impala", signal.SIGTERM), ("dppo", signal.SIGHUP)],
)
@pytest.mark.slow
def test_a_signal_saves_the_run_and_leaves_nothing_running(algo, number, tmp_path):
    folder = RunFolder(tmp_path / "run")
    with start(algo, tmp_path) as command:
        wait_for_rows(command, folder)
        family = command.family()
        os.killpg(command.pid, number)
        printed, shown = command.communicate()
    result = json.loads(printed)
    assert (command.returncode, result["stop_reason"]) == (128 + number, "interrupted")
    assert "Traceback" not in shown
    assert result["steps"] == folder.checkpoint_steps()[-1] > 0
    assert_whole(folder.path)
    assert (len(family), alive(family)) == (2, [])
    assert marks(tmp_path, "closed") == marks(tmp_path, "made")


@pytest.mark.slow
def test_a_requeued_job_saves_on_sigusr1_is_killed_and_goes_on(tmp_path, capsys):
    folder = RunFolder(tmp_path / "run")
    again = ["train", "a3c", VICTIM, "--workers", "1", "--out", str(folder.path), "--resume", "auto"]
    with start("a3c", tmp_path, "--resume", "auto", "--checkpoint-seconds", 1000) as command:
        wait_for_rows(command, folder)
        assert main(again) == 2
        assert "Another run is writing" in capsys.readouterr().err
        family = command.family()
        for process in (command, *family):  # As a scheduler does.
            process.send_signal(signal.SIGUSR1)
        saved = eventually(lambda: folder.checkpoint_steps()[-1])
        wait_for_rows(command, folder, len(folder.metrics()) + 2)
        assert alive(family) == family
        command.kill()
    eventually(lambda: not alive(family))
    kept = [row for row in folder.metrics() if row["steps"] <= saved]

    assert main([*again, "--steps", str(saved + 5000)]) == 0
    assert f"resuming at step {saved:,}; the environments start new episodes" in capsys.readouterr().err
    assert folder.metrics()[: len(kept)] == kept
    assert_whole(folder.path)


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize("algo", SCHEMES)
def test_ctrl_c_carries_the_run(algo, ctrl_c, tmp_path):
    with pytest.raises(KeyboardInterrupt) as caught:
        train(algo=algo, out=tmp_path, on_update=lambda update: update.steps > 500 and ctrl_c())
    run, observation = caught.value.run, np.ones(2)
    assert (run.stop_reason, run.steps > 500) == ("interrupted", True)
    assert sounder.load(tmp_path).value(observation) == run.agent.value(observation)
    assert_whole(tmp_path, run)


@pytest.mark.slow
def test_ctrl_c_ends_a_run_whose_workers_are_stuck(ctrl_c, tmp_path):
    def stick():
        os.kill(os.getppid(), signal.SIGINT)
        threading.Event().wait()

    with pytest.raises(KeyboardInterrupt) as caught:
        train(lambda: Victim(faults={0: stick}), sounder.A2C(rollout=8), workers=2, out=tmp_path)
    assert caught.value.run.steps == 24 * 4
    assert workers() == []


def test_ctrl_c_during_a_save_waits_for_it(ctrl_c, tmp_path, monkeypatch):
    def arm(update):
        monkeypatch.setattr(os, "fsync", lambda descriptor: ctrl_c())

    with pytest.raises(KeyboardInterrupt) as caught:
        train(out=tmp_path, checkpoint_seconds=0, on_update=arm)
    assert_whole(tmp_path, caught.value.run)


@pytest.mark.slow
def test_an_error_in_a_hook_saves_the_run_and_is_raised_as_it_is(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(algo="impala", workers=2, out=tmp_path, on_update=lambda update: 1 / (update.steps < 500))
    assert RunFolder(tmp_path).checkpoint_steps()[-1] >= 500
    assert_whole(tmp_path)
    assert workers() == []


def test_training_works_outside_the_main_thread():
    runs = []
    thread = threading.Thread(target=lambda: runs.append(train(steps=64)))
    thread.start()
    thread.join()
    assert runs[0].stop_reason == "steps"


@pytest.mark.slow
def test_too_few_file_descriptors_are_refused_with_the_figure(tmp_path):
    with Command("train", "a2c", VICTIM, "--workers", 50, "--out", tmp_path / "run") as command:
        shown = command.communicate()[1]
    assert command.returncode == 2
    assert "file descriptors, and the limit is 256" in shown


def test_a_failure_exits_with_1(tmp_path, capsys):
    assert main(["train", "a2c", "victims:explode", "--out", str(tmp_path / "run")]) == 1
    assert "the simulator broke" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_script_that_ctrl_c_stops_ends_by_the_signal():
    code = """
import signal, victims
signal.signal(signal.SIGINT, signal.default_int_handler)
victims.train(on_update=lambda update: signal.raise_signal(signal.SIGINT))
"""
    script = subprocess.run([sys.executable, "-c", code], env=importing_tests(), capture_output=True)
    assert script.returncode == -signal.SIGINT
