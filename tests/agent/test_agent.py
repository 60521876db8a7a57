import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector.utils import batch_space, iterate
from toy_envs import Cue, MaskedCue, Match, Walk, require_member
from toy_training import pinned, small, train, weights

import sounder
from sounder import CheckpointError, ConfigError

FROZEN = pinned("a2c", lr=0, rollout=12, normalize_observations=False, normalize_rewards=False)


@pytest.fixture(scope="module")
def masked():
    return train(MaskedCue, model=small(memory="lstm", feedback=True)).agent


@pytest.mark.parametrize("memory", [None, "lstm", "gru"])
def test_an_agent_gets_the_same_feedback_and_memory_as_the_collector(memory):
    class Steered(Walk):
        action_space = Dict(a=Discrete(3, start=-1), b=Box(2, 6, (2,)))

        def step(self, action):
            return super().step(0.5 + 0.3 * action["a"] + 0.1 * (action["b"].sum() - 8))

    # With almost no noise and huge logits, the collector's draws are the agent's deterministic actions.
    agent = train(Steered, FROZEN, 8, model=small(memory=memory, feedback=True, log_std=-20)).agent
    policy = agent._policy.network.graph.layout.views(weights(agent))["policy.weight"]
    policy[:3] *= 1e7
    policy[3:] *= 100
    batches = []
    train(Steered, FROZEN, 36, envs=1, init=agent, on_update=lambda update: batches.append(update.batch))
    reward = None
    for batch in batches:
        for t in range(12):
            observation = batch.observations[t, 0]
            assert agent.value(observation, reward=reward) == pytest.approx(batch.values[t, 0], abs=1e-5)
            action, reward = agent.act(observation, reward=reward), batch.rewards[t, 0]
            assert action["a"] == batch.actions["a"][t, 0]
            np.testing.assert_allclose(action["b"], batch.actions["b"][t, 0], atol=1e-4)
            if batch.terminated[t, 0] or batch.truncated[t, 0]:
                agent.reset()
                reward = None


def test_act_batch_follows_several_episodes_as_act_follows_one(masked):
    envs = [MaskedCue() for _ in range(4)]
    steps, state, together = [(*env.reset(seed=n), 0.0) for n, env in enumerate(envs)], None, []
    history = []
    for _ in range(3):
        observations, infos, rewards = zip(*steps, strict=True)
        history.append(steps)
        mask = [info["action_mask"] for info in infos]
        actions, state = masked.act_batch(np.stack(observations), state, mask=mask, reward=rewards)
        together.append(list(iterate(batch_space(masked.action_space, 4), actions)))
        results = [env.step(action) for env, action in zip(envs, together[-1], strict=True)]
        steps = [(result[0], result[4], result[1]) for result in results]
    for n in range(4):
        masked.reset()
        for steps, actions in zip(history, together, strict=True):
            observation, info, reward = steps[n]
            action = masked.act(observation, mask=info["action_mask"], reward=reward)
            assert action["choice"] == actions[n]["choice"]
            np.testing.assert_allclose(action["number"], actions[n]["number"], atol=1e-6)


def test_missing_masks_and_rewards_are_asked_for(masked):
    observation, info = MaskedCue().reset(seed=0)
    masked.reset()
    with pytest.raises(ConfigError, match=r"Pass mask=info\['action_mask'\]"):
        masked.act(observation)
    with pytest.raises(ConfigError, match="allows no action"):
        masked.act(observation, mask=np.zeros(3))
    require_member(MaskedCue.action_space, masked.act(observation, mask=info["action_mask"]))
    with pytest.raises(ConfigError, match="Pass reward="):
        masked.act(observation, mask=info["action_mask"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observation": [0, 0]}, r"shape \(2,\), but its space says \(3,\)"),
        ({"observation": [0, np.nan, 0]}, "nan at index 1"),
        ({"observation": "abc"}, "not numbers"),
        ({"observation": [0, 0, 0], "mask": [1, 1]}, "without action masks"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        train(Walk, steps=8).agent.act(**arguments)


def test_value_does_not_advance_memory_and_reset_clears_it():
    agent = train(Cue, model=small(memory="lstm")).agent
    first = agent.value([1, 0])
    assert agent.value([1, 0]) == first
    agent.act([1, 0])
    assert agent.value([1, 0]) != first
    agent.reset()
    assert agent.value([1, 0]) == first


def test_sampled_actions_vary_and_repeat_with_a_seed():
    agent, draws = train(Walk, FROZEN, 8).agent, []
    for _ in range(2):
        agent.reset(seed=4)
        draws.append([agent.act([0, 0, 0], deterministic=False) for _ in range(200)])
    assert draws[0] == draws[1]
    assert np.mean(draws[0]) == pytest.approx(0.5, abs=0.12)


def test_the_module_shares_the_agents_weights_and_a_state_dict_is_a_copy():
    agent = train(Match).agent
    saved, action = agent.state_dict(), agent.act([0, 0, 0])
    with torch.no_grad():
        agent.module.policy.bias[(action + 1) % 3] = 100
    assert agent.act([0, 0, 0]) == (action + 1) % 3
    agent.module.load_state_dict(saved)
    assert agent.act([0, 0, 0]) == action


def test_an_agent_survives_saving_and_pickling(masked, tmp_path):
    expected = sounder.evaluate(masked, MaskedCue, deterministic=False)
    masked.reset()
    for twin in (sounder.load(masked.save(tmp_path / "new" / "agent")), pickle.loads(pickle.dumps(masked))):
        assert (twin.observation_space, twin.action_space) == (
            MaskedCue().observation_space,
            MaskedCue.action_space,
        )
        assert twin.value([1, 0]) == masked.value([1, 0])
        assert sounder.evaluate(twin, MaskedCue, deterministic=False) == expected


def test_loading_what_is_not_an_agent(tmp_path):
    with pytest.raises(CheckpointError, match="no run folder or saved agent"):
        sounder.load(tmp_path / "absent")
    (tmp_path / "text").write_text("not an agent")
    with pytest.raises(CheckpointError, match="text"):
        sounder.load(tmp_path / "text")
