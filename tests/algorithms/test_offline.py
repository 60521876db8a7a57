"""Learning from a log with no environment, on tasks whose right answer is known."""

import dataclasses
import functools
import tomllib

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from toy_envs import Cue, Endless, MaskedCue, Match
from toy_training import small, weights

import sounder
from sounder import BC, IQL, TD3BC
from sounder._cli import main

QUICK = {"lr": sounder.Linear(1e-2), "minibatch": 64, "tau": 0.1}
VISIBLE = functools.partial(Cue, length=3, visible=True, offset=1000.0)
LOPSIDED = Match(Dict(a=Discrete(3), b=Box(-9, 9, (2,))), Box(0, 400, (1,)))


@functools.cache
def random_log(env, steps=900):
    return sounder.record("random", env, steps=steps)


def train(data, algo=IQL, steps=400, **options):
    algo = algo(**QUICK) if isinstance(algo, type) else algo
    model = None if "init" in options else small(activation="relu", hidden=(32,))
    return sounder.train(data, algo, steps=steps, **{"model": model, "progress": False} | options)


def arrays(rewards, actions=(0, 1), **more):
    """Return a log of 200 steps with one observation, in which the given rewards and actions take turns."""
    columns = {"rewards": rewards, "actions": actions} | more
    return {"observations": np.zeros((200, 1))} | {name: np.resize(x, 200) for name, x in columns.items()}


def test_iql_finds_the_best_play_in_a_random_log_which_cloning_only_copies():
    iql, clone = (train(random_log(VISIBLE), kind) for kind in (IQL, BC))
    assert (iql.steps, iql.findings, clone.findings) == (400, [], [])
    assert sounder.evaluate(iql.agent, VISIBLE, episodes=20).mean == 1
    assert sounder.evaluate(clone.agent, VISIBLE, episodes=200, deterministic=False).mean < 0.65


@pytest.mark.parametrize(
    ("algo", "env"),
    [
        (IQL, LOPSIDED),
        (TD3BC(**QUICK, policy_cloning=0.1), LOPSIDED),
        (IQL, Match(action_space=MultiDiscrete([2, 3], start=[-1, 4]))),
    ],
)
def test_the_best_action_is_found_in_any_space(algo, env):
    assert env.worst_score(train(random_log(env), algo).agent) > 0.8


@pytest.mark.parametrize("max_weight", [1.5, 100])
def test_iql_clones_each_action_by_its_capped_weight(max_weight):
    """One step in ten takes the action that pays, so advantages have a deviation of 0.3."""
    pays = np.arange(10) == 0
    log = arrays(pays * 1.0, pays * 1, terminations=[True])
    agent = train(log, IQL(**QUICK | {"minibatch": 512}, beta=0.6, max_weight=max_weight)).agent
    chance = 0.1
    for _ in range(50):
        weights = np.exp(0.6 * (pays - chance) / 0.3).clip(max=max_weight)
        chance = weights[0] / weights.sum()
    drawn, _ = agent.act_batch(np.zeros((4000, 1)), deterministic=False)
    assert np.mean(drawn) == pytest.approx(chance, abs=0.04)


def test_iql_learns_with_memory_masks_and_mixed_actions():
    agent = train(random_log(MaskedCue), IQL(**QUICK, sequence=4, burn_in=2), model=small(memory="gru")).agent
    assert sounder.evaluate(agent, MaskedCue, episodes=20).mean == 1


@pytest.mark.parametrize("kind", [IQL, TD3BC, BC])
@pytest.mark.parametrize(("flag", "value"), [("truncations", 10), ("terminations", 1)])
def test_a_time_limit_is_not_the_end_of_the_world(kind, flag, value):
    log = arrays([1.0], [-1.0, 1.0], **{flag: [True]}, next_observations=[0.0])
    algo = kind(**QUICK, gamma=0.9, center_rewards=False, **({"critic_cloning": 0} if kind is TD3BC else {}))
    agent = train(log, algo, 800).agent
    assert agent.value(np.zeros(1)) == pytest.approx(value, rel=0.1)


