import numpy as np
import pytest
from toy_games import Nim, Turns
from toy_training import pinned, train, weights

import sounder
from sounder._runs.folder import RunFolder
from sounder._schemes.opponents import elo

OFTEN = sounder.SelfPlay(pool=4, every=2000)


@pytest.mark.parametrize(("share", "ahead"), [(0.5, 0), (0.75, 400 * np.log10(3)), (1 / 11, -400)])
def test_a_rating_is_elos(share, ahead):
    scores = np.arange(110_000) < share * 110_000
    assert elo(np.full(len(scores), 120.0), scores) == pytest.approx(120 + ahead, abs=0.2)


def test_it_is_finite_without_a_loss_and_weighs_each_opponent():
    assert 400 < elo(np.zeros(10), np.ones(10)) < 700
    assert elo(np.repeat([0.0, 800.0], 5000), np.repeat([1.0, 0.0], 5000)) == pytest.approx(400, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "policies"), [("ppo", None), ("a3c", str)])
def test_self_play_finds_the_winning_strategy_and_the_rating_shows_it(algo, policies, tmp_path):
    run = train(Nim, algo, 30_000, self_play=OFTEN, policies=policies, out=tmp_path)
    first = run.agents["first"]
    for pile in (11, 10, 9, 7, 6, 5):
        assert (pile - 1 - first.act({"pile": pile, "action_mask": [1, 1, 1]})) % 4 == 0
    assert {row["return_mean"] for row in run.metrics} == {0}
    assert run.metrics[-1]["rating"] > 100
    assert run.findings == []
    assert RunFolder(tmp_path).best()["score"] == run.metrics[-1]["rating"]


@pytest.mark.parametrize("policies", [None, str])
def test_no_move_of_an_earlier_version_is_taken_for_the_policys(policies):
    rows = train(Nim, steps=1500, self_play=sounder.SelfPlay(every=200), policies=policies).metrics
    assert max(x for row in rows for name, x in row.items() if name.endswith("first_ratio_error")) < 1e-4


def pool_of(folder):
    saved = RunFolder(folder).read_checkpoint("latest", np.inf)
    return saved.state["rivals"]["ratings"], saved.group("rivals")


def test_the_pool_is_bounded_keeps_the_first_version_and_is_resumed(tmp_path):
    untrained = train(Nim, steps=0, self_play=OFTEN).agent._policy
    train(Nim, steps=6100, self_play=sounder.SelfPlay(pool=4, every=1000), out=tmp_path)
    ratings, arrays = pool_of(tmp_path)
    assert (len(ratings), ratings[0]) == (4, 0)
    np.testing.assert_array_equal(
        arrays["0/0/weights/policy.weight"],
        untrained.network.graph.layout.views(untrained.weights)["policy.weight"],
    )
    run = sounder.resume(tmp_path, env=Nim, steps=6600, progress=False)
    later_ratings, later = pool_of(tmp_path)
    assert later_ratings == ratings
    np.testing.assert_equal(later | {"games": 0}, arrays | {"games": 0})
    assert run.metrics[-1]["rating"] == pytest.approx(run.metrics[-2]["rating"], abs=60)
    np.testing.assert_array_equal(weights(sounder.load(tmp_path)["second"]), weights(run.agents["second"]))


class Coin(Turns):
    spaces = Nim.spaces[0]["pile"], Nim.spaces[1]

    def observe(self, agent):
        return self.t

    def move(self, action):
        won = (self.t == 9) * self.rng.choice([-1, 1])
        return won, -won, self.t == 9


@pytest.mark.slow
def test_a_game_of_chance_raises_one_finding_and_that_a_true_one():
    run = train(
        Coin, pinned("a2c", rollout=64, lr=1e-3), 56_000, envs=32, self_play=sounder.SelfPlay(every=10**6)
    )
    assert [finding.code for finding in run.findings] == ["rating_stalled"]


@pytest.mark.slow
def test_a_zero_sum_game_is_not_judged_by_its_mean_return():
    assert train(Nim, pinned("a2c", rollout=32), 22_000, envs=64).findings == []
