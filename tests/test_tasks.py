import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from sounder import ConfigError
from sounder.tasks import TSP, BlackBox

RECTANGLE = [(0, 0), (0.75, 0), (0.75, 1), (0, 1)]  # Its diagonals are 1.25.


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["sounder/TSP-v0", "sounder/BlackBox-v0"])
def test_gymnasium_accepts_it_and_each_episode_is_new(name):
    env = gym.make(name).unwrapped
    check_env(env)
    assert not np.array_equal(env.reset(seed=0)[0], env.reset()[0])


@pytest.mark.parametrize(
    ("tour", "legs"), [([1, 2, 3], [0.75, 1, 0.75 + 1]), ([2, 1, 3], [1.25, 1, 1.25 + 1])]
)
def test_a_tour_costs_its_length(tour, legs):
    env = TSP(4)
    env.reset(options={"cities": RECTANGLE})
    steps = [env.step(city) for city in tour]
    assert [-step[1] for step in steps] == legs
    assert [step[2] for step in steps] == [False, False, True]


def test_the_observation_and_mask_follow_the_tour_and_are_not_reused():
    env = TSP(4)
    start, start_info = env.reset(options={"cities": RECTANGLE})
    observation, *_, info = env.step(2)
    assert start.tolist() == [[0, 0, 1, 1], [0.75, 0, 0, 0], [0.75, 1, 0, 0], [0, 1, 0, 0]]
    assert observation[:, 2:].tolist() == [[1, 0], [0, 0], [1, 1], [0, 0]]
    assert start_info["action_mask"].tolist() == [0, 1, 1, 1]
    assert info["action_mask"].tolist() == [0, 1, 0, 1]
    assert env.action_space.sample(info["action_mask"]) in (1, 3)


def test_a_second_visit_ends_the_episode_at_more_than_any_tour_costs():
    env = TSP(4)
    env.reset(options={"cities": RECTANGLE})
    env.step(1)
    assert env.step(1)[1:3] == (-3 * math.sqrt(2), True)


def test_rewards_add_up_to_the_fall_of_the_best_value_within_the_budget():
    env = BlackBox(dimensions=3, budget=30)
    env.action_space.seed(0)
    start, start_info = env.reset(seed=0)
    steps = [env.step(env.action_space.sample()) for _ in range(30)]
    values = [start[0], *(step[0][0] for step in steps)]
    assert [step[0][1] for step in steps] == np.minimum.accumulate(values)[1:].tolist()
    assert [step[2] for step in steps] == [False] * 29 + [True]
    fall = sum(step[1] for step in steps)
    assert fall > 0
    assert fall == pytest.approx(values[0] - min(values), abs=1e-6)
    assert fall == pytest.approx(start_info["regret"] - steps[-1][4]["regret"])


@pytest.mark.parametrize("seed", range(3))
def test_a_fine_grid_finds_the_minimum_that_regret_is_measured_from(seed):
    env = BlackBox(budget=101**2)
    env.reset(seed=seed)
    steps = [env.step(np.array(point)) for point in itertools.product(np.linspace(-1, 1, 101), repeat=2)]
    # Some point is within 0.01 on both axes, and near its minimum the function is at most 4 z².
    assert 0 <= steps[-1][4]["regret"] <= 4 * 2 * 0.01**2
    assert env.observation_space.contains(np.max([step[0] for step in steps], axis=0))


def test_a_point_outside_the_box_is_clipped():
    env = BlackBox()
    env.reset(seed=0)
    assert env.step(np.array([9.0, -np.inf]))[0][0] == env.step(np.array([1.0, -1.0]))[0][0]


def test_bad_input_is_named():
    tsp, black_box = TSP(4), BlackBox()
    tsp.reset(seed=0)
    black_box.reset(seed=0)
    for mistake, message in [
        (lambda: TSP(1), "cities must be a whole number of at least 2"),
        (lambda: tsp.reset(options={"cities": RECTANGLE[:3]}), "4 pairs"),
        (lambda: tsp.step(-1), "from 0 to 3"),
        (lambda: BlackBox(budget=0), "budget must be"),
        (lambda: black_box.step(np.zeros(3)), "2 numbers"),
        (lambda: black_box.step(np.array([0, np.nan])), "2 numbers"),
    ]:
        with pytest.raises(ConfigError, match=message):
            mistake()
