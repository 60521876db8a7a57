"""No default changes what is optimised: a cost now is paid for a larger reward at the end of the episode."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from toy_envs import Endless
from toy_games import Together
from toy_training import pinned, train

import sounder
from sounder._learning.commitments import Commitments


class Bond(sounder.CompiledEnv):
    """Up to 1 can be put in at each of the first five steps, and is doubled at the last. The best return is 5."""

    observation_space, action_space = Box(0, 1, (2,)), Box(0, 1, (1,))
    length: int = 200
    time: int
    held: float

    def start(self, rng):
        self.time, self.held = 0, 0.0

    def advance(self, action, rng):
        return self.put_in(float(action[0]))

    def put_in(self, amount):
        paid = amount * (self.time < 5)
        self.time, self.held = self.time + 1, self.held + paid
        return 2 * self.held * (self.time == self.length) - paid, self.time == self.length

    def observe(self, out):
        out[0], out[1] = self.time / self.length, self.held / 5


class WholeBond(Bond):
    action_space = Discrete(2)

    def advance(self, action, rng):
        return self.put_in(float(action))


class Seed(WholeBond):
    """Only the first choice counts: eat the seed for 3 now, or have 5 at the end."""

    def advance(self, action, rng):
        first = self.time == 0
        self.time, self.held = self.time + 1, self.held + action * first
        over = self.time == self.length
        return 3.0 * first * (1 - action) + 5 * self.held * over, over


class Lease(WholeBond):
    """Only the first choice counts: pay 1 a step for 300 steps and then get 2 for as long, or break even."""

    def advance(self, action, rng):
        self.held += action * (self.time == 0)
        self.time += 1
        leased = -1.0 if self.time <= 300 else 2.0
        return leased if self.held else 1.0 - 2 * (self.time % 2), self.time == 600


class Orchard(sounder.CompiledEnv):
    """Each of the first 50 steps can plant a tree for 3, which bears `crop` over 200 steps once it is `ripe`.

    Later steps pay 1 for following a cue, and each episode has its own `weather`. All trees give 1,000, and none 550.
    """

    observation_space, action_space = Box(-1, 1, (4,)), Discrete(2)
    crop: float = 12.0
    ripe: int = 400
    weather: float = 0.0
    time: int
    trees: float
    cue: int
    sun: float

    def start(self, rng):
        self.time, self.trees, self.cue, self.sun = 0, 0.0, -1, rng.uniform(-1, 1)

    def advance(self, action, rng):
        reward = self.weather * self.sun + 1.0 * (action == self.cue)
        if self.time < 50:
            self.trees += action
            reward -= 3.0 * action
        if self.ripe <= self.time < self.ripe + 200:
            reward += self.crop / 200 * self.trees
        self.time += 1
        self.cue = int(rng.random() < 0.5) if self.time >= 50 else -1
        return reward, self.time == 600

    def observe(self, out):
        out[0], out[1], out[2], out[3] = self.time / 600, self.trees / 50, self.cue, self.sun


class Savers(Together):
    """Two agents, each with a bond of its own."""

    def __init__(self, length):
        self.bonds = {name: WholeBond(length=length) for name in ("ann", "bob")}
        self.spaces = dict.fromkeys(self.bonds, (WholeBond.observation_space, WholeBond.action_space))
        super().__init__()

    def reset(self, seed=None, options=None):
        self.agents = list(self.bonds)
        return self.by_agent([bond.reset() for bond in self.bonds.values()])

    def step(self, actions):
        results = self.by_agent([bond.step(actions[name]) for name, bond in self.bonds.items()])
        self.agents = [] if results[2]["ann"] else self.agents
        return results

    def by_agent(self, results):
        return tuple(dict(zip(self.bonds, part, strict=True)) for part in zip(*results, strict=True))


def learnt(env, algo, steps, **options):
    run = sounder.train(env, algo, steps=steps, workers=1, progress=False, **options)
    return sounder.evaluate(
        run.agents or run.agent, env, episodes=1, env_kwargs=options.get("env_kwargs")
    ).mean


@pytest.mark.slow
@pytest.mark.parametrize("env", [Bond, WholeBond], ids=["continuous", "discrete"])
@pytest.mark.parametrize(
    ("algo", "steps"),
    [
        ("ppo", "200k"),
        ("trpo", "150k"),
        ("reinforce", "200k"),
        ("appo", "300k"),
        ("a3c", "400k"),
        ("impala", "600k"),
    ],
)
def test_a_payoff_after_200_steps_is_learnt(algo, steps, env):
    assert learnt(env, algo, steps) > 3.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env", "length", "steps"),
    [("nstep-q", WholeBond, 200, "500k"), ("dqn", WholeBond, 150, "70k"), ("sac", Bond, 80, "25k")],
)
def test_and_by_action_values(algo, env, length, steps):
    assert learnt(env, algo, steps, env_kwargs={"length": length}, model=sounder.Model(hidden=(32, 32))) > 3.9


@pytest.mark.slow
def test_and_where_one_choice_decides():
    assert learnt(Seed, "ppo", "200k", env_kwargs={"length": 150}) == 5


@pytest.mark.slow
def test_and_by_action_values_where_the_cost_and_the_payoff_are_both_steady():
    assert (
        learnt(Lease, "dqn", "100k", env_kwargs={"length": 600}, model=sounder.Model(hidden=(32, 32))) == 300
    )


@pytest.mark.slow
def test_and_where_other_rewards_hide_them():
    assert learnt(Orchard, "dqn", "100k", model=sounder.Model(hidden=(32, 32))) > 650


@pytest.mark.slow
def test_and_in_a_game():
    assert learnt(Savers, "ppo", "60k", env_kwargs={"length": 80}, model=sounder.Model(hidden=(32, 32))) > 3.9


def test_the_horizon_grows_geometrically_and_does_not_shrink_when_a_run_is_extended(tmp_path):
    algo, env = sounder.PPO(rollout=250, epochs=1), lambda: Endless(limit=210)
    sounder.train(env, algo, steps=20_000, envs=8, workers=1, out=tmp_path, progress=False)
    run = sounder.resume(tmp_path, env=env, steps=60_000, progress=False)
    expected = [70 * 12 ** (n / 6) for n in range(6)] + [4 * 210] * 24
    assert [1 / (1 - row["gamma"]) for row in run.metrics] == pytest.approx(expected)


@pytest.mark.parametrize("algo", ["ppo", "dppo", "trpo", "appo"])
def test_algorithms_that_take_large_steps_begin_with_a_short_horizon(algo):
    """Under the full one from the start, they teach a robot that is paid for staying up to stand still."""
    run = sounder.train(lambda: Endless(limit=60), algo, steps=12_000, envs=2, workers=1, progress=False)
    horizons = [1 / (1 - row["gamma"]) for row in run.metrics if row["episodes"]]
    assert horizons[0] < 60
    assert horizons[-1] == pytest.approx(4 * 60)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "reward", "horizon"), [(5, 1.0, 100), (60, 1.0, 240), (60, 0.0, 100), (300, 1.0, 1000)]
)
def test_the_horizon_is_four_episodes(limit, reward, horizon):
    settings = pinned("a2c", gamma=0.999, limit_horizon=True)
    run = train(lambda: Endless(limit, reward), settings, 3000, envs=2)
    assert run.metrics[-1]["gamma"] == pytest.approx(1 - 1 / horizon)


def test_a_gamma_given_on_resuming_is_followed_as_it_stands(tmp_path):
    def gamma_after_resuming(steps, **given):
        return sounder.resume(tmp_path, env=env, steps=steps, progress=False, **given).metrics[-1]["gamma"]

    train(env := lambda: Endless(limit=5), sounder.PPO(rollout=32, epochs=1), 64, envs=2, out=tmp_path)
    assert gamma_after_resuming(640, gamma=0.9999, limit_horizon=True) == pytest.approx(0.99)
    run = sounder.resume(tmp_path, env=env, steps=768, progress=False, gamma=0.9999)
    assert run.metrics[-1].get("gamma", run.algo.gamma) == 0.9999


@pytest.mark.parametrize("payoff", [0.01, 1.0, 50.0])
def test_action_values_look_further_than_200_steps_only_where_a_few_steps_pay_most(payoff):
    class Job(Endless):
        def step(self, action):
            self.reward = 3 * payoff if self.t == 299 else -0.01
            return super().step(action)

    squares, sizes = 299 * 0.01**2 + (3 * payoff) ** 2, 299 * 0.01 + 3 * payoff
    horizon = np.clip(10 * 300 * squares / sizes**2, 200, 1000)
    settings = pinned("dqn", gamma=0.999, limit_horizon=True, rollout=300, warmup=10**6)
    run = train(lambda: Job(300), settings, 2400, envs=2)
    assert run.metrics[-1]["gamma"] == pytest.approx(1 - 1 / horizon)


@pytest.mark.parametrize(
    ("orchard", "horizon"),
    [
        ({}, 1000),
        ({"weather": 2.0}, 1000),
        ({"crop": 3.0}, 200),
        ({"ripe": 50}, 200),
        ({"crop": 0.0, "weather": 2.0}, 200),
    ],
    ids=["a late gain", "whatever the weather", "late, but no gain", "a gain, but soon", "only weather"],
)
def test_and_where_episodes_show_that_200_steps_would_give_up_a_gain(orchard, horizon, tmp_path):
    """A tree is worth -3 + 12 × 0.08 under the short horizon, or -3 + 12 × 0.56 if it bears from step 50 on."""
    settings = pinned("dqn", gamma=0.999, limit_horizon=True, rollout=300, warmup=10**6)
    run = train(lambda: Orchard(**orchard), settings, 36_000, out=tmp_path)
    resumed = sounder.resume(tmp_path, env=lambda: Orchard(**orchard), steps=38_000, progress=False)
    assert run.metrics[-1]["gamma"] == resumed.metrics[-1]["gamma"] == pytest.approx(1 - 1 / horizon)
    for each in (run, resumed):  # The trees are a choice that lasts, whatever they pay.
        doubts = [finding.evidence[:7] for finding in each.findings if finding.code == "horizon_in_doubt"]
        assert doubts == ["Input 1"] * (horizon == 200)


@pytest.mark.parametrize(
    ("seen", "is_found"),
    [
        (lambda rng: rng.integers(2) * 1.1 ** np.arange(6) * (np.arange(6) > 0), True),
        (lambda rng: rng.normal() * np.ones(6), False),
        (lambda rng: np.arange(6.0), False),
        (lambda rng: rng.normal(0, [0, 1, 0.1, 0.1, 0.1, 0.1]).cumsum(), False),
        (lambda rng: 1.0 * (np.arange(6) >= rng.integers(1, 30)), False),
    ],
    ids=["a deposit with interest", "the weather", "a clock", "a heading", "a fall at any time"],
)
def test_only_a_choice_that_lasts_leaves_the_horizon_in_doubt(seen, is_found):
    rng, state = np.random.default_rng(0), {}
    commitments = Commitments(2, state)
    for _ in range(64):
        commitments.add(list(seen(rng)[:, None]))
    assert bool(state) == is_found


def test_and_where_only_the_cost_shows_that_because_the_observation_is_an_image():
    def env():
        blank = np.zeros((36, 36, 1), np.uint8)
        return gym.wrappers.TransformObservation(
            Orchard(), lambda _: blank, Box(0, 255, blank.shape, np.uint8)
        )

    settings = pinned("dqn", gamma=0.999, limit_horizon=True, rollout=300, warmup=10**6)
    assert train(env, settings, 36_000).metrics[-1]["gamma"] == pytest.approx(0.999)


@pytest.mark.parametrize("algo", ["a2c", "a3c", "dqn"])
def test_centring_leaves_the_values_as_they_were(algo, tmp_path):
    agent = train(lambda: Endless(limit=5), pinned(algo, gamma=0.999, center_rewards=True), 4000).agent
    loaded = sounder.load(agent.save(tmp_path / "agent.safetensors"))
    assert loaded.value(np.zeros(1)) == agent.value(np.zeros(1)) == pytest.approx(1000, rel=0.01)
    carried = train(lambda: Endless(limit=5), pinned(algo, gamma=0.999), 1000, init=agent).agent
    assert carried.value(np.zeros(1)) == pytest.approx(1000, rel=0.01)


def test_and_where_episodes_terminate():
    settings = pinned("a2c", center_rewards=True, saturation_penalty=0.0)
    agent = train(lambda: WholeBond(length=6), settings, 12_000).agent
    assert agent.value([5 / 6, 1]) == pytest.approx(10, abs=0.5)
    assert agent.value([0, 0]) == pytest.approx(10 * 0.9**5 - (1 - 0.9**5) / 0.1, abs=0.5)


def codes(env, algo, steps=40_000, **options):
    run = sounder.train(env, algo, steps=steps, workers=1, progress=False, **options)
    assert not any("lower gamma" in finding.advice.lower() for finding in run.findings)
    return [finding.code for finding in run.findings]


@pytest.mark.parametrize(("gamma", "found"), [(0.9, True), (None, False)])
def test_a_discount_that_gives_up_the_payoff_is_found(gamma, found):
    assert ("discount_misleads" in codes(Bond, sounder.PPO(gamma=gamma), env_kwargs={"length": 20})) == found


def test_the_discounted_return_counts_from_the_episodes_first_step():
    run = train(lambda: Endless(limit=20), "a2c", 1000)
    assert run.metrics[-1]["discounted_return"] == pytest.approx((1 - 0.9**20) / 0.1)


class Day(gym.Env):
    """Shows a random number and `clock(hour)`, for 12 hours."""

    action_space = Discrete(2)

    def __init__(self, clock, terminates=False):
        self.clock, self.terminates = clock, terminates
        hour = Discrete(13) if isinstance(clock(0), int) else Box(-99, 99, ())
        self.observation_space = gym.spaces.Tuple([Box(0, 1, ()), hour])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour = 0
        return (self.np_random.random(), self.clock(0)), {}

    def step(self, action):
        self.hour += 1
        over, seen = self.hour == 12, (self.np_random.random(), self.clock(self.hour))
        return seen, float(action), over and self.terminates, over and not self.terminates, {}


@pytest.mark.parametrize(
    ("algo", "clock", "terminates", "found"),
    [
        ("ppo", lambda hour: hour / 12, False, True),
        ("a3c", lambda hour: 12.0 - hour, False, True),
        ("dqn", lambda hour: hour, False, True),
        ("ppo", lambda hour: hour / 12, True, False),
        ("ppo", lambda hour: hour % 12 / 12, False, False),
        ("ppo", lambda hour: 0.0, False, False),
    ],
    ids=["a clock", "a countdown", "one-hot", "terminated", "it wraps around", "no clock"],
)
def test_a_clock_at_a_time_limit_is_found(algo, clock, terminates, found):
    run = train(lambda: Day(clock, terminates), algo, 4000)
    assert ("time_limit_observed" in [finding.code for finding in run.findings]) == found
