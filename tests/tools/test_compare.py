import functools
import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toy_games import Nim, Signal, Solo, Together

import sounder
from sounder._seeding import derive
from sounder._tools.compare.ratings import fit_ratings
from sounder._tools.compare.scores import Scores, combined


class Market(gym.Env):
    """One step. It pays the action plus `bonus`, and luck that is the same whatever is done. Action 2 costs 10."""

    observation_space, action_space = gym.spaces.Box(-99, 99, (1,)), gym.spaces.Discrete(3)

    def __init__(self, bonus=0, fee=0):
        self.bonus = bonus - fee

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck = 10 * self.np_random.normal()
        return np.float32([self.luck]), {}

    def step(self, action):
        info = {"waste": float(action) + 2} | ({"cost": 10, "sold": True} if action == 2 else {})
        info |= {"gain": self.luck} if self.luck > 0 else {}
        return np.float32([0]), action + self.bonus + self.luck, True, False, info


class Duel(Together):
    """Both name a number, and the higher wins 1. The first seat is also paid `head_start`."""

    def __init__(self, head_start=0, seats=2):
        self.spaces = {f"seat_{n}": (gym.spaces.Discrete(4), gym.spaces.Discrete(3)) for n in range(seats)}
        self.head_start = head_start
        super().__init__()

    def reset(self, seed=None, options=None):
        self.agents = list(self.spaces)
        return dict.fromkeys(self.agents, (seed or 0) % 4), {}

    def step(self, actions):
        self.agents = []
        paid = {a: sum(np.sign(int(x) - int(y)) for y in actions.values()) for a, x in actions.items()}
        paid["seat_0"] += self.head_start
        return dict.fromkeys(actions, 0), paid, dict.fromkeys(actions, True), {}, {}


def always(action):
    return lambda observation: action


def untrained(env=Market, **settings):
    return sounder.train(env, "a2c", steps=0, workers=1, envs=1, progress=False, **settings)


def test_luck_that_is_shared_cancels_in_a_difference():
    table = sounder.compare(
        {"low": always(0), "high": always(1), "random": "random"}, Market, episodes=30, seed=4
    )
    returns = sounder.evaluate(always(0), Market, episodes=30, seed=4).returns
    margin = 2.0452 * np.std(returns, ddof=1) / 30**0.5
    assert table.interval("low") == pytest.approx(np.mean(returns) + np.array([0, -margin, margin]), rel=1e-3)
    assert table.difference("high", "low") == pytest.approx((1, 1, 1), abs=1e-5)
    assert table.difference("low", "low") == (0, 0, 0)
    assert (table.ranking[-1], table.ratings) == ("low", {})
    assert "Market with no arguments: 30 episodes from seed 4" in str(table)
    with pytest.raises(sounder.ConfigError, match="Did you mean 'high'"):
        table.difference("hihg", "low")


def test_seeds_that_disagree_widen_the_interval_however_many_episodes_there_are():
    table = sounder.compare({"seeds": [always(n) for n in range(3)], "rule": always(0)}, Market, episodes=50)
    margin = 4.303 / 3**0.5
    assert table.difference("seeds", "rule") == pytest.approx((1, 1 - margin, 1 + margin), abs=1e-2)
    assert "seeds has the best mean, but cannot be told from rule." in str(table)


