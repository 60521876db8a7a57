"""Files of format 2 must go on meaning what they meant. The saved graph has most of the operations."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from toy_envs import Cue
from toy_games import Nim

import sounder
from sounder._training.saved_policies import read_saved

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-2"


def test_an_agent_that_is_only_a_graph_acts_as_its_module_did():
    agent = sounder.load(FIXTURES / "graph.safetensors")
    for observation, value, probabilities in json.loads((FIXTURES / "expected.json").read_text()):
        np.testing.assert_allclose(agent.value(observation), value, atol=1e-4)
        np.testing.assert_allclose(agent.probabilities(observation), probabilities, atol=1e-5)
        agent.act(observation)


@pytest.mark.filterwarnings("error")
def test_a_run_with_replay_resumes_with_its_buffer(tmp_path):
    folder = shutil.copytree(FIXTURES / "replay", tmp_path / "run")
    assert sounder.load(folder).value([1, 0]) == pytest.approx(0.13569, abs=1e-4)
    run = sounder.resume(folder, env=Cue, steps=320, progress=False)
    assert (run.metrics[-1]["replay_held"], run.metrics[-1]["gradient_steps"]) == (320 + 80, 48)


def test_the_largest_reward_had_no_sign_and_so_bounds_values_of_both(tmp_path):
    folder = shutil.copytree(FIXTURES / "replay", tmp_path / "run")
    sounder.resume(folder, env=Cue, steps=320, progress=False)
    variables = read_saved(folder).first.state["run"]["variables"]
    assert variables["largest_reward"] == variables["largest_penalty"] == 1


def test_a_game_resumes_with_its_policies_and_its_pool(tmp_path):
    folder = shutil.copytree(FIXTURES / "game", tmp_path / "run")
    seen = {"pile": 9, "action_mask": [1, 1, 1]}
    found = [agent.probabilities(seen)[0] for agent in sounder.load(folder).values()]
    assert found == pytest.approx([0.290627, 0.298572], abs=1e-5)
    run = sounder.resume(folder, env=Nim, steps=400, progress=False)
    assert list(run.agents) == ["first", "second"]
    assert run.metrics[-1]["rating"] == pytest.approx(run.metrics[-2]["rating"], abs=150)
