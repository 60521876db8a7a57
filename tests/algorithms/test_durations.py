"""Steps that are discounted by the time that they took, against closed forms."""

import dataclasses
import tomllib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv
from toy_training import pinned, small, train

import sounder
from sounder import returns
from sounder._cli import main
from sounder._learning.sources import ReplaySource
from sounder._runs.folder import RunFolder

GAMMA, LIMIT = 0.8, 12


class Jobs(gym.Env):
    """A quick job pays 1 and takes 1. A slow one pays 2 and takes `slow`.

    Step by step the slow one is better. By the clock, quick ones are worth 1 / (1 − γ) = 5, and slow ones that take 5
    only 2 / (1 − γ⁵) = 2.97.
    """

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, slow=5.0, unit=1.0):
        self.times = unit, slow and slow * unit

    def reset(self, *, seed=None, options=None):
        self.taken = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.taken += 1
        info = {"cost": 1.0} | ({} if self.times[action] is None else {"dt": self.times[action]})
        return np.ones(1, np.float32), 1.0 + action, False, self.taken == LIMIT, info


class CompiledJobs(sounder.CompiledEnv):
    observation_space, action_space, max_steps = Jobs.observation_space, Jobs.action_space, LIMIT
    dt: float

    def start(self, rng):
        self.dt = 0.0

    def observe(self, out):
        out[0] = 1.0

    def advance(self, action, rng):
        self.dt = 1.0 + 4.0 * action
        return 1.0 + action, False


class JobsForTwo(ParallelEnv):
    possible_agents = ("a", "b")

    def __init__(self):
        self.shops = {name: Jobs() for name in self.possible_agents}

    def observation_space(self, agent):
        return Jobs.observation_space

    def action_space(self, agent):
        return Jobs.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {name: shop.reset()[0] for name, shop in self.shops.items()}, {}

    def step(self, actions):
        steps = [self.shops[name].step(action) for name, action in actions.items()]
        return tuple(dict(zip(actions, part, strict=True)) for part in zip(*steps, strict=True))


def vector(mode):
    return sounder.Vectorized(lambda n: SyncVectorEnv([Jobs] * n, autoreset_mode=mode))


def batches_of(env, algorithm=None, **settings):
    """Return each update's discounts, with copies of some of its batch's arrays after `estimate`."""
    seen = []

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Watching(sounder.Algorithm):
        keeps_limits = True

        def update(self, learner, batch):
            learner.estimate(batch, gae_lambda=1.0, normalize=False)
            arrays = (
                batch.block.arrays | batch.fields | {"gamma": learner.gamma, "after": batch.next_values()}
            )
            seen.append({name: np.array(array) for name, array in arrays.items()})

    own = {"gamma": GAMMA, "normalize_rewards": False} if algorithm is None else algorithm
    train(env, Watching(rollout=30, **own), **{"steps": 120, "envs": 2, "duration": "dt"} | settings)
    return seen


def test_returns_take_a_discount_for_each_step():
    rewards, zeros, never, gamma = [1.0, 2.0, 3.0], np.zeros(3), np.zeros(3, bool), [0.5, 1.0, 0.25]
    after = [0.0, 0.0, 8.0]
    expected = [1 + 0.5 * 7, 2 + 5, 3 + 0.25 * 8]
    assert returns.n_step(rewards, after, never, never, gamma=gamma).tolist() == expected
    assert returns.gae(rewards, zeros, after, never, never, gamma=gamma, gae_lambda=1).tolist() == expected
    assert np.array_equal(
        returns.vtrace(rewards, zeros, after, never, never, zeros, gamma=gamma), [expected] * 2
    )
    with pytest.raises(sounder.ConfigError, match="gamma has shape"):
        returns.n_step(rewards, after, never, never, gamma=gamma[:2])


