import time

import numpy as np
import pytest
from toy_envs import Endless, Match, Walk
from toy_training import batches_of, pinned, small, train, weights

import sounder
from sounder import ConfigError
from sounder._compiler.engines.optimizer import Optimizer
from sounder._schemes.hogwild_worker import HogwildWorker
from sounder._workers.inline import InlinePool

PLAIN = {"normalize_observations": False, "normalize_rewards": False}


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("lock", [False, True])
def test_each_hogwild_update_applies_exactly_its_own_gradient(lock, compiled):
    # Unclipped SGD shows a gradient that piles up, and A2C is the same update without sharing.
    settings = PLAIN | {"optimizer": "sgd", "lr": 0.01, "max_grad_norm": np.inf}
    shared = train(Walk, pinned("a3c", lock=lock, **settings), 256, compiled=compiled)
    alone = train(Walk, pinned("a2c", **settings), 256, compiled=compiled)
    np.testing.assert_array_equal(weights(shared.agent), weights(alone.agent))


def test_a_hogwild_worker_computes_on_its_own_copy_of_the_weights(monkeypatch):
    update, moved = HogwildWorker._update, []

    def watched(worker, matches):
        shared = worker._links[0].shared["weights"]
        before = shared.copy()
        batches = update(worker, matches)
        np.testing.assert_array_equal(worker.policies[0].weights, before)
        moved.append(not np.array_equal(shared, before))
        return batches

    monkeypatch.setattr(HogwildWorker, "_update", watched)
    train(Walk, "a3c", 256)
    assert moved == [True] * 4


@pytest.mark.parametrize("lock", [False, True])
def test_with_a_lock_every_read_and_update_of_the_shared_weights_is_inside_it(lock, monkeypatch):
    events, apply = [], Optimizer.apply

    class Recording:
        def __enter__(self):
            events.append("(")

        def __exit__(self, *_):
            events.append(")")

    monkeypatch.setattr(InlinePool, "lock", lambda pool: Recording())
    monkeypatch.setattr(Optimizer, "apply", lambda *arguments: (events.append("step"), apply(*arguments)))
    run = train(Walk, pinned("a3c", lock=lock), 128)
    assert (run.metrics[-1]["updates"], run.metrics[-1]["weight_change"] > 0) == (2, True)
    assert "".join(events) == ("()(step)()(step)()" if lock else "")  # Without it, the kernel takes the step.


@pytest.mark.slow
def test_workers_with_a_users_encoder_draw_different_numbers_from_pytorch():
    import torch  # Not at the top: workers that import this module would take seconds longer.

    class Noisy(Endless):
        def step(self, action):
            self.reward = torch.rand(()).item()
            return super().step(action)

    model = small(encoder=lambda space: torch.nn.Linear(1, 2))
    batches = batches_of(Noisy, pinned("impala", buffers=1), 16, envs=2, workers=2, model=model)
    assert len(np.unique(batches[0].rewards)) == 16


@pytest.mark.slow
@pytest.mark.parametrize(
    "algo",
    [
        pinned("a3c", lock=True, envs_per_update=1, optimizer="rmsprop", lr=2e-3),
        "nstep-q",
        "appo",
    ],
    ids=["a3c as in the paper, locked", "nstep-q", "appo"],
)
def test_two_workers_learn_together(algo):
    run = train(Match, algo, 12_000, envs=16, workers=2)
    assert Match().worst_score(run.agent) == 1
    assert run.metrics[-1]["episodes"] == run.steps
    assert 12_000 <= run.steps < 12_300


@pytest.mark.parametrize(("envs_per_update", "updates"), [(1, 32), (4, 8), (100, 4)])
def test_a_gradient_covers_envs_per_update(envs_per_update, updates):
    assert train(Walk, pinned("a3c", envs_per_update=envs_per_update), 256).metrics[-1]["updates"] == updates


@pytest.mark.slow
def test_the_lag_of_fast_actors_is_bounded_and_reported():
    lags = []

    def slow_learner(update):
        lags.append(len(lags) - update.batch.version)
        time.sleep(0.005)

    run = train(Walk, pinned("impala", buffers=3), 30 * 64, workers=2, on_update=slow_learner)
    assert (len(lags), run.steps) == (30, 30 * 64)
    assert np.min(lags) == 0
    # An actor that the system sets aside returns one old rollout, but the buffers bound the total.
    assert 0 < np.mean(lags) <= 3
    assert run.metrics[-1]["policy_lag"] == pytest.approx(np.mean(lags))


@pytest.mark.parametrize(("interval", "expected"), [(10**9, 1), (4000, 1.9), (200, 10)])
def test_n_step_q_bootstraps_from_a_target_network_that_follows_on_its_interval(interval, expected):
    # The first target is 0 everywhere, and each refresh adds one more discounted reward.
    settings = PLAIN | {"rollout": 1, "target_interval": interval, "final_epsilons": (1,), "lr": 0.2}
    agent = train(Endless, pinned("nstep-q", optimizer="sgd", **settings), 7900).agent
    assert agent.value([0]) == pytest.approx(expected, rel=0.05)


@pytest.mark.slow
def test_each_n_step_q_worker_ends_on_its_own_epsilon():
    class Labelled(Endless):
        def __init__(self):
            super().__init__(reward=float(sounder.env_context().index // 8))

    algo = pinned("nstep-q", lr=0, rollout=32, final_epsilons=(0.0, 0.6), exploration_steps=1)
    explored = {0: [], 1: []}

    def on_update(update):
        explored[update.batch.rewards[0, 0]].append(update.batch.actions.mean())
        if min(map(len, explored.values())) >= 8:
            update.stop()

    train(Labelled, algo, 10**7, envs=16, workers=2, on_update=on_update)
    assert np.mean(explored[0][3:]) == 0
    assert np.mean(explored[1][3:]) == pytest.approx(0.6 / 2, abs=0.06)


def test_epsilon_starts_at_one():
    batch = batches_of(Endless, pinned("nstep-q", lr=0, rollout=100), 800)[0]
    assert batch.actions.mean() == pytest.approx(0.5, abs=0.06)


def test_n_step_q_refuses_continuous_actions():
    with pytest.raises(ConfigError, match="needs discrete actions"):
        train("Pendulum-v1", "nstep-q", workers=2)
