import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Cue, Endless, Match, Walk
from toy_training import small, train, weights

import sounder
from sounder import ConfigError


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