@pytest.mark.parametrize(
    ("seeds", "episodes", "of_seeds", "of_episodes", "most"),
    [
        ((1, 1), 5, (0, 0), 1, 0.97),
        ((2, 1), 50, (0.4, 0), 1, 1),
        ((3, 1), 50, (3, 0), 1, 0.975),
        ((2, 2), 50, (2, 1), 0.3, 0.99),
        ((3, 3), 50, (1, 1), 0.3, 0.98),
        ((2, 10), 20, (1, 1), 0, 0.99),
        ((10, 10), 20, (0, 0), 0, 0.985),
        ((5, 5), 10, (0.2, 0.2), 2, 0.975),
    ],
)
def test_the_interval_of_a_difference_holds_the_truth(seeds, episodes, of_seeds, of_episodes, most):
    rng, held = np.random.default_rng(0), []
    for _ in range(500):
        luck = 5 * rng.normal(size=episodes)
        parts = [
            Scores.of(
                luck
                + of_episodes * rng.normal(size=episodes)
                + spread * rng.normal(size=(count, 1))
                + rng.normal(size=(count, episodes)),
                [name],
            )
            for name, count, spread in zip("ab", seeds, of_seeds, strict=True)
        ]
        _, low, high = combined(parts, [1, -1]).interval()
        held.append(low <= 0 <= high)
    assert 0.92 <= np.mean(held) <= most


def test_in_a_game_the_interval_allows_for_the_seeds_of_both_sides():
    rng, held = np.random.default_rng(0), []
    for _ in range(500):
        won = rng.normal(size=(3, 1, 1)) - rng.normal(size=(1, 3, 1)) + rng.normal(size=(3, 3, 20))
        sides = [Scores.of(won, "ab"), Scores.of(-won.swapaxes(0, 1), "ba")]
        held.append(
            [low <= 0 <= high for _, low, high in (sides[0].interval(), combined(sides, [1, -1]).interval())]
        )
    assert np.mean(held, 0) == pytest.approx([0.96, 0.96], abs=0.03)


@pytest.mark.parametrize(
    ("measure", "means", "best"),
    [
        ("-eval_info/waste", [2, 4], "low"),
        ("info/waste", [2, 4], "high"),
        ("eval_info/sold", [0, 1], "high"),
        ("length_mean", [1, 1], "low"),
    ],
)
def test_a_measure_is_named_as_best_by_names_it(measure, means, best):
    table = sounder.compare({"low": always(0), "high": always(2)}, Market, episodes=3, measure=measure)
    assert (list(table.means.values()), table.best) == (means, best)
    assert ("lower is better" in str(table)) == measure.startswith("-")


def test_a_number_that_only_some_episodes_have_is_averaged_over_those():
    table = sounder.compare({"rule": always(0)}, Market, episodes=40, measure="info/gain")
    gains = [x for x in sounder.evaluate(always(0), Market, episodes=40).returns if x > 0]
    mean, _, high = table.interval("rule")
    assert mean == pytest.approx(np.mean(gains))
    assert high - mean == pytest.approx(2.1 * np.std(gains, ddof=1) / len(gains) ** 0.5, rel=0.05)
    assert f"in {len(gains)} of 40 episodes" in str(table)


@pytest.mark.parametrize(
    ("players", "settings", "words"),
    [
        ({}, {}, "nobody"),
        ("random", {}, "dict of players"),
        ({"a": 3}, {}, "The player 'a' must be"),
        ({"a": "rnadom"}, {}, "no run or saved agent at rnadom"),
        ([always(0), always(1)], {}, "Two players"),
        ({"a": always(7)}, {}, "With a: Your function"),
        (["random"], {"measure": "info/wsate"}, "Did you mean 'eval_info/waste'"),
        (["random"], {"measure": "entropy"}, "measure must be"),
        (["random"], {"episodes": 1}, "at least 2"),
        (["random"], {"cooperative": True}, "is for games"),
    ],
)
def test_bad_input_is_refused(players, settings, words):
    with pytest.raises(sounder.ConfigError, match=words):
        sounder.compare(players, Market, **{"episodes": 2} | settings)


