import json

import numpy as np
import pytest
from toy_envs import Cue, Endless, Match, Walk
from toy_training import ONE_OF_EACH_SCHEME, pinned, small, train, weights

import sounder
from sounder import ConfigError, Linear, SounderError


@pytest.mark.parametrize("algo", ONE_OF_EACH_SCHEME)
def test_a_run_stops_at_the_first_limit_reached(algo):
    def run(**limits):
        return train(lambda: Endless(8), pinned(algo, lr=1e-3), **limits)

    by_steps, by_target = run(steps=200, target=9), run(steps=10**6, target=8, target_window=80)
    assert (by_steps.stop_reason, by_steps.steps) == ("steps", 256)
    assert by_target.stop_reason == "target"
    assert 640 <= by_target.steps <= 1024, "the window of episodes must be full"
    by_time = run(steps=None, seconds=0.05)
    assert by_time.stop_reason == "seconds"
    assert by_time.seconds >= 0.05


def test_a_run_folder_holds_what_the_run_returned_and_without_one_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert train(Walk).path is None
    assert not list(tmp_path.iterdir())
    run = train(Walk, steps=5000, out="run")
    assert [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()] == run.metrics
    np.testing.assert_array_equal(weights(sounder.load("run")), weights(run.agent))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [(Linear(4.0, 0), [4, 3, 2, 1]), (Linear(3.0, 1, over=128), [3, 2, 1, 1]), (2.0, [2] * 4)],
)
def test_the_learning_rate_follows_its_schedule(schedule, rates):
    # Under SGD, a clipped gradient moves the weights by the rate times the norm that it was clipped to.
    def algo(lr):
        return pinned("a2c", lr=lr, optimizer="sgd", max_grad_norm=0.01)

    path = [weights(train(Walk, algo(0)).agent)]
    train(Walk, algo(schedule), 256, on_update=lambda update: path.append(weights(update.agent)))
    np.testing.assert_allclose(np.linalg.norm(np.diff(path, axis=0), axis=1) / 0.01, rates, rtol=1e-3)


def test_only_a_default_schedule_may_have_nothing_to_span():
    with pytest.raises(ConfigError, match="nothing to span"):
        train(Walk, pinned("ppo", lr=Linear(1e-3)), None, target=1)
    assert train(lambda: Endless(1), sounder.A2C(), None, target=1).metrics[-1]["lr"] > 0


@pytest.mark.parametrize("form", ["agent", "folder", "file"])
def test_init_starts_from_an_agent_with_its_normaliser(form, tmp_path):
    def env():
        return Cue(2, visible=True, offset=1000.0)

    first = train(env, steps=2000, out=tmp_path / "run")
    start = {"agent": first.agent, "folder": first.path, "file": first.agent.save(tmp_path / "agent")}[form]
    second = train(env, pinned("a3c", lr=0), 64, init=start)
    np.testing.assert_array_equal(weights(second.agent), weights(first.agent))
    assert second.metrics[-1]["return_mean"] > 0.9
    assert second.steps == 64


@pytest.mark.parametrize("then", ["a2c", "ppo"])
def test_init_takes_what_the_model_leaves_unset_from_the_agent(then):
    model = sounder.Model(hidden=(8,))
    agent = train("Pendulum-v1", "a2c", 8, model=model).agent
    run = train("Pendulum-v1", pinned(then, lr=0), 8, model=model, init=agent)
    np.testing.assert_array_equal(weights(run.agent), weights(agent))


def test_init_leaves_the_agent_as_it_was_and_refuses_what_does_not_fit():
    agent = train(Walk).agent
    before = agent.value([1, 1, 1])
    assert train(Walk, init=agent).agent.value([1, 1, 1]) != agent.value([1, 1, 1]) == before
    for arguments, message in [
        ({"env": Match}, "cannot go on in Match"),
        ({"algo": "nstep-q"}, "this algorithm needs action values"),
        ({"model": small(hidden=(3,))}, "saved agent's model is"),
    ]:
        with pytest.raises(ConfigError, match=message):
            train(**{"env": Walk, "init": agent} | arguments)


def test_init_sets_a_log_std_that_differs_and_a_resume_refuses_one(tmp_path):
    def log_std(**options):
        return train("Pendulum-v1", pinned("ppo", lr=0), 8, **options).agent.state_dict()["log_std"].item()

    agent = train("Pendulum-v1", model=small(log_std=-1)).agent
    learnt = agent.state_dict()["log_std"].item()
    assert log_std(init=agent, model=small(log_std=-1)) == learnt != -1
    assert log_std(init=agent, model=sounder.Model(hidden=(16,), memory_size=16)) == learnt
    assert log_std(init=agent, model=small(log_std=-3), out=tmp_path) == -3
    assert log_std(init=agent, model=small(log_std=-3), out=tmp_path, resume="auto") == -3
    with pytest.raises(ConfigError, match="began with log_std=-3"):
        sounder.resume(tmp_path, model=small(log_std=-2))


def test_init_drops_the_agents_reward_scale_if_rewards_are_not_to_be_normalised():
    agent = train(Walk).agent
    run = train(Walk, pinned("ppo", normalize_rewards=False), 8, init=agent)
    assert run.agent._policy.scaling.reward == 1 != agent._policy.scaling.reward


