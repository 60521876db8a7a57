import functools
import math
import tomllib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from toy_limits import Boiler, CompiledShop, Shop, Shops, exactly
from toy_training import pinned, small

import sounder
from sounder import ConfigError, EnvError
from sounder._config.measure import Measure
from sounder._health.limits import nothing_earned, return_given_up
from sounder._rollout.outcomes import Evaluation
from sounder._training.limit_test import LimitTest

LIMIT = {"cost": 3}
train = functools.partial(sounder.train, workers=1, progress=False)


def short(env, algo="ppo", **settings):
    return train(
        env, pinned(algo), **{"steps": 1024, "envs": 8, "model": small(), "limits": LIMIT} | settings
    )


def codes(run):
    return [finding.code for finding in run.findings]


def column(run, name):
    return [row[name] for row in run.metrics if row.get(name) is not None]


class Dial(gym.Env):
    """Each of five steps pays 1 and costs 1 for action 1. The greedy agent takes all or none of them."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self._time += 1
        return np.zeros(1, np.float32), float(action), False, self._time == 5, {"cost": float(action)}


@pytest.mark.parametrize(("algo", "steps"), [("ppo", 80_000), ("a2c", 150_000), ("impala", 150_000)])
def test_the_agent_keeps_the_limit_and_earns_nearly_all_that_it_allows(algo, steps):
    run = train(CompiledShop, algo, steps=steps, limits=LIMIT)
    earned, taken = exactly(run.agent)
    assert taken <= 3
    assert earned > 0.85 * 2.55
    assert codes(run) == []
    multipliers = column(run, "multiplier/cost")
    assert np.std(np.log(multipliers[len(multipliers) // 2 :])) < 0.25


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "steps"), [("ppo", 30_000), (sounder.SAC(warmup=256, minibatch=64), 5_000)])
def test_each_of_two_limits_holds_its_own_valve(algo, steps):
    run = train(Boiler, algo, steps=steps, limits={"heat": 2.5, "water/used": 4}, model=small(hidden=(32,)))
    action = run.agent.act(np.zeros(1, np.float32))
    assert (action <= [0.5, 0.4]).all()
    assert (action > [0.4, 0.3]).all()


def test_the_limit_holds_for_the_greedy_agent_where_only_a_noisy_one_could_use_it_up():
    run = train(Dial, "ppo", steps=10_000, limits={"cost": 4})
    assert sounder.evaluate(run.agent, Dial).totals["cost"] == [0] * 10
    assert "return_given_up" in codes(run)


@pytest.mark.parametrize(("earned", "is_found"), [(0.0, True), (0.55, False)])
def test_an_agent_that_earns_far_less_than_the_later_ones_is_a_finding(earned, is_found):
    rows = [
        {"steps": n, "eval_return": x, "eval_return_error": 0.01, "eval_info_total/cost": 3}
        for n, x in enumerate([earned, 0.1, 0.2, 0.3, 0.6, 0.7, 0.6])
    ]
    assert bool(return_given_up(LIMIT, rows, rows[0])) == is_found


@pytest.mark.parametrize(
    ("earned", "total", "untrained", "is_found"),
    [
        (0.0, 0.0, [], True),
        (0.1, 0.5, [2, 3], True),
        (-9.0, 0.0, [-8, -10], True),
        (2.0, 2.5, [2, 3], False),
        (4.0, 0.5, [2, 3], False),
        (0.0, 0.0, [-8, -10], False),
    ],
    ids=["nothing", "little", "as many penalties", "the limit costs it", "it has learnt", "no penalty"],
)
def test_and_so_is_one_that_does_next_to_nothing(earned, total, untrained, is_found):
    row = {"eval_return": earned, "eval_return_error": 0.0, "eval_info_total/cost": total}
    assert bool(nothing_earned(LIMIT, [row], row, untrained)) == is_found


def test_also_where_no_agent_has_learnt_and_random_play_breaks_the_limit():
    run = train(Dial, pinned("a2c", lr=0), steps=512, model=small(), limits={"cost": 1})
    assert column(run, "info_total/cost")[0] > 1
    assert set(column(run, "eval_return")) == {0}
    assert "return_given_up" in codes(run)


def test_returns_are_the_environments_own_and_totals_are_sums_over_episodes():
    run = short(Dial, steps=2048)
    assert max(column(run, "multiplier/cost")) > 0
    assert column(run, "eval_return") == column(run, "eval_info_total/cost")
    assert column(run, "undiscounted_return") == pytest.approx(column(run, "info_total/cost"))


def test_best_by_alone_gives_the_column_of_a_total():
    run = short(Dial, "a2c", limits=None, best_by="-info_total/cost")
    assert column(run, "undiscounted_return") == pytest.approx(column(run, "info_total/cost"))
    assert not column(run, "multiplier/cost")


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_the_units_of_a_cost_and_the_way_that_it_is_reported_do_not_matter(algo):
    def result(unit=1.0, report=lambda cost: {"cost": cost}):
        run = short(functools.partial(Shop, unit, report), algo, limits={"cost": 3 * unit})
        return pytest.approx(column(run, "multiplier/cost"), rel=1e-3), column(run, "eval_return")

    multipliers, returns = result()
    assert max(multipliers.expected) > 0
    for other in (
        result(2.0**-20),
        result(2.0**20),
        result(report=lambda cost: {"cost": cost} if cost else {}),
        result(report=lambda cost: {"cost": np.array([cost > 0])}),
    ):
        assert other[0].expected == multipliers
        assert other[1] == returns


def test_a_limit_that_never_binds_leaves_the_unconstrained_return():
    run = train(CompiledShop, "ppo", steps=20_000, limits={"cost": 20})
    assert max(column(run, "multiplier/cost")) == 0
    assert exactly(run.agent)[0] > 0.99 * 5


def test_a_limit_that_cannot_be_met_is_a_finding():
    run = short(functools.partial(Shop, report=lambda cost: {"cost": cost + 1}))
    assert codes(run) == ["limit_not_met"]


def test_a_misspelt_cost_is_a_finding():
    (finding,) = short(Shop, limits={"cots": 3}).findings
    assert (finding.code, "'cost'" in str(finding)) == ("cost_missing", True)


def test_a_cost_that_only_the_first_agents_environment_had_is_a_finding():
    start = short(Shop, "a2c").agent
    assert codes(short(functools.partial(Shop, report=lambda _: {}), "a2c", init=start)) == ["cost_missing"]


def test_an_environment_for_evaluation_that_lacks_the_cost_shows_nothing():
    run = short(Shop, "a2c", eval_env=functools.partial(Shop, report=lambda _: {}))
    assert codes(run) == ["cost_missing", "limit_not_met"]
    assert max(column(run, "multiplier/cost")) > 0


def test_an_agent_that_passed_before_any_crash_was_known_no_longer_counts():
    steps = iter(range(10**9))

    def report(_):
        return {"cost": float(next(steps) > 600)}

    run = short(functools.partial(Shop, report=report), "a2c", limits={"cost": 0.5})
    assert run.metrics[0]["eval_info_total/cost"] == 0
    assert codes(run) == ["limit_not_met"]


def test_an_agent_may_avoid_a_cost_that_is_reported_only_when_it_occurs_in_evaluation_too():
    sparse = functools.partial(Shop, report=lambda cost: {"cost": cost} if cost else {})
    assert "cost_missing" not in codes(short(sparse, "a2c", eval_env=sparse, limits={"cost": 0}))


@pytest.mark.parametrize("cost", [math.nan, math.inf, "high", [1.0, 2.0]])
def test_a_cost_that_is_no_finite_number_is_an_error_that_names_it(cost):
    with pytest.raises(EnvError, match="'cost'"):
        short(functools.partial(Shop, report=lambda _: {"cost": cost}))


@pytest.mark.parametrize("limits", [25, {"cost": math.nan}, {"cost": "low"}, "cost", {3: 3}, {"_cost": 3}])
def test_limits_must_be_numbers_by_name(limits):
    with pytest.raises(ConfigError, match="limits must be"):
        short(Shop, limits=limits)


@pytest.mark.parametrize("algo", ["dqn", "td3", "trpo", "a3c"])
def test_an_algorithm_that_would_ignore_limits_refuses_them(algo):
    with pytest.raises(ConfigError, match="cannot keep limits"):
        short(Boiler if algo == "td3" else Shop, algo)


def test_a_vector_environment_reports_the_same_costs_as_its_members():
    def make(count):
        return gym.vector.SyncVectorEnv([Dial] * count)

    run = short(sounder.Vectorized(make), "a2c")
    assert column(run, "undiscounted_return") == pytest.approx(column(run, "info_total/cost"))


def test_in_a_game_the_limit_is_on_the_mean_over_the_agents():
    run = train(Shops, pinned("ppo"), steps=8_000, envs=16, model=small(), limits={"cost": 4})
    first, second = (exactly(agent)[1] for agent in run.agents.values())
    assert 2 < (first + 2 * second) / 2 <= 4


def test_a_folder_gives_the_agent_that_train_gave_and_resumes_under_a_tighter_limit(tmp_path):
    run = train(CompiledShop, "ppo", steps=40_000, limits=LIMIT, out=tmp_path)
    assert tomllib.loads((tmp_path / "config.toml").read_text())["limits"] == LIMIT
    loaded = sounder.load(tmp_path)
    assert (exactly(loaded), loaded.limits) == (exactly(run.agent), LIMIT)
    with pytest.raises(ConfigError, match="has spent its budget"):
        sounder.resume(tmp_path, env=CompiledShop, limits={"cost": 1}, progress=False)
    tighter = sounder.resume(tmp_path, env=CompiledShop, steps=80_000, limits={"cost": 1}, progress=False)
    assert exactly(tighter.agent) == exactly(sounder.load(tmp_path))
    assert 0.3 < exactly(tighter.agent)[1] <= 1


@pytest.mark.slow
def test_auto_gives_an_agent_within_the_limits_and_says_its_total():
    candidates = [sounder.A2C(), sounder.A2C(lr=3e-3)]
    run = train(CompiledShop, sounder.Auto(candidates=candidates), steps=150_000, limits=LIMIT)
    assert 2 < exactly(run.agent)[1] <= 3
    assert "of 'cost' for a limit of 3" in run.verdict


def played(totals):
    return Evaluation([0.0] * len(totals), [1] * len(totals), 0, _sums=[{"cost": x} for x in totals])


@pytest.mark.parametrize(
    "draw", [lambda rng, n: rng.normal(26, 10, n), lambda rng, n: 520.0 * (rng.random(n) < 0.05)]
)
def test_an_agent_that_is_just_over_its_limit_is_seldom_accepted(draw):
    rng, test = np.random.default_rng(0), LimitTest({"cost": 25}, {"cost": 520.0}, 10, 200, {})

    def play(count):
        return played(draw(rng, count).tolist())

    assert sum(test.accepts(test.settle(play(10), play, lambda _: True)) for _ in range(200)) < 10


@pytest.mark.parametrize(("limit", "episodes"), [(0.01, range(300, 450)), (0.001, None)])
def test_a_chance_is_ruled_out_only_by_the_rule_of_three(limit, episodes):
    test = LimitTest.planned({"cost": limit}, {"cost": 0}, {"cost": 1}, 10, 60)
    result = test.settle(played([0.0] * 10), lambda count: played([0.0] * count), lambda _: True)
    assert test.accepts(result) == bool(episodes)
    assert not episodes or len(result.returns) in episodes


def test_a_cost_that_never_varies_is_accepted_on_the_fewest_episodes_even_at_its_limit():
    test = LimitTest({"cost": 1}, {"cost": 1}, 10, 200, {})
    assert not test.accepts(played([1.0] * 9))
    assert test.accepts(played([sum([0.1] * 10) + 1e-9] * 10))


@pytest.mark.parametrize(("last", "high", "chosen"), [(9.0, 3.0, 2), (7.0, 3.0, 0), (12.0, 3.1, 0)])
def test_the_latest_agent_within_the_limits_is_chosen_unless_an_earlier_one_is_clearly_better(
    last, high, chosen
):
    rows = [
        {"eval_return": score, "eval_return_error": 1.0, "eval_info_total_high/cost": bound}
        for score, bound in ((10.0, 2.0), (20.0, 4.0), (last, high))
    ]
    assert Measure.of({"limits": LIMIT}).deployed_row(rows) is rows[chosen]
