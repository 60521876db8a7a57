"""A planner is a player wherever players are taken."""

import pickle

import gymnasium
import numpy as np
import pytest
from toy_planning import Growing, Tree, Viewed, Walk, tree

import sounder
from sounder._envs.source import resolve
from sounder._tools.video.watch import watch

TEMPTING = {"prize": 1.5}
"""The uniform policy takes its first action, for 1.5. Walking on twice before that gives 3.5."""


@pytest.fixture
def planner(constant):
    return sounder.Planner(constant(Walk), 40, gamma=1.0)


def test_it_is_evaluated_compared_and_recorded(planner):
    table = sounder.compare(
        {"search": planner, "alone": planner.agent}, Walk, env_kwargs=TEMPTING, episodes=2
    )
    assert table.means == {"search": 3.5, "alone": 1.5}
    table = sounder.compare({"agent": planner.agent}, Walk, env_kwargs=TEMPTING, episodes=2, simulations=40)
    assert table.means == {"agent": 3.5}
    assert sounder.record(planner, Walk, episodes=1, env_kwargs=TEMPTING).actions.tolist() == [1, 1, 0]
    assert pickle.loads(pickle.dumps(planner)).act(Walk(left=3, **TEMPTING)) == 1


def test_it_teaches(planner):
    run = sounder.imitate(Walk, planner, steps=400, env_kwargs=TEMPTING, workers=1, progress=False)
    assert [run.agent.act([left]) for left in (3, 2, 1)] == [1, 1, 0]


def test_only_the_real_steps_are_filmed(planner):
    class Drawn(Walk):
        def render(self):
            return np.zeros((4, 4, 3), np.uint8)

    frames, settings = [], {"episodes": 1, "seed": 0, "deterministic": True, "max_steps": 9}
    result = watch(planner._policy, resolve(Drawn, TEMPTING), lambda *frame: frames.append(frame), **settings)
    assert (result.mean, len(frames)) == (3.5, 4)


def test_it_is_an_opponent(constant):
    game = tree({0: (0, *[([0], 1)] * 2), 1: (1, ([1, -1],), ([-1, 1],))})
    rival = sounder.Planner(constant(Tree), 100)
    settings = {"steps": 16, "envs": 2, "workers": 1, "progress": False}
    run = sounder.train(game, sounder.A2C(rollout=4), policies={"player_1": rival}, **settings)
    assert run.metrics[-1]["return_mean"] < -0.4


def test_it_uses_the_units_and_the_discount_of_ppo():
    """Rewards are 1 and 1,000, and the critic learns them scaled and centred."""
    algorithm = sounder.PPO(gamma=0.7, center_rewards=True, rollout=16, epochs=1)
    agent = sounder.train(
        Walk, algorithm, steps=200, env_kwargs={"prize": 1e3}, workers=1, progress=False
    ).agent
    found = sounder.Planner(agent, 2).search(Walk(left=3, prize=1e3))
    assert found.values == pytest.approx([1e3, 1 + 0.7 * agent.value([2])], rel=1e-4)


def test_time_alone_can_limit_it(constant):
    found = sounder.Planner(constant(Walk), seconds=0.02).search(Walk(left=3))
    assert found.visits.sum() >= 1


def test_it_plays_pettingzoo_as_it_stands():
    pytest.importorskip("pygame")
    from pettingzoo.classic import tictactoe_v3

    run = sounder.train(tictactoe_v3.env, sounder.A2C(rollout=2), steps=2, envs=1, workers=1, progress=False)
    (env := tictactoe_v3.env()).reset()
    for square in (0, 4, 1, 2, 3, 5):  # The first player can win at 6.
        env.step(square)
    assert sounder.Planner(run.agents["player_1"], 12).search(env).values[6] == 1
    assert env.observe("player_1")["action_mask"].nonzero()[0].tolist() == [6, 7, 8]


def test_a_list_may_grow_inside_a_search(constant):
    planner = sounder.Planner(constant(Growing), 30, gamma=1.0)
    found = planner.search(env := Growing(more=20), *env.reset(seed=0))
    assert (found.action, len(found.values)) == (1, 2)
    assert sounder.evaluate(planner, Growing, env_kwargs={"more": 20}, episodes=1).mean == 1


def test_a_step_that_only_python_can_take_is_searched_there(constant):
    with pytest.warns(UserWarning, match="run as Python"):
        found = sounder.Planner(constant(Walk), 4, gamma=1.0).search(
            Walk(left=-(2**63) + 1, prize=9, max_steps=2)
        )
    assert found.action == 0


def test_copies_keep_the_views_of_an_array(constant):
    found = sounder.Planner(constant(Viewed), 4).search(env := Viewed(), *env.reset())
    assert (found.values.tolist(), env.board.any()) == ([0, 1], False)


def test_the_mask_in_info_is_not_forgotten():
    class Masked(Viewed):
        def reset(self, seed=None, options=None):
            return super().reset()[0], {"action_mask": np.int8([1, 0])}

    planner = sounder.Planner(sounder.train(Masked, steps=0, envs=1, workers=1, progress=False).agent, 4)
    observation, info = (env := Masked()).reset()
    assert planner.act(env, observation, info) == 0
    with pytest.raises(sounder.ConfigError, match="masks in `info`"):
        planner.act(env, observation)


def test_an_episode_that_is_over_does_not_go_on(constant):
    for env in (Walk(left=3), Tree()):
        planner = sounder.Planner(constant(type(env)), 4)
        env.step(np.array([0]))
        with pytest.raises(sounder.ConfigError, match="is over"):
            planner.act(env)
        env.reset()
        planner.act(env)
    env.step(0)
    with pytest.raises(sounder.ConfigError, match="is over"):
        env.step(0)


def test_it_follows_changes_to_the_module():
    torch = pytest.importorskip("torch")

    class Level(torch.nn.Linear):
        def __init__(self, observation_space, action_space):
            super().__init__(1, 3)

        def forward(self, observation):
            return (out := super().forward(observation))[:, :2], out[:, 2]

    agent = sounder.train(Walk, model=Level, steps=0, envs=1, workers=1, progress=False).agent
    (planner := sounder.Planner(agent, 2, gamma=1.0)).search(Walk(left=3))
    agent.module.bias.data += 5
    assert planner.search(Walk(left=3)).values[1] == pytest.approx(1 + agent.value([2]))


def test_mistakes_are_named(planner):
    with pytest.raises(sounder.ConfigError, match="one Agent"):
        sounder.Planner({"player_0": planner.agent})
    with pytest.raises(sounder.ConfigError, match="as it stands"):
        planner.act(np.zeros(1))
    with pytest.raises(sounder.ConfigError, match="observation, info"):
        planner.act(gymnasium.make("CartPole-v1"))
    with pytest.raises(sounder.ConfigError, match="cannot play Tree"):
        planner.act(Tree())
