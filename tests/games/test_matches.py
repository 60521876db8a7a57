"""Evaluating players against each other."""

import gymnasium as gym
import pytest
from toy_envs import Cue
from toy_games import Nim, Solo
from toy_training import small, train

import sounder


class SamePile(Nim):
    def start(self):
        self.pile = 11


class Shared(SamePile):
    """Both lose a point with every move."""

    def move(self, action):
        return -1, -1, super().move(action)[2]


@pytest.mark.parametrize(("algo", "how"), [("ppo", "drawn from the policies"), ("dqn", "at random")])
def test_a_match_of_greedy_agents_varies_its_openings(algo, how):
    agents = train(SamePile, algo, 0).agents
    result = sounder.evaluate(agents, SamePile, episodes=20)
    assert len(set(result.lengths)) > 1
    assert set(result.by_agent["first"].returns) == {-1, 1}
    assert how in str(result)
    assert sounder.evaluate(agents, SamePile, episodes=20) == result


def test_a_score_that_one_game_gives_exactly_is_kept():
    agents = train(SamePile, steps=0).agents
    for players, env in ((agents, Shared), (agents | {"second": lambda observation: 0}, SamePile)):
        result = sounder.evaluate(players, env, episodes=5)
        assert result.returns == sounder.evaluate(players, env, episodes=1).returns * 5
        assert "all the same game" in str(result)
    assert str(sounder.evaluate(agents, Nim)).endswith("10 episodes")


def test_each_game_has_its_own_copy_of_a_fixed_player_that_keeps_state():
    class Watcher:
        def reset(self):
            self.pile = 12

        def __call__(self, observation):
            assert observation["pile"] < self.pile
            self.pile = observation["pile"]
            return 0

    assert train(Nim, policies={"second": Watcher()}).metrics[-1]["episodes"] > 16


@pytest.mark.parametrize("wrap", [lambda env: env, Solo], ids=["alone", "in a game"])
def test_an_evaluation_needs_no_key_that_only_the_critic_sees(wrap):
    def showing(*keys):
        space = gym.spaces.Dict(dict.fromkeys(keys, Cue().observation_space))
        return lambda: wrap(gym.wrappers.TransformObservation(Cue(), lambda x: dict.fromkeys(keys, x), space))

    both, model = showing("inside", "sensor"), small(critic_only=["inside"], memory="gru")
    agent = train(both, model=model, eval_env=showing("sensor"), eval_every=256).agent
    assert sounder.evaluate(agent, showing("sensor")) == sounder.evaluate(agent, both)
    with pytest.raises(sounder.ConfigError, match="it observes"):
        sounder.evaluate(agent, showing("inside"))


def test_a_tournament_whose_games_would_repeat_gives_every_pair_the_same_openings():
    seen = {"one": [], "other": []}

    def recording(name):
        def perfect(observation):
            seen[name].append(observation["pile"])
            return max(observation["pile"] % 4, 1) - 1

        return perfect

    players = {name: recording(name) for name in seen} | {"timid": lambda observation: 0}
    table = sounder.compare(players, SamePile, episodes=20)
    assert (
        "The games were played each with its first 3 steps at random, the same for every pair." in table.notes
    )
    assert set(seen["one"]) == set(range(1, 12))
    assert table.ratings["one"] == pytest.approx(table.ratings["other"])
    assert table.ratings["one"] > table.ratings["timid"] + 100
    assert table.difference("one", "other") == pytest.approx((0, 0, 0))
    assert any("all the same game" in note for note in sounder.compare(players, SamePile, opening=0).notes)


def test_an_opening_is_for_games_and_may_be_asked_for():
    result = sounder.evaluate(lambda observation: 0, SamePile, episodes=30, opening=1)
    assert set(result.lengths) == {9, 10, 11}
    with pytest.raises(sounder.ConfigError, match="opening is for games"):
        sounder.evaluate("random", Cue, opening=1)