@pytest.mark.parametrize("algo", ["a3c", "ppo"])
def test_a_hook_sees_every_column_of_a_row_and_changes_none(algo):
    def untimed(row):
        return {name: value for name, value in row.items() if not ("time_" in name or "second" in name)}

    seen, options = {}, {"steps": 2048, "eval_every": 1024, "eval_episodes": 1}
    run = train(Walk, algo, on_update=lambda update: seen.update({update.steps: update.metrics}), **options)
    rows = [untimed(row) for row in run.metrics]
    assert [untimed(seen[row["steps"]]) for row in rows] == rows
    assert {"eval_return", "weight_change", "duplicate_envs"} <= rows[0].keys()
    if algo == "ppo":
        assert [untimed(row) for row in train(Walk, algo, **options).metrics] == rows


@pytest.mark.parametrize("algo", ONE_OF_EACH_SCHEME)
def test_on_update_sees_copies_and_can_stop_the_run(algo):
    updates = []

    def on_update(update):
        updates.append((update, update.batch, update.agent, update.metrics))
        if len(updates) == 3:
            update.stop()

    run = train(Walk, algo, 10**6, on_update=on_update)
    (first, batch, agent, _), _, (last, last_batch, last_agent, metrics) = updates
    assert (run.stop_reason, run.steps, metrics["steps"]) == ("stopped", last.steps, last.steps)
    assert first.steps < last.steps
    assert batch.observations.shape == (8, 8, 3)
    assert not np.array_equal(batch.observations, last_batch.observations)
    assert not np.array_equal(weights(agent), weights(last_agent))
    np.testing.assert_array_equal(weights(last_agent), weights(run.agent))


def test_an_update_cannot_be_read_after_its_hook():
    updates = []
    train(Walk, on_update=updates.append)
    with pytest.raises(SounderError, match="This update is over"):
        updates[0].batch  # noqa: B018


@pytest.mark.parametrize("algo", [*ONE_OF_EACH_SCHEME, "trpo", "nstep-q"])
def test_an_extra_loss_is_optimised_and_logged(algo):
    def prefer_the_second(context):
        context.log("samples", len(context.values))
        return 10 * (context.action_parameters[:, 0] - context.action_parameters[:, 1] + 3).square().mean()

    run = train(lambda: Endless(3), algo, 2000, extra_loss=prefer_the_second)
    assert run.agent.act([0]) == 1
    assert run.metrics[-1]["samples"] >= 64


def test_an_extra_loss_sees_the_samples_behind_its_outputs():
    def check(context):
        batch, index = context.batch, context.index
        np.testing.assert_array_equal(context.observations, batch.observations[index])
        np.testing.assert_allclose(context.log_probs.detach(), batch.log_probs[index], atol=1e-5)
        np.testing.assert_allclose(context.values.detach(), batch.values[index], atol=1e-5)
        np.testing.assert_array_equal(context.advantages, batch.advantages[index])
        context.log("entropy_seen", context.entropy.mean())

    row = train(
        Walk, pinned("ppo", lr=0, minibatch=16, normalize_observations=False), extra_loss=check
    ).metrics[-1]
    assert row["entropy_seen"] == pytest.approx(row["entropy"])


@pytest.mark.parametrize("steps", [1e3, "1k", "1e3", "1_000", "0.001M", np.int64(1000)])
def test_numbers_may_be_written_in_many_ways(steps):
    assert train(Walk, pinned("a2c", rollout=25), steps).steps == 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algo": "pop"}, "Did you mean 'ppo'"),
        ({"env": "Cartpole-v1"}, "Did you mean 'CartPole-v1'"),
        ({"worker": 2}, "Did you mean 'workers'"),
        ({"lr": 0.1}, r"pass algo=sounder\.PPO\(lr="),
        ({"steps": -1}, "steps must be a whole number"),
        ({"steps": 1.5}, "steps must be a whole number"),
        ({"envs": 2, "workers": 3}, "Every worker needs an environment"),
        ({"env": 3}, "env must be"),
        ({"on_update": 3}, "must be a function"),
        ({"compiled": True, "extra_loss": print}, "extra_loss prints"),
        ({"algo": sounder.IMPALA(buffers=10**12)}, "buffers for each of .* GB"),
        ({"algo": sounder.PPO(epochs=10**12)}, "epochs over .* GB"),
        ({"algo": sounder.APPO(epochs=10**12)}, "epochs over .* GB"),
        ({"algo": sounder.TRPO(epochs=10**12)}, "epochs over .* GB"),
        ({"model": small(memory="lstm", memory_layers=10**12)}, "this model would take .* GB"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, r"sees \d+ CUDA devices"),
        ({"device": "cuda", "algo": "a3c"}, "central learner"),
    ],
)
def test_a_mistake_is_explained_and_leaves_no_folder(arguments, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        sounder.train(**{"env": Walk, "steps": 10, "out": tmp_path / "run"} | arguments)
    assert not (tmp_path / "run").exists()


def test_a_misspelt_or_impossible_setting_is_explained():
    with pytest.raises(ConfigError, match="Did you mean 'lr'"):
        sounder.PPO(learning_rate=0.1)
    with pytest.raises(ConfigError, match="gamma must be a number from 0 to 1"):
        sounder.A3C(gamma=1.5)
    with pytest.raises(ConfigError, match="Did you mean 'lstm'"):
        sounder.Model(memory="ltsm")
    with pytest.raises(ConfigError, match="must return one number"):
        train(Walk, extra_loss=lambda context: context.values)


@pytest.mark.gpu
@pytest.mark.parametrize("algo", ["ppo", "impala", "trpo"])
def test_a_gpu_learns_what_the_cpu_does(algo):
    cpu, gpu = (train(Walk, algo, model=small(memory="gru"), device=device) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(weights(gpu.agent), weights(cpu.agent), atol=2e-3)
