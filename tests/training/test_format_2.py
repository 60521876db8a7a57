"""A saved graph names its operations. This one, with most of them, must go on meaning what it meant."""

import json
from pathlib import Path

import numpy as np

import sounder

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-2"


def test_an_agent_that_is_only_a_graph_acts_as_its_module_did():
    agent = sounder.load(FIXTURES / "graph.safetensors")
    for observation, value, probabilities in json.loads((FIXTURES / "expected.json").read_text()):
        np.testing.assert_allclose(agent.value(observation), value, atol=1e-4)
        np.testing.assert_allclose(agent.probabilities(observation), probabilities, atol=1e-5)
        agent.act(observation)