@pytest.mark.parametrize(
    "env", [Jobs, vector(AutoresetMode.NEXT_STEP), vector(AutoresetMode.SAME_STEP), CompiledJobs, JobsForTwo]
)
def test_every_kind_of_environment_gives_its_durations(env):
    for batch in batches_of(env):
        valid, rewards = batch["valid"][:-1], batch["rewards"]
        times = 4 * rewards - 3
        assert batch["gamma"][valid] == pytest.approx(GAMMA ** times[valid])
        for column in range(rewards.shape[1]):
            if batch["starts"][0, column] and valid[:LIMIT, column].all():
                clock = np.concatenate([[0], times[:LIMIT, column].cumsum()])
                total = GAMMA ** clock[:-1] @ rewards[:LIMIT, column]
                assert batch["episode_discounted_returns"][LIMIT - 1, column] == pytest.approx(total, 1e-5)
                total += GAMMA ** clock[-1] * batch["after"][LIMIT - 1, column]
                assert batch["returns"][0, column] == pytest.approx(total, 1e-5)


def test_the_default_discount_is_the_same_in_any_unit_of_time():
    short, long = (batches_of(Jobs(unit=unit), {"grow_horizon": True}) for unit in (2.0**-30, 2.0**30))
    for one, other in zip(short, long, strict=True):
        assert np.array_equal(one["gamma"], other["gamma"])
        assert np.array_equal(one["returns"], other["returns"])
        assert one["gamma"].min() == pytest.approx(one["gamma"].max() ** 5)
        assert 0.5 < one["gamma"].min() < 0.99


def test_a_step_that_takes_no_time_is_not_discounted():
    assert all((batch["gamma"] == 1).all() for batch in batches_of(Jobs(unit=0.0), {}))


@pytest.mark.parametrize("name", ["ppo", "a3c", "impala", "nstep-q", "dqn", "sac"])
def test_durations_turn_the_best_action(name):
    def learn(**settings):
        algorithm = pinned(
            name, gamma=GAMMA, lr=sounder.Linear(0.02), center_rewards=name in ("impala", "sac")
        )
        return train(
            Jobs, algorithm, steps=1600 if name in ("dqn", "sac") else 4000, envs=8, **settings
        ).agent

    timed = learn(duration="dt", model=small())
    assert (timed.act([1.0]), learn(model=small()).act([1.0])) == (0, 1)
    assert timed.value([1.0]) == pytest.approx(5, rel=0.12)


def test_a_replayed_target_discounts_rewards_and_costs_by_the_clock(monkeypatch):
    drawn, fill = [], ReplaySource._fill

    def watched(source, *arguments):
        fill(source, *arguments)
        drawn.append(
            {name: table[0].copy() for name, table in source._drawn.arrays.items()} | source._scalars
        )
        return True

    monkeypatch.setattr(ReplaySource, "_fill", watched)
    algorithm = pinned("sac", gamma=GAMMA, normalize_rewards=False, center_rewards=False)
    train(
        Jobs,
        algorithm,
        steps=200,
        envs=2,
        duration="dt",
        limits={"cost": 100},
        model=small(),
        eval_episodes=2,
    )
    last = drawn[-1]
    scale, offset = (
        next(x for name, x in last.items() if name.endswith(f"cost/{key}")) for key in ("scale", "offset")
    )
    jobs = [(1, GAMMA), (2, GAMMA**5)]
    targets = [(reward, 1, discount) for reward, discount in jobs]
    targets += [(r + d * later, 1 + d, d * more) for r, d in jobs for later, more in jobs]
    costs = last["costs"] / scale + (1 - last["discounts"]) * offset
    gaps = np.abs(np.hstack([last["rewards"], costs, last["discounts"]])[:, None] - targets).max(2)
    assert gaps.min(1).max() < 1e-3
    assert set(gaps.argmin(1).tolist()) >= {2, 3, 4, 5}


@pytest.mark.parametrize(
    "kind", [lambda make: make, lambda make: sounder.Vectorized(lambda n: SyncVectorEnv([make] * n))]
)
@pytest.mark.parametrize(
    ("slow", "problem"), [(None, "has no 'dt' in its info"), (-1.0, "'dt' is -1"), (np.nan, "'dt' is nan")]
)
def test_a_bad_duration_is_named(kind, slow, problem):
    with pytest.raises(sounder.EnvError, match=problem):
        batches_of(kind(lambda: Jobs(slow)))


def test_what_has_no_durations_is_refused():
    log = sounder.record("random", Jobs, steps=24)
    for env, name, data in ((log, sounder.IQL(), None), (Jobs, "dqn", log)):
        with pytest.raises(sounder.ConfigError, match="a log does not hold"):
            train(env, name, data=data, duration="dt")
    with pytest.raises(sounder.ConfigError, match="Did you mean 'dt'"):
        batches_of(CompiledJobs, duration="dts")