def test_every_way_to_name_an_agent_gives_its_score_in_the_runs_own_arguments(tmp_path):
    runs = [untrained(seed=n, env_kwargs={"bonus": 100}, out=tmp_path / f"all/seed-{n}") for n in (0, 1)]
    file = runs[0].agent.save(tmp_path / "agent.safetensors")
    players = {"agent": runs[0].agent, "run": runs[0], "folder": str(runs[0].path), "file": file}
    table = sounder.compare(players | {"seeds": tmp_path / "all", "list": runs}, Market, episodes=5)
    each = [sounder.evaluate(run.agent, Market, episodes=5, env_kwargs={"bonus": 100}).mean for run in runs]
    assert list(table.means.values()) == pytest.approx([each[0]] * 4 + [np.mean(each)] * 2)
    assert (table.env_kwargs, "Market with bonus=100:" in str(table)) == ({"bonus": 100}, True)


def test_runs_that_disagree_about_the_arguments_are_ambiguous(tmp_path):
    players = {
        name: untrained(env_kwargs=kwargs, out=tmp_path / name).path
        for name, kwargs in (("a", {"bonus": 1, "fee": 2}), ("b", {"fee": 2}))
    }
    with pytest.raises(sounder.ConfigError, match="a had bonus=1, and b had no arguments"):
        sounder.compare(players, Market)
    table = sounder.compare(players, Market, episodes=2, env_kwargs={"bonus": 1})
    assert (table.env_kwargs, table.notes) == (
        {"bonus": 1, "fee": 2},
        ["b was trained on Market with fee=2."],
    )
    assert sounder.compare(players, functools.partial(Market, bonus=5), episodes=2).env_kwargs == {"fee": 2}
    for env, kwargs in ((Market, {}), (Market(), None), (lambda: Market(3), None)):
        assert sounder.compare(players, env, episodes=2, env_kwargs=kwargs).env_kwargs == {}
    with pytest.raises(sounder.ConfigError, match="a used your own code, Market"):
        sounder.compare(players)


def test_arguments_that_a_folder_cannot_hold_are_asked_for(tmp_path):
    kwargs = {"bonus": np.array(3.0)}
    run = untrained(env_kwargs=kwargs, out=tmp_path)
    with pytest.raises(sounder.ConfigError, match="could not record: bonus"):
        sounder.compare([run], Market)
    assert sounder.compare([run], Market, episodes=2, env_kwargs=kwargs).env_kwargs == kwargs


def test_a_folder_of_different_setups_is_no_folder_of_seeds(tmp_path):
    untrained(out=tmp_path / "a"), untrained(model=sounder.Model(hidden=(4,)), out=tmp_path / "b")
    with pytest.raises(sounder.ConfigError, match=r"differ in model\.hidden"):
        sounder.compare([tmp_path], Market)


def test_a_checkpoint_is_not_scored_on_the_episodes_that_chose_it(tmp_path):
    seen = []

    class Watched(Market):
        def reset(self, *, seed=None, options=None):
            seen.append(seed)
            return super().reset(seed=seed)

    sounder.train(Watched, "a2c", steps=40, envs=1, workers=1, eval_every=20, out=tmp_path, progress=False)
    earlier, seen[:] = set(seen), []
    sounder.compare([tmp_path], Watched, checkpoint="best")
    assert derive(0, "eval") in earlier
    assert not earlier & set(seen)
    with pytest.raises(sounder.ConfigError, match="would flatter it"):
        sounder.compare([tmp_path], Watched, checkpoint="best", seed=derive(0, "eval") - 50)


def test_the_commands_say_which_arguments_they_used(command):
    untrained("CartPole-v1", env_kwargs={"max_episode_steps": 3}, out="lr=1")
    Path("rules.py").write_text("def left(observation):\n    return 0\n")
    words = "compare lr=1 rule=rules.py:left random --episodes 4"
    code, out, errors = command(words)
    assert (code, out.startswith("CartPole-v1 with max_episode_steps=3: 4 episodes")) == (0, True), errors
    result = json.loads(command(f"{words} --env-kwargs max_episode_steps=2 --json")[1])
    assert {name: each["mean"] for name, each in result["players"].items()} == {
        "lr=1": 2,
        "rule": 2,
        "random": 2,
    }
    assert result["env_kwargs"] == {"max_episode_steps": 2}
    assert command("eval lr=1 --episodes 1")[1].endswith("Played on CartPole-v1 with max_episode_steps=3.\n")
    assert json.loads(command("eval lr=1 --episodes 1 --json")[1])["env_kwargs"] == {"max_episode_steps": 3}
    assert "--env" in command("compare random rules.py:left")[2]


