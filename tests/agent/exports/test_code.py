"""C and NumPy exports act as the agent does."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from torch import nn
from toy_exports import CASES, VECTOR, CPolicy, Noise, flat, make_agent, numpy_policy, small
from toy_games import Roles
from toy_training import pinned, train

import sounder


class Transformer(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.embed, self.places, self.head = (
            nn.Linear(3, 16),
            nn.Parameter(torch.randn(5, 16)),
            nn.Linear(16, 3),
        )
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, activation="gelu", batch_first=True)

    def forward(self, observation):
        x = self.head(self.layer(self.embed(observation) + self.places).mean(1))
        return x[:, :2], x[:, 2]


FORCES = spaces.Box(np.float32([-0.5, 10]), np.float32([2, 11]))
AGENTS = {
    "MLP": (Noise(VECTOR, FORCES), "ppo", sounder.Model(hidden=(64, 64), activation="tanh")),
    "LSTM": (Noise(VECTOR, FORCES), "ppo", small(memory="lstm", feedback=True)),
    "convolutions": (Noise(spaces.Box(0, 255, (2, 20, 24), np.uint8), FORCES), "a2c", small()),
    "masked": (Noise(VECTOR, spaces.Discrete(4), True), "ppo", small(layer_norm=True)),
    "SAC": (Noise(VECTOR, FORCES), "sac", small()),
    "TD3": (Noise(VECTOR, FORCES), "td3", small(memory="gru")),
    "DQN": (Noise(VECTOR, spaces.Discrete(4), True), "dqn", small()),
    "transformer": (Noise(spaces.Box(-1, 1, (5, 3)), FORCES), "ppo", Transformer),
}


def follow(agent, env, steps, folder, disturb=lambda observation: observation):
    """The flat actions of the agent, of its NumPy module and of its C, through the same episodes."""
    in_numpy = numpy_policy(agent.export(folder / "policy.py"))
    in_c = CPolicy(agent.export(folder / "policy.c"), env.observation_space)
    (observation, info), reward, actions = env.reset(seed=1), 0.0, []
    for _ in range(steps):
        given = {"mask": info.get("action_mask"), "reward": reward if agent._architecture.feedback else None}
        observation = disturb(observation)
        own, theirs = agent.act(observation, **given), in_numpy.act(observation, **given)
        assert data_equivalence(own, theirs)
        actions.append(
            [flat(env.action_space, own), flat(env.action_space, theirs), in_c.act(observation, **given)]
        )
        observation, reward, ended, _, info = env.step(own)
        for policy in (agent, in_numpy, in_c) if ended else ():
            policy.reset()
    return np.swapaxes(actions, 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_many_observations_with_extreme_ones(name, tmp_path):
    env, algo, model = AGENTS[name]
    rng, space = np.random.default_rng(0), env.action_space

    def disturb(x):
        extremes = [0, 255] if x.dtype == np.uint8 else [0, 1e-30, 1e4, -1e4, 1e30, -1e30, 3e38, -3e38]
        return np.where(
            rng.random(x.shape) < rng.choice([0, 0, 0.3, 1]), rng.choice(extremes, x.shape), x
        ).astype(x.dtype)

    wanted, *found = follow(make_agent(env, algo, model, 0.1), env, 400, tmp_path, disturb)
    is_box = isinstance(space, spaces.Box)
    assert len(np.unique(wanted, axis=0)) > (120 if is_box else 2)
    assert (np.abs(found - wanted) <= (1e-5 * (space.high - space.low) if is_box else 0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if "far" not in case and "beyond" not in case])
def test_structured_spaces_and_own_modules(case, tmp_path):
    wanted, *found = follow(make_agent(*CASES[case]), CASES[case][0], 60, tmp_path)
    assert len(np.unique(wanted, axis=0)) > 2
    np.testing.assert_allclose(found, [wanted] * 2, rtol=0, atol=1e-4)


def test_numpy_keeps_the_digits_that_c_warns_of(tmp_path):
    env, algo, model = CASES["stack, text, offset and far bounds"]
    with pytest.warns(UserWarning, match="C's floats round") as caught:
        wanted, in_numpy, _ = follow(make_agent(env, algo, model), env, 20, tmp_path)
    assert [str(each.message).split()[0] for each in caught] == ["observation.time", "action"]
    assert "steps of 128" in str(caught[0].message)
    np.testing.assert_allclose(in_numpy, wanted, rtol=0, atol=1e-5)


def test_the_critic_is_left_out(tmp_path):
    space = spaces.Dict(seen=VECTOR, secret=spaces.Box(-1, 1, (50,)))
    agent = make_agent(Noise(space, FORCES), model=small(memory="gru", critic_only=("secret",)))
    assert agent.initial_state(1).shape == (1, 1 + 8 + 8)
    assert CPolicy(agent.export(tmp_path / "policy.c")).sizes == {
        "OBSERVATION": 3,
        "STATE": 1 + 8,
        "ACTION": 2,
    }


def test_a_part_with_no_legal_option_takes_its_first(tmp_path):
    env = Noise(VECTOR, spaces.MultiDiscrete([2, 2]), True)
    agent = make_agent(env)
    policies = (
        numpy_policy(agent.export(tmp_path / "policy.py")),
        CPolicy(agent.export(tmp_path / "policy.c")),
    )
    for policy in (agent, *policies):
        assert policy.act(VECTOR.low, mask=np.int8([0, 0, 0, 1])).tolist() == [0, 1]
        assert policy.act(VECTOR.low, mask=np.int8([0, 1, 0, 0])).tolist() == [1, 0]


def test_each_agent_of_a_game_knows_which_it_is(tmp_path):
    game = Roles()
    agents = train(Roles, pinned("ppo", central_critic=True), 2048, model=small()).agents
    observations, actions = game.reset(seed=0)[0], []
    for name, agent in agents.items():
        space, observation = agent.observation_space, observations[name]
        actions.append(agent.act(observation))
        assert numpy_policy(agent.export(tmp_path / "policy.py")).act(observation) == actions[-1]
        assert CPolicy(agent.export(tmp_path / str(name) / "policy.c"), space).act(observation) == actions[-1]
    assert len(set(actions)) == 3


def test_a_network_that_trained_on_pytorch_and_was_edited(tmp_path):
    env, _, model = CASES["own network"]
    agent = train(env, "a2c", 64, model=model, compiled=False).agent
    with torch.no_grad():
        agent.module.head.weight[0] *= -3
    wanted, *found = follow(agent, env, 20, tmp_path)
    np.testing.assert_allclose(found, [wanted] * 2, rtol=0, atol=1e-5)


def test_a_shared_value_is_frozen(tmp_path):
    gain = sounder.SharedValue("gain", np.float32([1, 1, 1]))

    class Gained(nn.Linear):
        def forward(self, x):
            return super().forward(x * torch.tensor(gain.get()))

    agent = train(
        Noise(VECTOR, FORCES), "a2c", 64, model=small(encoder=lambda _: Gained(3, 4)), shared=[gain]
    ).agent
    gain.set(np.float32([2, -9, 0]))
    policy, before = numpy_policy(agent.export(tmp_path / "policy.py")), agent.act(VECTOR.low)
    gain.set(np.float32([1, 1, 1]))
    np.testing.assert_allclose(policy.act(VECTOR.low), before, atol=1e-5)
    assert np.abs(agent.act(VECTOR.low) - before).max() > 1e-4


def test_the_module_needs_only_numpy_and_refuses_bad_input(tmp_path):
    agent = make_agent(*CASES["masked n-step Q"])
    policy = numpy_policy(agent.export(tmp_path / "policy.py"))
    script = "import sys; sys.modules.update(sounder=None, gymnasium=None, torch=None, numba=None); import policy; "
    script += "print(policy.Policy().act(3, mask=[0, 0, 1, 0]))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "4"
    policy.act(0, mask=[1] * 4)
    for observation, given, words in [
        (0, {"reward": 0}, "Pass mask"),
        (0, {"mask": [1] * 4}, "Pass reward"),
        (0, {"mask": [0] * 4, "reward": 0}, "1 for each legal option"),
        ([0, 1], {}, "observation must have the shape"),
        (np.nan, {}, "observation must be finite"),
    ]:
        with pytest.raises(ValueError, match=words):
            policy.act(observation, **given)
