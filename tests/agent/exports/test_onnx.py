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
from toy_exports import CASES, VECTOR, Branching, Fourier, Noise, Noisy, arrays, make_agent, small

import sounder
from sounder._cli import main

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


def named(root, space, value):
    return {".".join([root, *map(str, path)]): array[None] for path, array in arrays(space, value).items()}


CASES = CASES | {"did not compile": (*CASES["own network"][:2], Fourier)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=pytest.mark.slow) if "compile" in c else c for c in CASES]
)
def test_the_model_follows_the_agent_through_episodes(case, tmp_path):
    env, algo, model = CASES[case]
    if model is Fourier and torch.__version__.startswith("2.9."):
        pytest.skip("its exporter fails on this LSTM")
    agent = make_agent(env, algo, model)
    assert agent._runner.is_compiled == (model is not Fourier)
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


@pytest.mark.slow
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
@pytest.mark.slow
def test_a_module_that_cannot_be_exported_writes_nothing(layer, words, tmp_path, capfd):
    env = Noise(spaces.Box(-1, 1, (3,)), spaces.Box(-9, 9, (2,)))
    agent = make_agent(env, model=small(encoder=lambda space: layer(3, 4)))
    with pytest.raises(sounder.SounderError, match=words):
        agent.export(tmp_path / "agent.onnx")
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_the_state_is_the_agents_own(tmp_path):
    env, algo, model = CASES["image with its mask"]
    agent, observation = make_agent(env, algo, model), env.reset(seed=0)[0]
    session = onnxruntime.InferenceSession(agent.export(tmp_path / "any.suffix"))
    inputs = named("observation", env.observation_space, observation) | {"state": agent.initial_state(1)}
    _, state = agent.act_batch({key: part[None] for key, part in observation.items()})
    np.testing.assert_allclose(session.run(["next_state"], inputs)[0], state, atol=1e-5)
