import json
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import sounder
from sounder._cli import main
from sounder._envs import structure
from sounder._envs.text import hashed_words

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

VECTOR = spaces.Box(995, 1005, (3,))
NESTED = spaces.Dict(
    {
        "arm": spaces.Tuple((spaces.Box(-1, 1, (2,), np.float64), spaces.Discrete(3, start=-1))),
        "flags": spaces.MultiBinary((2, 2)),
        "gears": spaces.MultiDiscrete([2, 3], start=[5, -2]),
        "level": spaces.Box(0, 9, (), np.int32),
    }
)
MIXED = spaces.Dict(
    {
        "count": spaces.Box(-3, 3, (2,), np.int16),
        "force": spaces.Box(np.array([0, -np.inf]), np.array([0.1, 5]), dtype=np.float64),
        "pick": spaces.Tuple(
            (spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 4]]), spaces.MultiBinary(2))
        ),
    }
)
IMAGE = spaces.Dict({"action_mask": spaces.MultiBinary(4), "view": spaces.Box(0, 255, (9, 9, 3), np.uint8)})
UNUSUAL = spaces.Dict(
    {
        "frames": spaces.Box(0, 255, (2, 6, 5, 3), np.uint8),
        "order": spaces.Text(12, charset="ab "),
        "time": spaces.Box(1.7e9, 1.7e9 + 1, (2,), np.float64),
    }
)


class Noise(gym.Env):
    def __init__(self, observation_space, action_space, masked=False):
        self.observation_space, self.action_space, self.masked = observation_space, action_space, masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.look()

    def look(self):
        observation, mask = self.observation_space.sample(), np.int8(self.np_random.permutation([1, 1, 0, 0]))
        if isinstance(observation, dict) and "action_mask" in observation:
            observation["action_mask"] = mask
        return observation, {"action_mask": mask} if self.masked else {}

    def step(self, action):
        observation, info = self.look()
        return observation, self.np_random.normal(0, 3), self.np_random.random() < 0.1, False, info


class Recurrent(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 8, 2), nn.Linear(8, 3)

    def initial_state(self, n):
        return torch.full((2, n, 8), 0.5), torch.zeros(2, n, 8)

    def forward(self, observation, state):
        x, state = self.lstm(observation.unsqueeze(0), state)
        x = self.head(x[0])
        return x[:, :2], x[:, 2], state


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -super().forward(x)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


def encoder(space):
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.GELU())


def small(**settings):
    return sounder.Model(hidden=(8,), memory_size=8, **settings)


CASES = {
    "nested with memory and feedback": (Noise(NESTED, MIXED), "a2c", small(memory="lstm", feedback=True)),
    "masked n-step Q": (
        Noise(spaces.Discrete(5), spaces.Discrete(4, start=2), True),
        "nstep-q",
        small(feedback=True),
    ),
    "image with its mask": (Noise(IMAGE, spaces.Discrete(4)), "a2c", small(memory="gru")),
    "stack, text, offset and far bounds": (
        Noise(UNUSUAL, spaces.Box(2.4e9, 2.4e9 + 1, (2,), np.float64)),
        "a2c",
        small(distribution="squashed", activation="tanh"),
    ),
    "own encoder": (Noise(spaces.Box(-1, 1, (3,)), spaces.Box(-2, 7, (2, 1))), "a2c", small(encoder=encoder)),
    "own network": (Noise(spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,))), "a2c", Recurrent),
}


def make_agent(env, algo="a2c", model=None):
    """Briefly trained, for its statistics; then given weights large enough to reach the bounds."""
    agent = sounder.train(env, algo, model=model, steps=200, envs=8, workers=1, progress=False).agent
    agent._policy.weights[:] += np.random.default_rng(0).normal(0, 0.3, len(agent._policy.weights))
    return agent


def named(root, space, value):
    def array(leaf, part):
        return hashed_words(part) if isinstance(part, str) else np.asarray(part, leaf.dtype)

    return {
        ".".join([root, *map(str, path)]): array(leaf, structure.at(value, path))[None]
        for path, leaf in structure.leaves(space)
    }


