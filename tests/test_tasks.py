import itertools
import math

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from gymnasium.utils.env_checker import check_env
from toy_compiled import as_python
from toy_training import batches_of, pinned

import sounder
from sounder import ConfigError
from sounder.tasks import TSP, BlackBox, ConnectFour, GridWorld, Inventory, JobShop, Salesman

RECTANGLE = [(0, 0), (0.75, 0), (0.75, 1), (0, 1)]  # Its diagonals are 1.25.


@pytest.mark.filterwarnings("error", "ignore:.*(infinity|symmetric and normalized|out of date)")
@pytest.mark.parametrize(
    "name", sorted({*sounder.tasks.__all__} - {"ConnectFour", "LeducPoker", "JobShop", "Salesman"})
)
def test_gymnasium_accepts_it_and_each_episode_is_new(name):
    env = gym.make(f"sounder/{name}-v0").unwrapped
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


@pytest.mark.parametrize(("name", "twin"), [("CartPole", "CartPole-v1"), ("Pendulum", "Pendulum-v1")])
def test_compiled_it_follows_its_gymnasium_twin_step_for_step(name, twin):
    ours, theirs = gym.make(f"sounder/{name}-v0"), gym.make(twin)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert ours.unwrapped.max_steps == theirs.spec.max_episode_steps
    compiled, python = (
        batches_of(env, pinned("a2c", lr=0, rollout=210), steps=1, envs=3, compiled=True)[0]
        for env in (ours.spec.id, twin)
    )
    assert (compiled.terminated | compiled.truncated).any()
    for field in ("observations", "actions", "rewards", "terminated", "truncated"):
        # Gymnasium's Pendulum works out the torque's part in float32.
        np.testing.assert_allclose(getattr(compiled, field), getattr(python, field), atol=2e-3, err_msg=field)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* is not compiled")
@pytest.mark.parametrize("env", [GridWorld, Inventory])
def test_the_others_are_the_same_compiled_as_in_python(env):
    compiled, python = (
        batches_of(each, pinned("a2c", rollout=110), steps=1, envs=2, compiled=required)[0]
        for each, required in ((env, True), (as_python(env), None))
    )
    for field in ("observations", "actions", "rewards", "truncated"):
        np.testing.assert_array_equal(getattr(compiled, field), getattr(python, field), field)


def test_the_grids_goal_can_be_reached_by_legal_moves_even_among_all_walls():
    def towards_goal(observation, mask):
        down, right = observation[:2]
        return np.argmax(mask & np.array([down < 0, right > 0, down > 0, right < 0]))

    result = sounder.evaluate(towards_goal, GridWorld, env_kwargs={"clutter": 1, "size": 6}, episodes=20)
    assert all(info["arrived"] for info in result.infos)
    assert result.returns == pytest.approx([1 - 0.01 * (length - 1) for length in result.lengths])


def test_an_order_comes_two_mornings_later_and_is_wasted_after_four_days():
    env = Inventory(shoppers=0, max_steps=6)
    env.reset(seed=0)
    steps = [env.step([7 * (day == 0), 0, 0, 0]) for day in range(6)]
    assert [step[1] for step in steps] == [-7 * 1.2, 0, 0, 0, 0, 0]
    assert [step[0][:5].tolist() for step in steps] == (7 * np.eye(6, 5)[[4, 0, 1, 2, 3, 5]]).tolist()
    assert steps[-1][4] == {"sold": 0, "wasted": 7, "turned_away": 0}


@pytest.mark.parametrize(("choosy", "age"), [(1, 1), (0, 3)])
def test_shoppers_take_the_freshest_or_the_oldest_and_pay_its_price(choosy, age):
    env = Inventory(shoppers=4, popularity=[1, 0, 0, 0], choosy=choosy)
    env.reset(seed=0)
    env.stock[0] = 9, 0, 9, 0
    reward = env.step([0, 0, 0, 0])[1]
    assert 0 < env.sold < 9
    assert reward == 2.0 * env.sold
    assert (env.stock[0, age], env.stock.sum()) == (9 - env.sold, 18 - env.sold)