@pytest.mark.parametrize(("repeats", "n_step"), [(1, 2), (4, 10)])
def test_targets_are_short_where_the_log_is_random_play(repeats, n_step, tmp_path):
    actions = np.random.default_rng(0).integers(3, size=200).repeat(repeats)
    train(arrays([0.0, 1.0], actions), steps=0, out=tmp_path)
    assert tomllib.loads((tmp_path / "config.toml").read_text())["algo"]["n_step"] == n_step


def test_iql_stays_finite_where_all_logged_actions_are_equally_bad():
    log = arrays([0.0, 1.0], [0.5], terminations=[True]) | {
        "observations": np.linspace(0, 1e-4, 200)[:, None]
    }
    data = sounder.Dataset(log, action_space=Box(-1, 1, (1,)))
    runs = [train(data, IQL(**QUICK, normalize_observations=False), 300, seed=seed) for seed in range(3)]
    assert [run.metrics[-1]["skipped_updates"] for run in runs] == [0, 0, 0]


@pytest.mark.parametrize("kind", [IQL, TD3BC])
def test_the_scale_of_rewards_changes_nothing(kind):
    log = random_log(LOPSIDED)
    parts = {
        "observations": log.observations,
        "actions": log.actions,
        "terminations": np.ones(len(log), bool),
    }
    small_ones, large_ones = (
        train(parts | {"rewards": log.rewards * 2.0**power}, kind, 200).agent for power in (-20, 20)
    )
    np.testing.assert_allclose(weights(small_ones), weights(large_ones), atol=1e-4)


def test_the_users_own_network_learns_from_a_log():
    import torch

    def encoder(space):
        return torch.nn.Sequential(torch.nn.Linear(space.shape[0], 16), torch.nn.Tanh())

    env = functools.partial(Cue, length=2, visible=True)
    agent = train(random_log(env), model=small(encoder=encoder)).agent
    assert sounder.evaluate(agent, env, episodes=20).mean == 1


def test_a_run_shows_its_log_is_evaluated_resumed_reported_and_exported(tmp_path, capsys):
    path, out = random_log(VISIBLE).save(tmp_path / "log.safetensors"), tmp_path / "run"
    run = train(path, eval_env=VISIBLE, eval_every=200, out=out, progress=True)
    assert "900 steps in 300 episodes" in capsys.readouterr().err
    assert [(row["steps"], row["eval_return"]) for row in run.metrics if "eval_return" in row][-1] == (400, 1)
    config = tomllib.loads((out / "config.toml").read_text())
    assert (config["data"], config["algo"]["name"]) == (str(path), "iql")
    resumed = sounder.resume(out, steps=500, eval_env=VISIBLE, progress=False)
    assert (resumed.steps, resumed.metrics[: len(run.metrics)]) == (500, run.metrics)
    assert sounder.evaluate(sounder.load(out), VISIBLE).mean == 1
    assert main(["report", str(out), "--out", str(tmp_path / "page.html")]) == 0
    assert "eval_return" in (tmp_path / "page.html").read_text()
    resumed.agent.export(tmp_path / "agent.py")


def test_a_resumed_run_asks_for_a_log_that_had_no_file_and_says_if_it_is_another(tmp_path):
    train(log := arrays([0.0, 1.0]), steps=100, out=tmp_path)
    with pytest.raises(sounder.ConfigError, match="Pass it again: data="):
        sounder.resume(tmp_path, steps=200)
    assert sounder.resume(tmp_path, data=log, steps=200, progress=False).steps == 200
    with pytest.warns(UserWarning, match="not the log that the run has learnt from"):
        sounder.resume(tmp_path, data=arrays([1.0, 0.0]), steps=300, progress=False)


def test_the_command_learns_from_a_file_and_repeats_a_run_from_its_config(tmp_path):
    np.savez(log := tmp_path / "log.npz", heat=np.zeros(200), valve=[0, 1] * 100, profit=[0.0, 1.0] * 100)
    command = [
        "train",
        "iql",
        str(log),
        "--observations",
        "heat",
        "--actions",
        "valve",
        "--rewards",
        "profit",
    ]
    first, second = tmp_path / "first", tmp_path / "second"
    assert main([*command, "--steps", "200", "--hidden", "16", "--lr", "0.01", "--out", str(first)]) == 0
    assert main([*command[:3], "--config", str(first / "config.toml"), "--out", str(second)]) == 0
    assert (weights(sounder.load(first)) == weights(sounder.load(second))).all()
    assert sounder.load(first).act(sounder.load(first).observation_space.sample() * 0) == 1
    assert main(["resume", str(first), "--steps", "300"]) == 0
    assert (
        main(["resume", str(first), "--data", str(log.rename(tmp_path / "moved.npz")), "--steps", "400"]) == 0
    )


