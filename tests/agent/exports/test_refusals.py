"""An export refuses what `act` refuses."""

import numpy as np
import pytest
from gymnasium import spaces
from toy_exports import CPolicy, Noise, make_agent, numpy_policy, small

import sounder

SPACE = spaces.Dict(
    action_mask=spaces.MultiBinary(4),
    gear=spaces.Discrete(3, start=-1),
    speed=spaces.Box(-1, 1, (2,), np.float64),
    view=spaces.Box(0, 255, (12, 12), np.uint8),
)
GOOD = {"action_mask": np.int8([0, 1, 0, 0]), "gear": -1, "speed": [0, 5], "view": np.ones((12, 12))}
BAD = [
    ({"gear": 2}, "gear is outside its space"),
    ({"gear": -2}, "gear is outside its space"),
    ({"speed": [0, np.nan]}, "speed is not finite"),
    ({"speed": [-np.inf, 0]}, "speed is not finite"),
    ({"speed": [1e300, 0]}, "speed is not finite"),
    ({"action_mask": np.int8([0, 0, 0, 0])}, "the mask allows no action"),
    # ONNX's types cannot hold these.
    ({"gear": 0.5}, None),
    ({"view": np.full((12, 12), 0.5)}, None),
    ({"view": np.full((12, 12), 256)}, None),
]

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")


@pytest.fixture(scope="module")
def agent():
    return make_agent(Noise(SPACE, spaces.Discrete(4)), model=small(feedback=True))


def flat(observation):
    return np.concatenate([np.ravel(observation[key]) for key in SPACE])


def test_in_numpy_and_c(agent, tmp_path):
    in_numpy, in_c = (
        numpy_policy(agent.export(tmp_path / "p.py")),
        CPolicy(agent.export(tmp_path / "policy.c")),
    )
    assert agent.act(GOOD) == in_numpy.act(GOOD) == in_c.act(flat(GOOD), reward=np.nan)[0] == 1
    state = in_c.state.copy()
    for change, reward in [*((change, 0) for change, _ in BAD), ({}, np.nan)]:
        with pytest.raises(sounder.ConfigError):
            agent.act(GOOD | change, reward=reward)
        with pytest.raises(ValueError, match="must be"):
            in_numpy.act(GOOD | change, reward=reward)
        with pytest.raises(ValueError, match="refused"):
            in_c.act(flat(GOOD | change), reward=reward)
    np.testing.assert_array_equal(in_c.state, state)


def test_in_onnx(agent, tmp_path):
    session = pytest.importorskip("onnxruntime").InferenceSession(agent.export(tmp_path / "policy.onnx"))

    def act(observation, state, reward):
        inputs = {
            f"observation.{key}": np.array([GOOD[key], observation[key]], SPACE[key].dtype) for key in SPACE
        }
        return session.run(None, inputs | {"state": state, "reward": np.float32([0, reward])})

    actions, state = act(GOOD, agent.initial_state(2), np.nan)
    assert actions.tolist() == [1, 1]
    for change, words in [*BAD, ({}, "reward is not finite")]:
        if words:
            with pytest.raises(Exception, match=words):
                act(GOOD | change, state, 0 if change else np.nan)
