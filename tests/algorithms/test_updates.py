"""What each update does, beyond arriving at the answer."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from toy_envs import MaskedCue, Match, Walk
from toy_training import ALL, pinned, small, train, weights

import sounder
from sounder._algorithms import trpo
from sounder._algorithms.trpo import conjugate_gradient
from sounder._schemes import hogwild_worker

RAW = {"normalize_observations": False, "normalize_rewards": False}


def policy_weights(agent):
    views = agent._policy.network.graph.layout.views(weights(agent))
    return np.concatenate(
        [view.ravel() for name, view in views.items() if name.startswith(("actor", "policy"))]
    )


@pytest.mark.parametrize("algo", ["a2c", "dppo", "trpo"])
@pytest.mark.parametrize("memory", [None, "lstm"])
def test_the_first_ratio_is_one(algo, memory):
    run = train(MaskedCue, algo, 768, model=small(memory=memory, feedback=True))
    assert run.metrics[-1]["first_ratio_error"] < 1e-4


@pytest.mark.parametrize("algo", ["ppo", "dppo"])
@pytest.mark.parametrize(("memory", "minibatch"), [(None, 21), (None, 1), ("lstm", 16), ("lstm", 3)])
def test_every_sample_is_used_once_an_epoch_against_fixed_old_probabilities(algo, memory, minibatch):
    steps = []

    def watch(context):
        ratios = (context.log_probs.detach().numpy() - context.batch.log_probs[context.index]) != 0
        steps.append((np.ravel_multi_index(context.index, (8, 4)), context.batch.log_probs, ratios))

    train(
        Walk,
        pinned(algo, epochs=2, minibatch=minibatch),
        32,
        envs=4,
        model=small(memory=memory),
        extra_loss=watch,
    )
    rows, old, ratios = zip(*steps, strict=True)
    first, second = np.concatenate(rows).reshape(2, 32)
    assert sorted(first) == sorted(second) == list(range(32))
    assert len(steps) >= 4
    assert all(np.array_equal(log_probs, old[0]) for log_probs in old)
    assert ratios[-1].any()


@pytest.mark.parametrize(
    ("algo", "memory"),
    [
        ("a3c", None),
        ("nstep-q", "lstm"),
        ("ppo", "lstm"),
        ("dppo", None),
        ("impala", "lstm"),
        ("trpo", None),
        ("trpo", "lstm"),
    ],
)
def test_both_paths_train_to_the_same_weights(algo, memory, monkeypatch):
    monkeypatch.setattr(hogwild_worker, "_SHIFT_SECONDS", np.inf)  # Or the slower path reports more often.
    settings, model = pinned(algo, optimizer="sgd", lr=0.1), small(memory=memory)
    compiled, autograd = (train(Walk, settings, model=model, compiled=flag).agent for flag in (True, False))
    np.testing.assert_allclose(weights(compiled), weights(autograd), atol=2e-4)


@pytest.mark.parametrize("minibatch", [700, 5000, 10**6])
def test_a_long_epoch_in_the_fused_loop_takes_the_same_steps_as_autograd(minibatch):
    settings = pinned("ppo", optimizer="sgd", lr=0.1, rollout=300, minibatch=minibatch)
    compiled, autograd = (train(Walk, settings, 1, envs=32, compiled=flag) for flag in (True, False))
    np.testing.assert_allclose(weights(compiled.agent), weights(autograd.agent), atol=1e-4)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("algo", ["a3c", "ppo", "dppo", "trpo"])
def test_each_step_takes_lr_times_weight_decay_off_the_weights(algo, compiled):
    # A gradient clipped to almost nothing leaves only the decay. TRPO's optimizer has only the critic.
    settings = {"optimizer": "sgd", "lr": 0.01, "max_grad_norm": 1e-12}
    plain, decayed = (
        train(Match, pinned(algo, **settings, weight_decay=decay), 1, compiled=compiled).agent
        for decay in (0, 10)
    )
    steps = {"ppo": 2, "dppo": 2, "trpo": 16}.get(algo, 1)
    before, after = (agent._policy.network.graph.layout.views(weights(agent)) for agent in (plain, decayed))
    for name in before:
        share = 1 if algo == "trpo" and name.startswith(("actor", "policy")) else 0.9**steps
        np.testing.assert_allclose(after[name], share * before[name], atol=1e-6, err_msg=name)


def test_clipping_holds_the_policy_near_the_old_one():
    def kl(clip):
        return train(Match, pinned("ppo", epochs=30, clip=clip, lr=3e-3), 64).metrics[-1]["kl"]

    assert kl(0.05) < kl(100) / 5


def test_the_kl_objective_learns():
    run = train(Match, pinned("ppo", objective="kl", target_kl=0.02), 2000)
    assert Match().worst_score(run.agent) == 1
    assert run.metrics[-1]["clip_fraction"] == 0


@pytest.mark.parametrize("algo", ["ppo", "dppo"])
@pytest.mark.parametrize(("target", "penalties"), [(1e-9, [1, 2, 4]), (1e3, [1, 0.5, 0.25])])
def test_the_kl_penalty_adapts_towards_its_target(algo, target, penalties):
    run = train(Match, pinned(algo, objective="kl", target_kl=target), 3 * 64)
    assert run.metrics[-1]["kl_penalty"] == pytest.approx(np.mean(penalties))


@pytest.mark.parametrize("objective", ["clip", "kl"])
@pytest.mark.parametrize(("target", "epochs"), [(1e-7, 2), (1e3, 9)])
def test_an_update_stops_early_when_well_past_its_target_kl(objective, target, epochs):
    steps = []
    train(Match, pinned("ppo", objective=objective, target_kl=target, epochs=9), 64, extra_loss=steps.append)
    assert len(steps) == epochs


def test_reinforce_weighs_each_step_by_its_own_monte_carlo_return():
    seen = []
    algo = pinned("reinforce", rollout=30, normalize_advantages=False, **RAW)
    train(Walk, algo, 30, envs=1, extra_loss=lambda c: seen.append((c.batch, c.returns, c.advantages)))
    ((batch, returns, advantages),) = seen
    ends = np.flatnonzero(batch.terminated | batch.truncated)
    finished = [(a + 1, b + 1) for a, b in zip([-1, *ends], ends, strict=False) if batch.terminated[b, 0]]
    assert finished
    for first, last in finished:
        for t in range(first, last):
            assert returns[t] == pytest.approx(
                batch.rewards[t:last, 0] @ 0.9 ** np.arange(last - t), abs=1e-5
            )
    np.testing.assert_allclose(advantages, returns.numpy() - batch.values[:, 0], atol=1e-5)


@pytest.mark.parametrize(("corrected", "plain"), [("impala", "a2c"), ("appo", "ppo")])
def test_without_lag_v_trace_changes_nothing(corrected, plain):
    first, second = train(Walk, pinned(corrected, buffers=1)), train(Walk, plain)
    np.testing.assert_allclose(weights(first.agent), weights(second.agent), atol=1e-4)


def test_conjugate_gradient_solves_and_stops_at_negative_curvature():
    rng = np.random.default_rng(0)
    root, b = rng.normal(size=(5, 5)), rng.normal(size=5)
    matrix = root @ root.T + np.eye(5)
    np.testing.assert_allclose(conjugate_gradient(matrix.__matmul__, b, 5), np.linalg.solve(matrix, b))
    assert not conjugate_gradient((-matrix).__matmul__, b, 5).any()


def test_conjugate_gradient_takes_no_step_where_the_gradient_is_too_faint_to_square():
    faint = np.full(3, 1e-24, np.float32)
    with np.errstate(invalid="raise"):
        assert not conjugate_gradient(lambda vector: 1e6 * vector, faint, 5).any()


@pytest.mark.parametrize("actions", [None, Box(-1, 1, (2,))])
def test_a_trpo_step_nearly_fills_its_trust_region(actions):
    row = train(Match(action_space=actions), pinned("trpo", target_kl=0.004, damping=1e-3), 256).metrics[-1]
    assert 0.002 < row["kl"] <= 0.004
    assert row["line_search_failed"] == 0


@pytest.mark.parametrize("model", [small(), small(encoder=lambda space: torch.nn.Linear(3, 3))])
@pytest.mark.parametrize("fault", ["uphill", "negative curvature"])
def test_trpo_leaves_the_policy_alone_when_no_step_is_good(fault, model, monkeypatch):
    fisher = sounder.Learner.fisher
    if fault == "uphill":
        monkeypatch.setattr(trpo, "conjugate_gradient", lambda *given: -conjugate_gradient(*given))
    else:
        monkeypatch.setattr(sounder.Learner, "fisher", lambda *given: lambda v: -fisher(*given)(v) - v)
    before, after = train(Match, pinned("a2c", lr=0), model=model), train(Match, "trpo", model=model)
    np.testing.assert_array_equal(policy_weights(after.agent), policy_weights(before.agent))
    assert not np.array_equal(weights(after.agent), weights(before.agent)), "the critic still learns"
    assert after.metrics[-1]["line_search_failed"] == 1


@pytest.mark.parametrize("algo", ALL)
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_default_settings_are_complete(algo, env):
    if (algo, env) == ("nstep-q", "Pendulum-v1"):
        env = "Acrobot-v1"
    run = sounder.train(env, algo, steps=1, workers=1, progress=False)
    assert run.metrics[-1]["gradient_norm"] > 0


@pytest.mark.parametrize("scheme_name", ["synchronous", "distributed", "actor_learner", "hogwild"])
def test_a_users_algorithm_runs_under_every_scheme(scheme_name, tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Greedy(sounder.Algorithm):
        scheme = scheme_name
        bonus: float = 0.5

        def update(self, learner, batch):
            batch.advantages[:], batch.returns[:] = batch.rewards - self.bonus, batch.rewards
            learner.step(batch, sounder.Loss("likelihood"))
            learner.log("bonus", self.bonus)

    run = train(Match, Greedy(bonus=0.25, lr=0.01, rollout=8), 2000, out=tmp_path)
    assert Match().worst_score(sounder.load(tmp_path)) == 1
    assert run.metrics[-1]["bonus"] == 0.25
