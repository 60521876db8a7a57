"""Going on in an environment from a log, and from the agent that was learnt from it."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from toy_training import pinned, small, train

import sounder

SEEN = np.zeros(1, np.float32)


class Dial(gym.Env):
    """One step, which pays most at `best`. A discrete dial has the settings -0.5, 0 and 0.5. Above 0 it costs 1."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, best, discrete=False):
        self.best, self.action_space = best, Discrete(3) if discrete else Box(-1, 1, (1,))

    def setting(self, action):
        return (action - 1) / 2 if isinstance(self.action_space, Discrete) else float(action[0])

    def reset(self, *, seed=None, options=None):
        return SEEN, {}

    def step(self, action):
        setting = self.setting(action)
        return SEEN, 1 - abs(setting - self.best), True, False, {"cost": 1 + setting}


@functools.cache
def learnt_from_a_log(algo, discrete):
    """Return an agent that aims at 0.5, and its log, whose bounds are only those that its actions reach."""
    recorded = sounder.record("random", Dial(0.5, discrete), steps=400)
    parts = {name: getattr(recorded, name) for name in ("observations", "actions", "rewards")}
    data = sounder.Dataset(parts | {"terminations": np.ones(400, bool)})
    algo = algo(lr=sounder.Linear(1e-2), minibatch=64)
    return sounder.train(data, algo, steps=400, model=small(activation="relu"), progress=False).agent, data


PAIRS = [(sounder.IQL, "sac", False), (sounder.TD3BC, "td3", False), (sounder.IQL, "dqn", True)]


@pytest.mark.parametrize(("offline", "online", "discrete"), PAIRS)
def test_it_begins_as_the_agent_and_is_held_near_it_by_the_trust_region(offline, online, discrete, capsys):
    agent, env = learnt_from_a_log(offline, discrete)[0], Dial(-0.5, discrete)
    # This log agrees with the environment, and both are against the agent.
    options = {"init": agent, "data": sounder.record("random", env, steps=200)}

    def setting(steps, **settings):
        algo = pinned(online, updates_per_step=1, lr=2e-2, gamma=None, **settings)
        return env.setting(train(env, algo, steps, **options).agent.act(SEEN))

    first = env.setting(agent.act(SEEN))
    assert first > 0.3
    assert setting(0) == pytest.approx(first, abs=0.01)
    assert discrete or "init" not in capsys.readouterr().err
    assert setting(700, trust_region=0.01, anchor_steps=10**6) == pytest.approx(first, abs=0.15)
    assert setting(1500, anchor_steps=20) == pytest.approx(-0.5, abs=0.15)


@pytest.mark.parametrize("algo", ["sac", "dqn"])
def test_the_log_teaches_what_the_environment_never_pays(algo):
    class Silent(Dial):
        def step(self, action):
            return SEEN, 0.0, True, False, {}

    env, data = Silent(0, discrete=True), learnt_from_a_log(sounder.IQL, True)[1]
    assert env.setting(train(env, algo, 600, data=data).agent.act(SEEN)) == 0.5


def test_a_limit_is_reached_although_the_log_has_no_costs():
    agent, data = learnt_from_a_log(sounder.IQL, False)
    algo = pinned("sac", updates_per_step=1, lr=5e-3, anchor_steps=100)
    run = train(Dial(0.5), algo, 3000, init=agent, data=data, limits={"cost": 1.0})
    assert -0.2 < run.agent.act(SEEN)[0] <= 0


def test_only_an_offline_agent_is_held_without_a_log_and_taken_as_partial(tmp_path):
    offline = sounder.load(learnt_from_a_log(sounder.IQL, False)[0].save(tmp_path / "agent.safetensors"))
    first = train(Dial(0.5), "sac", init=offline)
    assert "anchor_kl" in first.metrics[-1]
    assert "anchor_kl" not in train(Dial(0.5), "sac", init=first.agent).metrics[-1]
    with pytest.raises(sounder.ConfigError, match="Partial"):
        train(Dial(0.5, True), "sac", init=first.agent, data=learnt_from_a_log(sounder.IQL, True)[1])


def test_an_agent_keeps_the_columns_of_its_table_and_a_log_is_matched_to_them():
    table = {
        "heat": np.zeros(30),
        "dial": ["low", "mid", "top"] * 10,
        "pay": [0.0, 0.5, 1.0] * 10,
        "end": [1] * 30,
    }
    names = {"observations": ["heat"], "actions": ["dial"], "rewards": "pay", "terminations": "end"}
    data = sounder.Dataset(table, **names, categories={"dial": ["low", "mid", "top"]})
    offline = sounder.train(data, "iql", steps=0, model=small(), progress=False).agent
    reordered = sounder.Dataset(table, **names, categories={"dial": ["top", "mid", "low"]})
    for options in ({"init": offline, "data": reordered}, {"data": data}):
        agent = train(Dial(0.5, discrete=True), pinned("sac", lr=0.05), 600, **options).agent
        assert (agent.columns, agent.decide({"heat": 0})) == (offline.columns, {"dial": "top"})


def test_it_resumes_with_its_log_and_its_anchor(tmp_path):
    agent, data = learnt_from_a_log(sounder.IQL, False)
    path, env = data.save(tmp_path / "log.safetensors"), Dial(0.5)
    train(env, "sac", 256, init=agent, data=path, out=tmp_path / "run")
    resumed = sounder.resume(tmp_path / "run", env=env, steps=512, progress=False)
    assert 0 < resumed.metrics[-1]["anchor_kl"] < 0.3


def test_the_first_steps_of_dqn_stay_within_its_trust_region():
    """At its usual rate they go several times as far, and the anchor follows."""
    rule = sounder.record(lambda x: int(x[2] + 0.5 * x[3] > 0), "CartPole-v1", steps=1000, seed=0)
    agent = sounder.train(rule, "iql", steps=200, workers=1, progress=False).agent
    algo = sounder.DQN(warmup=256, trust_region=0.02)
    run = sounder.train("CartPole-v1", algo, init=agent, data=rule, steps=1000, workers=1, progress=False)
    assert run.metrics[-1]["anchor_kl"] < 0.02
