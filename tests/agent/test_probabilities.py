"""`probabilities` and `log_prob` describe what `act` draws."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from toy_envs import Cue, MaskedCue, Match
from toy_training import small, train

from sounder import ConfigError

OBSERVATION, DRAWS = np.float32([0.5, -0.2, 0.9]), 20_000


def draws(agent):
    agent.reset(seed=0)
    return agent.act_batch(np.tile(OBSERVATION, (DRAWS, 1)), deterministic=False)[0]


def test_a_discrete_policy_is_the_softmax_of_its_logits():
    agent = train(Match(action_space=Discrete(3, start=-1))).agent
    with torch.no_grad():
        agent.module.policy.weight[:], agent.module.policy.bias[:] = 0, torch.tensor([1.0, 2, 5]).log()
    np.testing.assert_allclose(agent.probabilities(OBSERVATION), [1 / 8, 2 / 8, 5 / 8], rtol=1e-5)
    np.testing.assert_allclose(np.bincount(draws(agent) + 1) / DRAWS, [1 / 8, 2 / 8, 5 / 8], atol=0.015)
    assert agent.log_prob(OBSERVATION, 0) == pytest.approx(np.log(2 / 8), abs=1e-5)


@pytest.mark.parametrize("distribution", ["gaussian", "squashed", "beta"])
def test_moments_and_densities_are_in_the_environments_units(distribution):
    model = small(distribution=distribution, log_std=-1.5)
    agent = train(Match(action_space=Box(10, 18, (1,))), steps=128, model=model).agent
    (mean,), (deviation,) = agent.probabilities(OBSERVATION)
    drawn = draws(agent)
    assert (mean, deviation) == pytest.approx((drawn.mean(), drawn.std()), abs=0.04)
    grid = np.arange(10.01, 18, 0.02)
    masses = 0.02 * np.exp([agent.log_prob(OBSERVATION, [x]) for x in grid])
    assert (masses.sum(), masses @ grid / masses.sum()) == pytest.approx((1, mean), abs=0.02)
    assert (agent.log_prob(OBSERVATION, [18.5]) == -np.inf) == (distribution != "gaussian")


def test_a_structured_action_has_an_answer_for_each_part_and_their_joint_probability():
    space = Dict(gear=MultiDiscrete([2, 3]), push=Box(-2, 2, (1, 2)))
    agent = train(Match(action_space=space)).agent
    found = agent.probabilities(OBSERVATION)
    gear, (mean, deviation) = found["gear"], found["push"]
    assert (gear.shape, mean.shape, deviation.shape, gear[0, 2]) == ((2, 3), (1, 2), (1, 2), 0)
    np.testing.assert_allclose(gear.sum(1), 1, rtol=1e-6)
    expected = np.log(gear[0, 1] * gear[1, 2]) - (0.5 + np.log(deviation * np.sqrt(2 * np.pi))).sum()
    action = {"gear": [1, 2], "push": mean + deviation}
    assert agent.log_prob(OBSERVATION, action) == pytest.approx(expected, abs=1e-4)
    for wrong in ({"gear": [2, 0], "push": mean}, {"gear": [0, 0]}, {"gear": [0.5, 0], "push": mean}):
        with pytest.raises(ConfigError, match="is not in"):
            agent.log_prob(OBSERVATION, wrong)


def test_a_masked_action_has_no_probability():
    agent, mask = train(MaskedCue).agent, {"choice": [1, 0, 1], "number": None}
    free = agent.probabilities([1, 0], mask={"choice": [1, 1, 1], "number": None})["choice"]
    masked = agent.probabilities([1, 0], mask=mask)["choice"]
    np.testing.assert_allclose(masked, free * [1, 0, 1] / (1 - free[1]), rtol=1e-5)
    assert agent.log_prob([1, 0], {"choice": 1, "number": [0]}, mask=mask) == -np.inf
    with pytest.raises(ConfigError, match="Pass mask="):
        agent.probabilities([1, 0])


def test_neither_advances_memory():
    agent = train(Cue, model=small(memory="gru")).agent
    first, score = agent.probabilities([1, 0]), agent.log_prob([1, 0], 1)
    assert score == pytest.approx(np.log(first[1]), abs=1e-6)
    np.testing.assert_array_equal(agent.probabilities([1, 0]), first)
    agent.act([1, 0])
    assert agent.log_prob([1, 0], 1) != score


def test_a_network_of_action_values_is_greedy():
    agent = train(Match, "nstep-q").agent
    best = agent.act(OBSERVATION)
    np.testing.assert_array_equal(agent.probabilities(OBSERVATION), np.arange(3) == best)
    assert [agent.log_prob(OBSERVATION, (best + k) % 3) for k in range(2)] == [0, -np.inf]