@pytest.mark.parametrize("case", CASES)
def test_the_model_follows_the_agent_through_episodes(case, tmp_path):
    env, algo, model = CASES[case]
    agent = make_agent(env, algo, model)
    session = onnxruntime.InferenceSession(agent.export(tmp_path / "deep" / "agent.onnx"))
    wanted, outputs = ([each.name for each in side] for side in (session.get_inputs(), session.get_outputs()))
    assert ("mask" in wanted) == env.masked
    (observation, info), reward, state, seen = env.reset(seed=1), 0.0, agent.initial_state(1), set()
    for _ in range(60):
        mask = info.get("action_mask")
        action = agent.act(observation, mask=mask, reward=reward)
        inputs = named("observation", env.observation_space, observation)
        inputs |= {"state": state, "reward": np.float32([reward]), "mask": np.array([mask], bool)}
        results = dict(zip(outputs, session.run(None, {name: inputs[name] for name in wanted}), strict=True))
        for name, value in named("action", env.action_space, action).items():
            np.testing.assert_allclose(results[name], value, rtol=0, atol=1e-4, strict=True)
        seen.add(pickle.dumps(action))
        observation, reward, ended, _, info = env.step(action)
        state = results.get("next_state")
        if ended:
            agent.reset()
            state = agent.initial_state(1)
    assert len(seen) > 2


def test_it_runs_without_pytorch_or_sounder_on_extreme_inputs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    agent = make_agent(Noise(VECTOR, spaces.Box(np.float32([-0.5, 10]), np.float32([2, 11]))))
    agent.save("agent.safetensors")
    assert main(["export", "agent.safetensors"]) == 0
    out = capsys.readouterr().out
    assert "observation: float32 [batch, 3]" in out
    assert "action: float32 [batch, 2]" in out
    observations = [[1000, 1001, 999], [0, 0, 0], [1e30, -1e30, 1e-30], [-3e38, 3e38, 1000]]
    script = f"""
import json, sys
sys.modules.update(torch=None, sounder=None, gymnasium=None)
import numpy, onnxruntime
session = onnxruntime.InferenceSession("agent.onnx")
print(json.dumps(session.run(None, {{"observation": numpy.float32({observations})}})[0].tolist()))
"""
    actions = np.float32(json.loads(subprocess.check_output([sys.executable, "-c", script])))
    np.testing.assert_allclose(actions, [agent.act(np.float32(each)) for each in observations], atol=1e-4)
    assert all(action in agent.action_space for action in actions)


def test_the_users_module_is_checked_on_real_observations(tmp_path):
    class MeanOfPresent(nn.Linear):
        def forward(self, observation):
            present = observation["present"].unsqueeze(2)
            return (super().forward(observation["items"]) * present).sum(1) / present.sum(1)

    space = spaces.Dict(items=spaces.Box(-1, 1, (2, 2)), present=spaces.MultiBinary(2))
    env = gym.wrappers.TransformObservation(
        Noise(space, spaces.Box(-9, 9, (2,))),
        lambda o: o | {"present": o["present"] | np.int8([1, 0])},
        space,
    )
    agent = make_agent(env, model=small(encoder=lambda space: MeanOfPresent(2, 4)))
    session = onnxruntime.InferenceSession(agent.export(tmp_path / "agent.onnx"))
    observation = env.reset(seed=1)[0]
    (actions,) = session.run(None, named("observation", space, observation))
    np.testing.assert_allclose(actions[0], agent.act(observation), atol=1e-4)


@pytest.mark.parametrize(("layer", "words"), [(Branching, "do not branch"), (Noisy, "random numbers")])
def test_a_module_that_cannot_be_exported_writes_nothing(layer, words, tmp_path, capfd):
    env = Noise(spaces.Box(-1, 1, (3,)), spaces.Box(-9, 9, (2,)))
    agent = make_agent(env, model=small(encoder=lambda space: layer(3, 4)))
    with pytest.raises(sounder.SounderError, match=words):
        agent.export(tmp_path / "agent.onnx")
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")
