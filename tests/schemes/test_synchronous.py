import random
import time

import numpy as np
import pytest
from toy_envs import Cue, MaskedCue, Walk
from toy_training import SYNCHRONOUS, batches_of, joined, pinned, small, train, weights

import sounder
from sounder import ConfigError


@pytest.mark.parametrize("algo", SYNCHRONOUS)
def test_a_seed_fixes_the_weights_bit_for_bit(algo):
    first, again, other = (weights(train(Walk, algo, 512, seed=seed).agent) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.slow
def test_a_central_learner_gets_the_same_weights_from_any_number_of_workers():
    alone, spread = (train(Walk, "ppo", 512, envs=7, workers=workers).agent for workers in (1, 2))
    np.testing.assert_array_equal(weights(alone), weights(spread))


@pytest.mark.slow
def test_dppo_repeats_bit_for_bit_with_several_workers():
    first, again = (weights(train(Walk, "dppo", 1024, workers=2).agent) for _ in range(2))
    np.testing.assert_array_equal(first, again)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "options"),
    [
        (MaskedCue, {"workers": 2, "model": small(memory="lstm")}),
        (Walk, {"compiled": False}),
    ],
    ids=["memory", "autograd"],
)
def test_the_chiefs_step_is_the_single_process_step_on_the_joined_batch(env, options):
    # Three environments make the workers' shares unequal, and the norm is small enough to be clipped to.
    settings = {"optimizer": "sgd", "lr": 1.0, "minibatch": 24, "epochs": 3, "max_grad_norm": 0.3}
    chief = train(env, pinned("dppo", **settings), 72, envs=3, **options)
    single = train(env, pinned("ppo", **settings), 72, envs=3, **options | {"workers": 1})
    np.testing.assert_allclose(weights(chief.agent), weights(single.agent), atol=2e-5)
    assert chief.metrics[-1]["gradient_norm"] == pytest.approx(single.metrics[-1]["gradient_norm"], rel=1e-4)
    assert chief.metrics[-1]["gradient_norm"] > 0.3


@pytest.mark.slow
def test_a_quorum_goes_on_without_a_stalled_worker_which_rejoins_on_fresh_weights(tmp_path):
    release = tmp_path / "release"

    class Stalling(Cue):
        def __init__(self):
            super().__init__(visible=True)
            self.index = sounder.env_context().index

        def step(self, action):
            while self.index == 1 and not release.exists():
                time.sleep(0.01)
            if self.index == 0 and release.exists():
                time.sleep(0.002)  # Now the other worker is the faster.
            return super().step(action)

    seen = []

    def on_update(update):
        seen.append(update.batch)
        if len(seen) == 5:
            release.touch()
        if update.metrics["dropped_rollouts"] >= 2:
            update.stop()

    run = train(Stalling, pinned("dppo", quorum=1), 100_000, envs=2, workers=2, on_update=on_update)
    assert run.stop_reason == "stopped"
    assert [batch.rewards.shape[1] for batch in seen[:5]] == [1] * 5
    assert [set(batch.version) for batch in seen] == [{version} for version in range(len(seen))]
    assert run.steps == sum(batch.rewards.size for batch in seen)


def test_a_quorum_needs_enough_workers():
    with pytest.raises(ConfigError, match="quorum needs workers"):
        train(Walk, pinned("dppo", quorum=1), workers=None)
    with pytest.raises(ConfigError, match="more than workers=2"):
        train(Walk, pinned("dppo", quorum=3), workers=2)


@pytest.mark.slow
def test_every_environment_has_random_streams_of_its_own():
    class Noisy(Walk):
        def observe(self):
            return np.float32([self.np_random.random(), np.random.random(), random.random()])

    batches = batches_of(Noisy, pinned("a2c", rollout=64), 256, envs=4, workers=2)
    observations, actions = joined(batches, "observations"), joined(batches, "actions")
    for stream in (*np.moveaxis(observations, 2, 0), actions):
        assert len({column.tobytes() for column in stream.T}) == 4
