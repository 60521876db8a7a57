"""What each setting of `Model` does, and where it is refused."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from torch.nn import functional
from toy_envs import Match
from toy_training import small, train

import sounder
from sounder import ConfigError

PRIVILEGED = Dict(seen=Box(-1, 1, (3,)), secret=Box(-1, 1, (2,)))


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu", "gelu", "silu"])
def test_normalised_residual_layers_learn_and_are_pytorchs(activation):
    model = small(
        hidden=(8, 8), critic_hidden=(12, 12, 5), layer_norm=True, residual=True, activation=activation
    )
    agent = train(Match, steps=1500, model=model).agent
    assert Match().worst_score(agent) == 1
    observation, scaling, critic = np.float32([0.3, -0.6, 0.1]), agent._policy.scaling, agent.module.critic
    assert [layer.out_features for layer in critic.hidden] == [12, 12, 5]
    x = torch.tensor((observation - scaling.mean) * scaling.scale).clamp(-10, 10)
    for index, (layer, norm) in enumerate(zip(critic.hidden, critic.norms, strict=True)):
        x = getattr(functional, activation)(norm(layer(x))) + (x if index == 1 else 0)
    assert agent.value(observation) * scaling.reward[0] == pytest.approx(
        agent.module.value(x).item(), abs=1e-4
    )


@pytest.mark.parametrize("algo", ["ppo", "trpo", "dppo"])
@pytest.mark.parametrize("distribution", ["squashed", "beta"])
def test_a_bounded_distribution_learns(distribution, algo):
    env = Match(action_space=Box(2, 6, (2,)))
    assert env.worst_score(train(env, algo, 6000, model=small(distribution=distribution)).agent) > 0.85


@pytest.mark.parametrize("memory", [None, "gru"])
def test_only_the_critic_sees_what_is_critic_only(memory, tmp_path):
    env = Match(PRIVILEGED)
    trained = train(env, steps=1500, model=small(critic_only=["secret"], memory=memory)).agent
    agent, seen = sounder.load(trained.save(tmp_path / "agent")), {"seen": env.observations[0]["seen"]}
    one, other = (seen | {"secret": np.float32([x, -x])} for x in (-1, 1))
    assert agent.value(one) != agent.value(other)
    for observation in (one, other):
        np.testing.assert_array_equal(agent.probabilities(observation), agent.probabilities(seen))
    assert agent.act_batch({"seen": seen["seen"][None]})[0] == [agent.act(seen)] == [env.answers[0]]
    with pytest.raises(ConfigError, match="secret"):
        agent.value(seen)


def test_an_export_has_no_input_for_what_is_critic_only(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    env = Match(PRIVILEGED, Box(2, 6, (2,)))
    model = small(critic_only=["secret"], distribution="squashed", layer_norm=True, activation="gelu")
    agent, seen = train(env, model=model).agent, env.observations[0]["seen"]
    session = onnxruntime.InferenceSession(agent.export(tmp_path / "agent.onnx"))
    (only,) = session.get_inputs()
    np.testing.assert_allclose(
        session.run(None, {only.name: seen[None]})[0][0], agent.act({"seen": seen}), atol=1e-4
    )


@pytest.mark.parametrize(
    ("env", "algo", "settings", "message"),
    [
        (Match(), "ppo", {"critic_only": ["secret"]}, "keys of a Dict observation"),
        (Match(PRIVILEGED), "ppo", {"critic_only": ["secrte"]}, "Did you mean 'secret'"),
        (Match(PRIVILEGED), "ppo", {"critic_only": ["seen", "secret"]}, "nothing to see"),
        (Match(PRIVILEGED), "nstep-q", {"critic_only": ["secret"]}, "action values has none"),
        (Match(), "nstep-q", {"critic_hidden": [4]}, "action values has none"),
        (Match(), "ppo", {"distribution": "beta"}, "continuous actions with two bounds"),
        (Match(None, Box(0, np.inf, (1,))), "ppo", {"distribution": "squashed"}, "with two bounds"),
        (Match(), "ppo", {"distribution": "betta"}, "Did you mean 'beta'"),
        (Match(), "ppo", {"hidden": [8, 4], "residual": True}, "two hidden layers in a row of one width"),
        (Match(), "ppo", {"hidden": [], "layer_norm": True}, "there are none"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(env, algo, settings, message):
    with pytest.raises(ConfigError, match=message):
        train(env, algo, model=small(**settings))
