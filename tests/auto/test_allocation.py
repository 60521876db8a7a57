"""Whole runs of the allocation, on learning curves whose ends are known."""

import math

import numpy as np
import pytest

from sounder._auto.allocation import in_doubt, leader, next_turn
from sounder._auto.curve import Curve, trend

TURN = 0.02


def shares(learners, noise=0.0, seed=0):
    """Return each one's share of the budget. A learner is its score as a function of what it has had."""
    rng, curves = np.random.default_rng(seed), {name: Curve(0.0, []) for name in learners}
    for turn in range(round(1 / TURN)):
        name = next_turn(curves, turn * TURN)
        spent = curves[name].spent + TURN
        curves[name] = Curve(
            spent, [*curves[name].points, (spent, learners[name](spent) + rng.normal(0, noise))]
        )
    return {name: curve.spent for name, curve in curves.items()}


def quick(spent):
    return 0.4 * (1 - math.exp(-spent / 0.03))


def late(spent):
    return 1 / (1 + math.exp((0.17 - spent) / 0.02))


@pytest.mark.parametrize("seed", range(10))
def test_the_better_learner_gets_most_of_the_budget(seed):
    found = shares({"poor": lambda spent: 0.2 * spent**0.5, "good": math.sqrt}, 0.02, seed)
    assert found["good"] > 0.7


@pytest.mark.parametrize("seed", range(10))
def test_a_slow_starter_is_let_back_in(seed):
    assert late(0.1) < 0.1 * quick(0.1)
    assert shares({"quick": quick, "late": late}, 0.01, seed)["late"] > 0.5


def test_the_scale_and_the_offset_of_scores_change_nothing():
    moved = {"quick": lambda x: 1024 * quick(x) - 4096, "late": lambda x: 1024 * late(x) - 4096}
    assert shares(moved) == shares({"quick": quick, "late": late})


def test_candidates_with_no_score_to_show_share_evenly_unless_training_tells_them_apart():
    assert shares({"a": lambda _: 0, "b": lambda _: 0}) == pytest.approx({"a": 0.5, "b": 0.5})
    level = [(0.1, 0.0), (0.2, 0.0)]
    assert leader({"a": Curve(0.2, level, 0.0), "b": Curve(0.3, level, 0.1)}, 0.5) == "b"


def test_a_forecast_follows_half_of_the_gain_for_each_doubling():
    curve = Curve(0.25, [(2.0**n, 10 + 3 * n) for n in (-4, -3, -2)])
    assert curve.trend() == pytest.approx((4, 3, 0, 0))
    assert curve.promise(left=0.75) == pytest.approx((4 + 0.5 * 3 * 2, 0))


def test_there_is_doubt_only_while_the_leader_has_stalled_and_time_is_left():
    def curves(learner):
        return {"only": Curve(0.3, [(x, learner(x)) for x in np.arange(1, 16) * TURN])}

    assert in_doubt(curves(quick), 0.3)
    assert not in_doubt(curves(quick), 0.9)
    assert not in_doubt(curves(math.sqrt), 0.3)


def noisy(learner, noise, rng, turns=10):
    return [(x, learner(x) + rng.normal(0, noise)) for x in np.arange(1, turns + 1) * 0.03]


def test_the_standard_errors_are_the_spread_of_the_estimates():
    rng = np.random.default_rng(0)
    lines = np.array([trend(noisy(lambda x: x, 2.0, rng, turns=16)) for _ in range(500)])
    assert lines[:, 2:].mean(0) == pytest.approx(lines[:, :2].std(0), rel=0.1)


def share_in_doubt(learner, noise, training_noise=None):
    """Return the share of some runs in which any turn from the fourth to the tenth would call up a reserve."""
    rng, found = np.random.default_rng(0), []
    for _ in range(100):
        points = noisy(learner, noise, rng)
        training = noisy(learner, training_noise, rng) if training_noise else []
        curves = (Curve(0.03 * n, points[:n], training=training[:n]) for n in range(4, 11))
        found.append(any(in_doubt({"only": curve}, 0.4) for curve in curves))
    return np.mean(found)


def test_noise_in_the_scores_of_a_steady_learner_is_no_stall():
    assert share_in_doubt(math.sqrt, 0.04) < 0.3
    assert share_in_doubt(math.sqrt, 0.2, training_noise=0.01) < 0.05


@pytest.mark.parametrize("learner", [quick, lambda _: 0], ids=["a plateau", "chance"])
def test_and_does_not_hide_one(learner):
    assert share_in_doubt(learner, 0.03, training_noise=0.01) > 0.8


def test_two_close_learners_do_not_split_the_budget():
    learners = {"a": math.sqrt, "b": lambda spent: 0.95 * math.sqrt(spent)}
    assert np.mean([max(shares(learners, 0.03, seed).values()) for seed in range(20)]) > 0.75