@pytest.mark.filterwarnings("error:This is not the log")
def test_a_file_is_read_again_by_all_the_arguments_that_it_was_read_by(tmp_path):
    np.savez(log := tmp_path / "log.npz", obs=np.zeros(20), valve=[0.0, 0.5] * 10, reward=np.arange(20.0))
    arguments = {
        "actions": ["valve"],
        "action_space": Box(-2, 2, (1,)),
        "reward_first": True,
        "terminations": True,
    }
    train(sounder.Dataset(log, **arguments), BC, 100, out=tmp_path / "run")
    assert sounder.resume(tmp_path / "run", steps=200, progress=False).agent.action_space == Box(-2, 2, (1,))


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Optimist(IQL):
    """It adds `bias` to every reward."""

    bias: float = 0.0

    def loss(self, steps, beta=0.0):
        values = steps.chosen(steps.critics()[0])
        steps.log("q_mean", values)
        steps.log("advantage_variance", 0 * values)
        return (values - steps.bootstrap(steps.critics(target=True)[0].mean(-1)) - self.bias).square()


@pytest.mark.parametrize(
    ("log", "algo", "codes"),
    [
        (arrays([0.0, 1.0], [1]), IQL, ["one_action_only"]),
        (arrays([2.0]), IQL, ["rewards_never_vary"]),
        (arrays([2.0], terminations=[False, False, True]), IQL, []),
        (arrays([2.0]), BC, []),
    ],
)
def test_findings(log, algo, codes):
    assert [finding.code for finding in train(log, algo, 100).findings] == codes


@pytest.mark.parametrize(
    ("reward", "bias", "diverged"),
    [(1, 100, True), (1, 0.5, False), (-1, 1.5, True), (1, -1.5, True), (-1, -0.5, False)],
)
def test_values_diverge_beyond_what_the_rewards_of_their_sign_justify(reward, bias, diverged):
    settings = QUICK | {"lr": 0.1, "minibatch": 4, "optimizer": "adam", "normalize_rewards": False}
    run = train(arrays([0.0, reward]), Optimist(**settings, gamma=0.9, n_step=1, bias=bias), 6200)
    assert run.metrics[-1]["q_mean"] == pytest.approx(10 * (reward / 2 + bias), rel=0.2)
    assert [finding.code for finding in run.findings] == ["values_diverge"] * diverged


NO_REWARDS = {"observations": np.zeros((4, 1)), "actions": [0, 1, 0, 1]}
LOG = sounder.Dataset(arrays([0.0, 1.0]))


@pytest.mark.parametrize(
    ("first", "algo", "options", "words"),
    [
        (NO_REWARDS, "iql", {}, "the log has none.*'bc'"),
        (LOG, "td3+bc", {}, "needs continuous actions.*Use iql"),
        (arrays([1.0], truncations=[True]), "iql", {}, "what an action led to"),
        (LOG, "ppo", {}, "this is a log"),
        (LOG, "auto", {}, "this is a log"),
        ("CartPole-v1", "iql", {}, "use sounder.record"),
        (Endless, "iql", {"data": LOG}, "pass that first"),
        (Endless, "ppo", {"data": LOG}, "Use sac, td3 or dqn"),
        (Endless, "auto", {"data": LOG}, "Use sac, td3 or dqn"),
        (LOG, "iql", {"limits": {"cost": 1}}, "Limits are kept in an environment"),
        (LOG, "iql", {"workers": 2}, "workers needs an environment"),
        (LOG, "iql", {"eval_env": "CartPole-v1"}, "cannot play eval_env"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cause(first, algo, options, words):
    with pytest.raises(sounder.ConfigError, match=words):
        sounder.train(first, algo, steps=100, progress=False, **options)
