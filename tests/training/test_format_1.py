"""Runs that the first release wrote open, act as they did there, and go on."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from released_cases import CASES, observations

import sounder
from sounder._runs import checkpoints
from sounder._training.saved_policies import read_saved

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


def own_code(name):
    model = CASES[name][2]
    return model if callable(model) or callable(model.encoder) else None


def assert_acts_as_released(agent, name):
    steps = [
        [agent.value(observation, reward=0.5), *np.ravel(agent.act(observation, reward=0.5))]
        for observation in observations(CASES[name][0]())
    ]
    np.testing.assert_allclose(steps, EXPECTED[name]["steps"], atol=2e-5)


@pytest.mark.parametrize("name", CASES)
def test_an_agent_acts_the_same_and_its_module_has_the_same_names_and_shapes(name, tmp_path):
    agent = sounder.load(FIXTURES / name, model=own_code(name))
    shapes = {key: list(tensor.shape) for key, tensor in agent.state_dict().items()}
    assert list(shapes.items()) == list(EXPECTED[name]["shapes"].items())
    assert_acts_as_released(agent, name)
    assert_acts_as_released(sounder.load(agent.save(tmp_path / "agent"), model=own_code(name)), name)


@pytest.mark.parametrize("name", CASES)
def test_a_run_goes_on_from_its_weights_moments_and_target_network(name, tmp_path):
    run, env = shutil.copytree(FIXTURES / name, tmp_path / name), CASES[name][0]
    before = read_saved(run).first
    # One update, which is too small to move a weight far. Moments lose a tenth at most.
    small = {"lr": 1e-9} | {"gru": {"target_kl": 1e-12, "epochs": 1}, "encoder": {"epochs": 1}}.get(name, {})
    small |= {"target_interval": 10**6} if name == "q" else {}
    resumed = sounder.resume(run, env=env, model=own_code(name), steps=257, progress=False, **small)
    after = read_saved(run).first
    assert (before.state["format"], after.state["format"]) == (1, checkpoints.FORMAT)
    assert tomllib.loads((run / "config.toml").read_text())["format"] == checkpoints.FORMAT
    assert resumed.metrics[-1]["updates"] == before.state["run"]["updates"] + 1
    assert after.state["run"]["optimizer_steps"] > before.state["run"]["optimizer_steps"]
    for key, array in before.arrays.items():
        if key.startswith(("weights/", "target/", "buffers/")):
            np.testing.assert_allclose(after.arrays[key], array, atol=1e-4, err_msg=key)
        elif key.startswith("optimizer/second/"):
            assert (after.arrays[key] >= 0.9 * array).all(), key
