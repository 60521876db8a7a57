"""Self-play in games that hide something."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from toy_games import Nim, Together
from toy_training import train

import sounder
from benchmarks.games.exploitability import exploitability
from sounder._envs.base import Placement
from sounder._envs.probing import probe
from sounder._envs.source import resolve
from sounder._runs.folder import RunFolder
from sounder.tasks import ConnectFour, LeducPoker


class Pennies(Together):
    """Matching heads pays 3, and tails 1. Otherwise the first pays 1."""

    spaces = dict.fromkeys(("even", "odd"), (Discrete(1), Discrete(2)))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        won, self.agents = [[3, -1], [-1, 1]][actions["even"]][actions["odd"]], []
        return dict.fromkeys(actions, 0), {"even": won, "odd": -won}, dict.fromkeys(actions, True), {}, {}


def test_leduc_poker_has_openspiels_values():
    """They are what its `exploitability` gives for its `leduc_poker`."""
    assert exploitability(lambda player, observation, mask: mask / mask.sum()) == pytest.approx(2.373611111)

    def by_strength(player, observation, mask):
        rank = observation[2:5].argmax()
        weights = np.array([1, 2, 1 + rank + 5 * observation[5 + rank]], float) * mask
        return weights / weights.sum()

    assert exploitability(by_strength) == pytest.approx(1.919585017)


@pytest.mark.parametrize(
    ("env", "hides"),
    [
        (lambda: LeducPoker().pettingzoo(), True),
        (Pennies, True),
        (lambda: ConnectFour().pettingzoo(), False),
        (Nim, False),
    ],
)
def test_random_play_shows_whether_something_is_hidden(env, hides):
    assert probe(resolve(env), Placement(range(1), 0, "probe"), timed=False, secrets=True).hides == hides


def test_its_agents_draw_their_actions_also_when_they_have_been_saved(tmp_path):
    train(Pennies, steps=64, self_play=True, out=tmp_path / "run")
    assert (
        RunFolder(tmp_path / "run").config()["self_play"].items() >= {"hidden": True, "latest": 0.95}.items()
    )
    agents = sounder.load(tmp_path / "run")
    agents["even"].reset(seed=0)
    assert {agents["even"].act(0) for _ in range(30)} == {0, 1}
    assert len({agents["even"].act(0, deterministic=True) for _ in range(30)}) == 1
    assert set(sounder.evaluate(agents, Pennies, episodes=30).by_agent["even"].returns) == {3, 1, -1}
    with pytest.warns(UserWarning, match="always takes the likeliest action"):
        agents["even"].export(tmp_path / "policy.py")


def test_the_setting_overrules_what_play_shows():
    agent = train(Pennies, steps=0, self_play=sounder.SelfPlay(hidden=False)).agents["even"]
    assert len({agent.act(0) for _ in range(30)}) == 1


@pytest.mark.parametrize(("env", "optimizer"), [(Pennies, "rmsprop"), (Nim, "adam")])
def test_ppos_defaults_follow_from_what_is_hidden(env, optimizer, tmp_path):
    sounder.train(env, "ppo", self_play=True, steps=0, workers=1, out=tmp_path, progress=False)
    assert RunFolder(tmp_path).config()["algo"]["optimizer"] == optimizer
