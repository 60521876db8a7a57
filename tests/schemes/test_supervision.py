import os
import sys

import gymnasium as gym
import numpy as np
import psutil
import pytest
from toy_workers import KILLED
from victims import (
    SCHEMES,
    Victim,
    assert_whole,
    die,
    explode,
    hang,
    marks,
    train,
    workers,
)

import sounder
from sounder._system import system
from sounder._workers.local import pool as local


def until_replaced(folder, *indices):
    def hook(update):
        if all(len(marks(folder, "stepped", index)) > 1 for index in indices):
            update.stop()

    return {"on_update": hook, "seconds": 200}


@pytest.mark.parametrize(("algo", "count"), [("ppo", 1), pytest.param("a3c", 2, marks=pytest.mark.slow)])
def test_an_environment_that_raises_shows_its_traceback_and_the_run_is_saved(algo, count, tmp_path):
    with pytest.raises(sounder.EnvError) as caught:
        train(lambda: Victim(tmp_path, {3: explode}), algo, workers=count, out=tmp_path / "run", seconds=200)
    for words in ("Environment 3", f"worker {count - 1}, step 25", "in explode", "the simulator broke"):
        assert words in str(caught.value)
    assert marks(tmp_path, "closed") == marks(tmp_path, "made")
    assert workers() == []
    assert sounder.load(tmp_path / "run").act(np.zeros(2)) in (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("algo", SCHEMES)
def test_a_killed_and_a_hung_worker_are_replaced_with_new_seeds_and_counted(algo, tmp_path, capsys):
    run = train(
        lambda: Victim(tmp_path, {0: die, 3: hang}),
        algo,
        workers=2,
        step_timeout=1,
        out=tmp_path / "run",
        **until_replaced(tmp_path, 0, 3),
    )
    shown = capsys.readouterr().err
    assert run.stop_reason == "stopped"
    assert f"Worker 0 {KILLED}" in shown
    assert "Worker 1 hung for more than 1 s" in shown
    assert "in hang" in shown
    assert run.metrics[-1]["worker_restarts"] == shown.count("It was replaced") >= 2
    assert run.metrics[-1]["return_mean"] == 10
    assert_whole(tmp_path / "run", run)
    assert workers() == []


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["kill", "suspend"])
def test_a_worker_that_stops_while_it_holds_the_lock_is_replaced(fate, tmp_path, monkeypatch):
    def stop_at_the_next_lock():
        kind = type(system.new_memory().lock)
        acquire = kind.__enter__
        kind.__enter__ = lambda lock: (acquire(lock), getattr(psutil.Process(), fate)())

    monkeypatch.setattr(local, "_FROZEN_MARGIN", 1.5)
    run = train(
        lambda: Victim(tmp_path, {0: stop_at_the_next_lock}),
        sounder.A3C(lock=True),
        workers=2,
        step_timeout=1 if fate == "suspend" else None,
        **until_replaced(tmp_path, 0),
    )
    assert run.stop_reason == "stopped"
    assert run.metrics[-1]["worker_restarts"] >= 1
    assert workers() == []


@pytest.mark.slow
def test_past_max_restarts_there_is_a_checkpoint_and_an_error(tmp_path):
    with pytest.raises(sounder.WorkerError, match=r"(?s)exited with 3.*max_restarts is 1"):
        train(
            lambda: Victim(faults={0: lambda: os._exit(3)}),
            sounder.A2C(rollout=8),
            workers=2,
            max_restarts=1,
            out=tmp_path,
        )
    assert_whole(tmp_path)
    assert workers() == []
    run = sounder.resume(tmp_path, env=Victim, workers=1, steps=320)
    assert [row["steps"] for row in run.metrics] == [2 * 24 * 4, 320]


@pytest.mark.slow
def test_a_hang_before_the_first_step_is_caught():
    stuck = type("Stuck", (Victim,), {"reset": lambda self, **named: hang()})
    with pytest.raises(sounder.WorkerError, match="hung for more than"):
        train(stuck, step_timeout=0.3, max_restarts=0)


def flaky(kind):
    if kind == "plain":
        return lambda: Victim(faults={0: explode})
    return sounder.Vectorized(
        lambda n: gym.vector.SyncVectorEnv([lambda: Victim(faults={0: explode})] * n, autoreset_mode=kind)
    )


@pytest.mark.parametrize(
    ("algo", "kind"),
    [
        *((sounder.A2C, kind) for kind in ("plain", *gym.vector.AutoresetMode)),
        *((algo, "plain") for algo in (sounder.DPPO, sounder.IMPALA, sounder.A3C)),
    ],
)
def test_an_environment_that_raises_is_restarted_and_its_broken_episode_not_scored(algo, kind):
    lost = []
    run = train(
        flaky(kind),
        algo(rollout=10),
        on_env_error="restart",
        steps=1000,
        on_update=lambda update: lost.extend(update.batch.rewards[update.batch.valid] != 1),
    )
    assert run.metrics[-1]["env_restarts"] in (10, 11)  # Every 25th of about 260 steps.
    assert (run.metrics[-1]["return_mean"], run.metrics[-1]["length_mean"]) == (10, 10)
    assert not any(lost)


@pytest.mark.slow
def test_a_restart_in_a_worker_keeps_the_worker_and_gets_a_new_seed(tmp_path):
    run = train(
        lambda: Victim(tmp_path, {3: explode}),
        "impala",
        workers=2,
        on_env_error="restart",
        **until_replaced(tmp_path, 3),
    )
    assert (run.stop_reason, run.metrics[-1]["worker_restarts"]) == ("stopped", 0)
    assert marks(tmp_path, "closed") == marks(tmp_path, "made")


def test_an_environment_that_never_works_is_not_restarted_for_ever():
    with pytest.raises(sounder.EnvError, match="the simulator broke"):
        train(type("Broken", (Victim,), {"step": lambda *_: explode()}), on_env_error="restart")


@pytest.mark.parametrize("algo", SCHEMES)
def test_a_non_finite_gradient_never_reaches_the_weights(algo):
    def weights(run):
        return np.concatenate([part.detach().numpy().ravel() for part in run.agent.module.parameters()])

    run = train(algo=algo, steps=600, extra_loss=lambda context: context.values.sum() * np.inf)
    untouched = train(algo=getattr(sounder, algo.upper())(lr=0), steps=1)
    assert run.metrics[-1]["skipped_updates"] > 0
    np.testing.assert_array_equal(weights(run), weights(untouched))


@pytest.mark.slow
def test_workers_start_after_the_caller_has_used_pytorchs_threads():
    import torch

    torch.ones(512, 512) @ torch.ones(512, 512)
    assert train(workers=2, compiled=False, steps=256).steps == 256


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs anonymous shared memory")
def test_fast_actors_stay_a_bounded_way_ahead_and_use_no_named_shared_memory():
    lags, mapped = [], set()

    def slow_learner(update):
        lags.append(update.metrics["updates"] - 1 - update.batch.version.min())
        if len(lags) == 5:
            mapped.update(part.path for worker in workers() for part in worker.memory_maps())
        sum(range(50_000))

    train(
        algo=sounder.IMPALA(buffers=3, rollout=4, envs_per_update=2),
        workers=2,
        steps=800,
        on_update=slow_learner,
    )
    assert np.median(lags) <= 2 * 3  # At most, every buffer of both workers is ahead of a rollout.
    assert any("memfd:sounder" in path for path in mapped)
    assert not any(path.startswith("/dev/shm") for path in mapped)