def test_connect_four_is_pettingzoos_move_for_move():
    theirs, ours, rng = (
        pettingzoo.make("aec", "classic/connect_four-v3"),
        ConnectFour(),
        np.random.default_rng(0),
    )
    draw = [int(column) for column in "436014551150160155104632660465204242223333"]
    outcomes = set()
    for game in range(25):
        theirs.reset()
        position, moves = ours.reset(), iter(draw)
        while position.due:
            (mover,), seen = position.due, theirs.observe(theirs.agent_selection)
            assert (theirs.agent_selection, any(theirs.terminations.values())) == (f"player_{mover}", False)
            np.testing.assert_array_equal(position.observations[mover], seen["observation"])
            np.testing.assert_array_equal(position.masks[mover], seen["action_mask"])
            column = rng.choice(np.flatnonzero(seen["action_mask"])) if game else next(moves)
            theirs.step(column)
            position = ours.step(column)
            assert position.rewards.tolist() == list(theirs.rewards.values())
        assert all(theirs.terminations.values())
        outcomes.add(position.rewards[0])
    assert outcomes == {-1, 0, 1}


def test_the_salesman_sees_the_open_cities_while_facing_home():
    env = gym.make("sounder/TSP-v1", points=RECTANGLE)
    start, _ = env.reset(seed=0)
    np.testing.assert_array_equal(
        start["cities"], [[0.75, 0, 0.75, 0.75], [0.75, 1, 1.25, 1.25], [0, 1, 1, 1]]
    )
    steps = [env.step(row) for row in (0, 1, 0)]
    np.testing.assert_array_equal(steps[0][0]["cities"], [[0, -1, 1, 1.25], [0.75, -1, 1.25, 1]])
    assert [step[0]["home"].item() for step in steps] == [0.75, 1, 1.25]
    assert [step[1:3] for step in steps] == [(-0.75, False), (-1.25, False), (-0.75 - 1.25, True)]
    assert all(step[0] in env.observation_space for step in steps)
    assert (steps[-1][0]["cities"].shape, env.unwrapped.tour.tolist()) == ((0, 4), [0, 1, 3, 2])


def makespan_by_the_clock(routes, durations):
    """At each tick, each free machine takes the waiting job with the most work left, or the first of those."""
    left = [list(zip(route, times, strict=True)) for route, times in zip(routes, durations, strict=True)]
    job_free, machine_free = [0] * len(left), [0] * len(routes[0])
    for tick in itertools.takewhile(lambda _: any(left), itertools.count()):
        for job in sorted(range(len(left)), key=lambda job: -sum(time for _, time in left[job])):
            if left[job] and max(job_free[job], machine_free[left[job][0][0]]) <= tick:
                machine, time = left[job].pop(0)
                job_free[job] = machine_free[machine] = tick + time
    return max(job_free)


@pytest.mark.parametrize(("jobs", "machines"), [((2, 9), 4), (1, 3), (5, 1), (range(12, 13), 10)])
def test_the_shops_makespan_is_that_of_a_plain_scheduler(jobs, machines):
    env = gym.make("sounder/JobShop-v0", jobs=jobs, machines=machines).unwrapped
    for seed in range(5):
        (observation, info), total, done = env.reset(seed=seed), 0, False
        routes, durations = env.routes[: env.count], env.durations[: env.count]
        assert (np.sort(routes) == np.arange(machines)).all()
        while not done:
            row = np.where(info["action_mask"], observation["jobs"][:, 2], -1).argmax()
            observation, reward, done, _, info = env.step(row)
            total += reward
            assert observation in env.observation_space
        loads = np.bincount(routes.ravel(), durations.ravel())
        assert info["makespan"] == makespan_by_the_clock(routes.tolist(), durations.tolist())
        assert max(loads.max(), durations.sum(1).max()) == info["bound"] <= info["makespan"]
        assert total == pytest.approx(1 - info["makespan"] / info["bound"])


def test_bad_input_to_the_tasks_with_lists_is_named():
    for mistake, message in [
        (lambda: Salesman(cities=1), "cities must be a whole number of at least 2"),
        (lambda: Salesman(points=[(0, 0), (2, 0)]), "pairs of coordinates from 0 to 1"),
        (lambda: Salesman(5, RECTANGLE), "there are 4 points"),
        (lambda: JobShop(jobs=(9, 6)), "the fewest and the most"),
        (lambda: JobShop(machines=0), "machines must be"),
    ]:
        with pytest.raises(ConfigError, match=message):
            mistake()
    for env in (Salesman(cities=4), JobShop(jobs=3)):
        env.reset(seed=0)
        for action in (-1, 3):
            with pytest.raises(ValueError, match=r"not the row|not waiting"):
                env.step(action)