def test_a_run_keeps_its_durations_and_the_meaning_of_its_gamma(tmp_path):
    def saved():
        config = tomllib.loads((tmp_path / "config.toml").read_text())
        return config["duration"], config["algo"]["relative_gamma"]

    flags = f"--duration dt --steps 64 --warmup 32 --replay-size 500 --workers 1 --hidden 8 --out {tmp_path}"
    assert main(["train", "dqn", f"{__file__}:Jobs", *flags.split()]) == 0
    run = sounder.resume(tmp_path, env=Jobs, steps=128, progress=False)
    assert saved() == ("dt", True)
    assert 1 < run.metrics[-1]["mean_duration"] < 5
    sounder.resume(tmp_path, env=Jobs, steps=160, gamma=0.9, progress=False)
    assert saved() == ("dt", False)
    with pytest.raises(sounder.ConfigError, match="This run has duration='dt'"):
        train(Jobs, "dqn", steps=200, out=tmp_path, resume="auto")


def is_quick(agent):
    return agent.act([1.0]) == 0


def test_episodes_that_are_cut_by_steps_are_judged_by_the_clock(tmp_path):
    """Quick jobs earn 12 in an episode and 1 for each unit of time. Slow ones earn 24, and 0.4."""
    slow = train(Jobs, steps=1024).agent
    assert not is_quick(slow)
    run = train(Jobs, steps=6144, duration="dt", init=slow, eval_every=128, eval_episodes=1, out=tmp_path)
    assert [run.metrics[n]["eval_reward_rate"] for n in (0, -1)] == pytest.approx([0.4, 1])
    assert 0.9 < run.metrics[-1]["reward_rate"] <= 1
    assert is_quick(sounder.load(tmp_path, checkpoint="best"))
    assert not run.findings

    players = {"quick": tmp_path, "slow": slow}
    assert "quick earned most for each unit of time" in str(sounder.compare(players, Jobs, episodes=2))
    table = sounder.compare(players, Jobs, episodes=2, measure="reward_rate")
    assert table.means == pytest.approx({"quick": 1, "slow": 0.4})

    assert is_quick(train(Jobs, steps=6144, duration="dt", init=slow, limits={"cost": 20}).agent)
    candidates = sounder.Auto(candidates=[pinned("ppo"), pinned("ppo", lr=0)])
    assert is_quick(train(Jobs, candidates, steps=12_000, duration="dt", init=slow).agent)


def test_tune_goes_by_the_clock_too():
    settings = {"steps": 2048, "envs": 8, "duration": "dt", "model": small(), "progress": False}
    vary = {"lr": [1e-2]}
    tuning = sounder.tune(
        Jobs, pinned("ppo", lr=0), trials=3, seeds=1, jobs=1, vary=vary, only=True, **settings
    )
    assert tuning.to_dict()["measure"] == "reward_rate"
    assert 1 >= tuning.fresh["best"].scores[0] > tuning.fresh["start"].scores[0]


def test_once_an_episode_terminates_the_return_decides(tmp_path):
    class Breaks(Jobs):
        steps = 0

        def step(self, action):
            observation, reward, _, truncated, info = super().step(action)
            self.steps += 1
            return observation, reward, self.steps == 600, truncated, info

    slow = train(Jobs, steps=1024).agent
    run = train(Breaks, steps=6144, duration="dt", init=slow, eval_every=512, eval_episodes=1, out=tmp_path)
    assert run.metrics[-1]["terminations"] == 8
    assert RunFolder(tmp_path).best()["score"] == 12
    assert "time_limit_in_steps" in [finding.code for finding in run.findings]


@pytest.mark.parametrize(("unit", "is_found"), [(1, False), (3600, True)])
def test_a_gamma_that_leaves_nothing_of_the_next_step_is_a_finding(unit, is_found):
    run = train(Jobs, pinned("ppo", gamma=0.99), duration="dt", env_kwargs={"unit": unit})
    assert ("steps_outlast_horizon" in [finding.code for finding in run.findings]) == is_found
