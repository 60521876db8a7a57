"""Trainers that are stepped by hand, several in one process."""

import contextlib
import random
import signal
import sys
import time

import numpy as np
import pytest
from toy_envs import Endless
from toy_training import pinned, small, train, weights

import sounder
from sounder._training.config import read_config
from sounder._training.launch import open_trainer


class Noisy(Endless):
    """Its reward comes from the global generators."""

    def __init__(self):
        super().__init__(limit=4)

    def step(self, action):
        self.reward = random.random() + np.random.rand()
        return super().step(action)


def config(env, algo="a2c", **settings):
    return read_config(env, pinned(algo), **{"envs": 8, "workers": 1, "model": small()} | settings)


def outcome(run):
    return (
        run.steps,
        [(row["return_mean"], row.get("eval_return")) for row in run.metrics],
        weights(run.agent).tolist(),
    )


def test_interleaved_trainers_give_the_results_that_each_gives_alone(tmp_path):
    def settings(seed):
        return {"seed": seed, "on_update": lambda update: np.random.rand(), "eval_every": 300}

    cases = [("ppo", 640, 1), ("dqn", 960, 2), ("a3c", 2400, 3)]
    alone = [outcome(train(Noisy, algo, steps, **settings(seed))) for algo, steps, seed in cases]

    mine = np.random.RandomState(7)
    np.random.seed(7)
    with contextlib.ExitStack() as stack:
        trainers = [
            stack.enter_context(
                open_trainer(config(Noisy, algo, steps=steps, out=tmp_path / algo, **settings(seed)))
            )
            for algo, steps, seed in cases
        ]
        for trainer in trainers:
            trainer.start()
        while going := [trainer for trainer in trainers if not trainer.stop_reason]:
            for trainer in going:
                trainer.step()
                assert np.random.rand() == mine.rand()
        runs = [trainer.result() for trainer in trainers]
    assert list(map(outcome, runs)) == alone
    for run in runs:
        assert weights(sounder.load(run.path)).tolist() == weights(run.agent).tolist()


def test_a_trainer_leaves_signals_and_streams_alone_and_counts_only_its_own_time():
    def process():
        return sys.stdout, sys.stderr, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    before, inside = process(), []
    with open_trainer(
        config(Endless, steps=6400, on_update=lambda update: inside.append(process()))
    ) as trainer:
        trainer.start()
        trainer.step()
        seconds = trainer.log.seconds
        time.sleep(0.01)
        assert trainer.log.seconds == seconds
        trainer.step()
        assert (trainer.log.seconds > seconds, trainer.steps, trainer.stop_reason) == (True, 128, None)
    assert inside == [before, before]


def test_hooks_in_a_list_run_in_order_are_recorded_and_are_asked_for_again(tmp_path):
    calls = []

    def first(update):
        calls.append(("first", update.steps))
        update.log("mine", 2)
        update.stop()

    def second(update):
        calls.append(("second", update.metrics["mine"]))

    assert train(Endless, on_update=[first, second], out=tmp_path).stop_reason == "stopped"
    assert 'on_update = "first, second"' in (tmp_path / "config.toml").read_text()
    with pytest.raises(sounder.ConfigError, match=r"on_update \(first, second\)"):
        sounder.resume(tmp_path, env=Endless)
    sounder.resume(tmp_path, env=Endless, on_update=(first, second), progress=False)
    assert calls == [("first", 64), ("second", 2), ("first", 128), ("second", 2)]
    with pytest.raises(sounder.ConfigError, match="a function or a list of functions"):
        train(Endless, on_update=[first, 3])
