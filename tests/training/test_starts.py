"""A run that starts from an agent begins with that agent's behaviour."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from toy_envs import Endless, Match
from toy_games import Together
from toy_training import batches_of, joined, pinned, train

import sounder
from sounder import Partial

WANTED = {"red_0": 0, "blue_0": 1, "blue_1": 2}


class Team(Together):
    """Agents see nothing, and each is paid for its own action."""

    def __init__(self, names=tuple(WANTED)):
        self.spaces = dict.fromkeys(names, (Discrete(2), Discrete(3)))
        super().__init__()

    def reset(self, seed=None, options=None):
        self.agents = list(self.spaces)
        return dict.fromkeys(self.spaces, 0), {}

    def step(self, actions):
        self.agents = []
        rewards = {name: float(action == WANTED.get(name)) for name, action in actions.items()}
        return dict.fromkeys(self.spaces, 0), rewards, dict.fromkeys(actions, True), {}, {}


@pytest.fixture(scope="module", params=[None, {name: name for name in WANTED}], ids=["shared", "apart"])
def team(request, tmp_path_factory):
    run = train(Team, steps=3000, policies=request.param, out=tmp_path_factory.mktemp("team") / "run")
    assert {name: agent.act(0) for name, agent in run.agents.items()} == WANTED
    return run


def started(names, init, **options):
    agents = train(lambda: Team(names), steps=0, init=init, **options).agents
    return [agent.act(0) for agent in agents.values()]


def test_agents_go_by_name_and_newcomers_by_role(team, caplog):
    for init in (team.agents, Partial(team.agents), team.path):
        assert started(["blue_1", "red_1", "blue_0", "red_0"], init) == [2, 0, 1, 0]
        assert started(["blue_1"], init) == [2]
    assert "red_1 starts as red_0." in caplog.text


def test_a_shared_policy_can_be_split(team):
    assert started(WANTED, team.path, policies={name: name for name in WANTED}) == [0, 1, 2]


def test_other_names_are_refused_until_a_dict_says_who_is_who(team):
    with pytest.raises(sounder.ConfigError, match=r"init has red_0, blue_0, blue_1, and .* are a, b\."):
        started(["a", "b"], team.agents)
    assert started(["a", "b"], {"a": team.agents["blue_1"], "b": team.agents["red_0"]}) == [2, 0]


def test_one_agent_of_a_game_keeps_its_behaviour_alone(team):
    alone = train(Match(Discrete(2), Discrete(3)), steps=0, init=team.agents["blue_1"]).agent
    np.testing.assert_allclose(alone.probabilities(0), team.agents["blue_1"].probabilities(0), atol=1e-5)


def test_an_agent_that_init_lacks_is_named(team, caplog):
    started(["red_0", "new"], team.agents, policies={"red_0": "a", "new": "b"})
    assert "It has nothing for new" in caplog.text


def test_the_same_call_resumes_a_run_that_started_from_part_of_a_team(team, tmp_path):
    options = {"init": Partial(team.path), "model": sounder.Model(critic_hidden=(8,)), "resume": "auto"}
    for steps in (64, 512):
        run = train(Team, pinned("ppo", lr=0), steps, out=tmp_path, **options)
    assert run.steps >= 512
    run = sounder.resume(tmp_path, env=Team, steps=1024, progress=False)
    assert {name: agent.act(0) for name, agent in run.agents.items()} == WANTED


class Aim(Endless):
    def __init__(self, space):
        self.action_space = space

    def step(self, action):
        best = 3 if isinstance(self.action_space, Discrete) else 0.7
        return np.zeros(1, np.float32), -abs(np.sum(action) - best), True, False, {}


@pytest.mark.parametrize("algo", ["sac", "td3", "dqn"])
def test_replay_begins_with_the_agents_actions_and_so_does_its_resumed_run(algo, tmp_path):
    env = Aim(Discrete(4) if algo == "dqn" else Box(-1, 1, (1,)))
    agent = train(env, algo, 2000).agent
    batches = batches_of(env, pinned(algo, warmup=1000), 256, init=agent, out=tmp_path)
    sounder.resume(tmp_path, env=env, steps=512, progress=False, on_update=lambda u: batches.append(u.batch))
    assert joined(batches, "rewards").mean() > -0.35  # Random actions get -0.75 or less.
    batches = batches_of(env, pinned(algo, warmup=1000, random_warmup=True), init=agent)
    assert joined(batches, "rewards").mean() < -0.6


def test_new_critics_learn_before_they_may_change_the_policy():
    env = Aim(Box(-1, 1, (1,)))
    old = train(env, steps=2000).agent
    new = train(env, "sac", 1500, init=Partial(old)).agent
    assert new.act([0]) == pytest.approx(old.act([0]), abs=1e-4)
    assert new.value([0]) == pytest.approx(-abs(old.act([0])[0] - 0.7), abs=0.1)


@pytest.mark.parametrize(("first", "second"), [("sac", "td3"), ("td3", "sac")])
def test_critics_of_actions_keep_their_values_with_their_offset_and_their_gains(first, second):
    env = Match(Box(-1, 1, (9,)), Box(-1, 1, (1,)))
    old = train(env, pinned(first, gamma=None), 640).agent
    new = train(env, pinned(second, normalize_rewards=False), 0, init=Partial(old)).agent
    assert old._policy.value_offset
    assert new.value(np.ones(9)) == pytest.approx(old.value(np.ones(9)), abs=1e-5)


@pytest.mark.parametrize(("algo", "actions"), [("sac", Box(-1, 1, (1,))), ("dqn", Discrete(3))])
def test_action_values_keep_their_units_where_rewards_are_no_longer_normalised(algo, actions):
    env = Match(Box(-1, 1, (9,)), actions)
    old = train(env, algo, 640).agent
    new = train(env, pinned(algo, normalize_rewards=False, lr=0), 64, init=old).agent
    assert new._policy.scaling.reward == old._policy.scaling.reward != 1


@pytest.mark.parametrize("algo", ["sac", "td3"])
def test_the_policy_is_then_let_go(algo):
    env = Aim(Box(-1, 1, (1,)))
    new = train(
        env,
        pinned(algo, critic_warmup=50, anchor_steps=100, lr=2e-3, updates_per_step=1),
        2500,
        init=Partial(train(env, steps=0).agent),
    ).agent
    assert new.act([0]) == pytest.approx(0.7, abs=0.1)