def test_ratings_give_back_the_strengths_that_made_the_scores():
    true = np.array([-900.0, 0, 150, 750])
    shares = 1 / (1 + 10 ** ((true - true[:, None]) / 400))
    assert fit_ratings(shares, 10**9) == pytest.approx(true, abs=0.1)


def test_elo_counts_a_draw_as_a_half():
    # It wins in half of the games and draws the rest. One more draw is added to the 40 games.
    table = sounder.compare({"bold": lambda seen: int(seen % 2), "shy": always(0)}, Duel, episodes=20)
    assert table.means == {"bold": 0.5, "shy": -0.5}
    assert table.ratings["bold"] - table.ratings["shy"] == pytest.approx(400 * math.log10(30.5 / 10.5))


@pytest.mark.parametrize("kwargs", [{}, {"head_start": 100}, {"seats": 3}])
def test_whoever_wins_every_game_has_a_finite_rating_whatever_the_seats(kwargs):
    table = sounder.compare({f"p{n}": always(n) for n in range(3)}, Duel, episodes=4, env_kwargs=kwargs)
    low, middle, high = table.ratings.values()
    assert (table.ranking, middle, low) == (
        ["p2", "p1", "p0"],
        pytest.approx(0, abs=1e-6),
        pytest.approx(-high),
    )
    assert 200 < high < 1000


def test_a_player_takes_all_the_seats_of_a_side():
    class Pack(Duel):
        """Three seats share what they make together, and the fourth pays it."""

        def step(self, actions):
            made = sum(int(actions[f"seat_{n}"]) for n in range(3))
            seen, _, *rest = super().step(actions)
            return seen, dict.fromkeys(actions, made) | {"seat_3": -made}, *rest

    table = sounder.compare(
        {"worse": always(0), "better": always(2)}, Pack, episodes=2, env_kwargs={"seats": 4}
    )
    assert table.means == {"worse": -3, "better": 3}
    assert table.ratings["better"] > 0
    assert "These seats were taken together: seat_0, seat_1, seat_2." in table.notes
    with pytest.raises(sounder.ConfigError, match="ghost takes no part"):
        sounder.compare({"a": always(0), "b": always(1)}, lambda: Solo(Market(), ghost=True))


def test_the_run_of_a_game_plays_from_a_seat_that_it_did_not_train_in():
    def perfect(observation):
        return max(0, observation["pile"] % 4 - 1)

    run = untrained(Nim, policies={"second": "random"})
    table = sounder.compare({"run": [run, run], "perfect": perfect, "random": "random"}, Nim, episodes=10)
    assert table.best == max(table.ratings, key=table.ratings.get) == "perfect"
    assert sum(table.means.values()) == pytest.approx(0)
    assert "run has no player for second, so that of first sat there." in table.notes


def test_in_a_cooperative_game_each_plays_as_a_team():
    team = {"speaker": lambda secret: secret, "listener": lambda word: np.float32([word[1] - 0.5])}
    table = sounder.compare({"team": team, "random": "random"}, Signal, episodes=20)
    assert (table.means["team"], table.ratings, "as a team" in str(table)) == (1, {}, True)
    assert table.means["random"] == sounder.evaluate("random", Signal, episodes=20).mean
    assert sounder.compare({"team": team, "random": "random"}, Signal, episodes=2, cooperative=False).ratings
    with pytest.raises(sounder.ConfigError, match=r"With half: The agent cannot play 'listener'.* each seat"):
        sounder.compare({"half": untrained(Signal).agent}, Signal)
