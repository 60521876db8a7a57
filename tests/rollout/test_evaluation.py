import random
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from toy_envs import Cue, Endless, Match, Walk
from toy_training import small, train, weights

import sounder
from sounder import ConfigError
from sounder._compiler.engines.compiled.engine import CompiledEngine
from sounder._seeding import seed_globals


def test_evaluate_is_a_plain_loop_over_act():
    agent = train("CartPole-v1", model=small(memory="lstm", feedback=True)).agent
    env, expected, before = gym.make("CartPole-v1"), [], weights(agent).copy()
    for episode in range(4):
        agent.reset()
        observation, reward, over, total = env.reset(seed=7 + episode)[0], None, False, 0
        while not over:
            observation, reward, *ends, _ = env.step(agent.act(observation, reward=reward))
            over, total = any(ends), total + reward
        expected.append(total)
    result = sounder.evaluate(agent, "CartPole-v1", episodes=4, seed=7)
    assert result.returns == result.lengths == expected
    assert (result.mean, result.std) == pytest.approx((np.mean(expected), np.std(expected)))
    np.testing.assert_array_equal(weights(agent), before)


def test_sampled_evaluation_differs_from_the_deterministic_and_repeats():
    agent = train(Walk).agent
    greedy, sampled, again = (
        sounder.evaluate(agent, Walk, deterministic=flag) for flag in (True, False, False)
    )
    assert greedy != sampled == again


def test_an_episode_that_never_ends_trains_and_is_evaluated_up_to_a_stated_cap():
    run = train(Endless)
    assert (run.steps, run.metrics[-1]["return_mean"]) == (256, None)
    with pytest.warns(UserWarning, match="2 of 2 episodes were stopped at max_steps=50"):
        result = sounder.evaluate(run.agent, Endless, episodes=2, max_steps=50, env_kwargs={"reward": 2.0})
    assert (result.returns, result.capped) == ([100, 100], 2)
    assert "2 stopped at 50 steps" in str(result)


def test_an_agent_is_refused_an_environment_that_it_cannot_play():
    agent = train(Walk).agent
    with pytest.raises(ConfigError, match="it observes"):
        sounder.evaluate(agent, Cue)
    with pytest.raises(ConfigError, match=r"it acts in Discrete\(2\)"):
        sounder.evaluate(agent, Match)
    with pytest.raises(ConfigError, match="takes an Agent"):
        sounder.evaluate("runs/mine", Walk)
    with pytest.raises(ConfigError, match="episodes must be"):
        sounder.evaluate(agent, Walk, episodes=0)


def test_periodic_evaluation_uses_its_own_environment_and_leaves_training_alone():
    def train_with(**options):
        return train(lambda: Endless(3), steps=512, **options)

    run = train_with(eval_env=lambda: Endless(4, reward=2.0), eval_every=128)
    assert [(row["steps"], row["eval_return"]) for row in run.metrics] == [(128 * n, 8) for n in (1, 2, 3, 4)]
    np.testing.assert_array_equal(weights(run.agent), weights(train_with().agent))


@pytest.fixture(scope="module")
def agent():
    return train(Endless, steps=8).agent


@pytest.mark.parametrize("vector", [False, True])
def test_each_episode_is_one_reset(agent, vector):
    resets = []

    class Counted(Endless):
        def reset(self, **arguments):
            resets.append(arguments.get("seed"))
            return super().reset(**arguments)

    env = sounder.Vectorized(lambda n: gym.vector.SyncVectorEnv([lambda: Counted(2)] * n))
    sounder.evaluate(agent, env if vector else lambda: Counted(2), episodes=20, seed=5)
    assert resets == list(range(5, 25))


DRAWS = {
    "random": lambda env: random.random(),
    "numpy": lambda env: np.random.random(),
    "torch": lambda env: torch.rand(1).item(),
    "space": lambda env: env.observation_space.sample().item(),
    "np_random": lambda env: env.np_random.random(),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_seed_gives_the_same_returns_whatever_the_generator_and_disturbs_none(agent, draw):
    class Careless(Endless):
        observation_space = gym.spaces.Box(-1, 1, (1,))

        def reset(self, *, seed=None, options=None):
            self.start = draw(self)
            return super().reset()

        def step(self, action):
            return super().step(action)[0], self.start + draw(self), True, False, {}

    def next_draw(after):
        seed_globals(0)
        (env := Careless()).observation_space.seed(0)
        env.np_random = np.random.default_rng(0)
        after()
        return draw(env)

    returns = sounder.evaluate(agent, Careless, episodes=4, seed=1).returns
    assert len(set(returns)) == 4
    assert sounder.evaluate(agent, Careless, episodes=2, seed=3).returns == returns[2:]
    assert next_draw(lambda: sounder.evaluate(agent, Careless)) == next_draw(lambda: None)


@pytest.mark.slow
def test_step_timeout_covers_evaluation_and_a_run_replaces_what_hangs(agent, tmp_path):
    marker = tmp_path / "hung"

    class Stuck(Endless):
        def __init__(self):
            super().__init__(limit=3)
            self.role = sounder.env_context().role

        def step(self, action):
            if self.role == "eval" and not marker.exists():
                marker.touch()
                time.sleep(1000)
            return super().step(action)

    row = train(Stuck, steps=64, eval_every=64, step_timeout=1, max_restarts=1).metrics[-1]
    assert (row["eval_return"], row["worker_restarts"]) == (3, 1)
    with pytest.raises(sounder.WorkerError, match=r"evaluation's environment.*hung for more than 0\.5 s"):
        sounder.evaluate(agent, lambda: time.sleep(1000), step_timeout=0.5)


def test_a_run_that_refuses_the_compiled_engine_is_evaluated_without_it(monkeypatch):
    forward, computed = CompiledEngine.forward, set()

    def recorded(engine, outputs, *arguments):
        computed.update(name for name, _ in outputs)
        forward(engine, outputs, *arguments)

    monkeypatch.setattr(CompiledEngine, "forward", recorded)
    agent = train(Walk, steps=64, compiled=False, eval_every=64, eval_episodes=1).agent
    sounder.evaluate(agent, Walk, episodes=1)
    agent.act([0, 0, 0])
    assert "outputs" not in computed
    train(Walk, steps=64)
    assert "outputs" in computed


@pytest.mark.parametrize(
    ("reward", "words"), [(1e-4, "0.0005 ± 0.00"), (0, "0.00 ± 0.00"), (300, "1,500.00 ± 0.00")]
)
def test_a_small_return_is_not_printed_as_zero(reward, words):
    agent = train(env := lambda: Endless(5, reward), "a2c", 0).agent
    assert str(sounder.evaluate(agent, env, episodes=2)).startswith(f"return {words} over 2")
