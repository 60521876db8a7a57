"""Cloning demonstrations with no environment."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from toy_training import small

import sounder

SEEN = np.random.default_rng(0).uniform(-0.1, 0.1, (400, 4))
LEANS = (SEEN[:, 2] + SEEN[:, 3] > 0).astype(int)
LOG = {"observations": SEEN, "actions": LEANS, "terminations": np.arange(400) % 100 == 99}


def clone(log=LOG, **settings):
    return sounder.imitate(
        None, log, **{"steps": 400, "model": small(), "minibatch": 32, "lr": 0.01} | settings
    )


def test_a_clone_learns_is_evaluated_resumes_and_goes_on_in_an_environment(tmp_path, capsys):
    run = clone(out=tmp_path, eval_env="CartPole-v1", eval_every=200, eval_episodes=2)
    assert (run.steps, run.findings) == (400, [])
    assert np.mean([run.agent.act(x) for x in SEEN] == LEANS) > 0.95
    assert [row["steps"] for row in run.metrics if "eval_return" in row] == [200, 400]
    assert run.metrics[-1]["eval_return"] > 100
    assert "Discrete(2)" in capsys.readouterr().err
    resumed = sounder.resume(tmp_path, teacher=LOG, steps=600)
    assert (resumed.steps, resumed.metrics[:2]) == (600, run.metrics)
    assert sounder.train("CartPole-v1", init=tmp_path, steps=1, workers=1).steps > 0


def test_spaces_that_are_given_are_kept_on_resuming_and_a_generator_is_read_whole(tmp_path):
    log = {"observations": SEEN, "actions": SEEN[:, :1] * 10}
    clone((each for each in [log, log]), steps=100, action_space=Box(-2, 2, (1,)), out=tmp_path)
    assert sounder.resume(tmp_path, teacher=[log, log], steps=200).agent.action_space == Box(-2, 2, (1,))


@pytest.mark.parametrize(
    ("observations", "actions", "spaces"),
    [
        ([0, 4, 2], [[0, 2], [1, 0], [0, 0]], (Discrete(5), MultiDiscrete([2, 3]))),
        ({"a": np.eye(3)}, [[-0.5], [2.0], [0.0]], (Dict(a=Box(-np.inf, np.inf, (3,))), Box(-0.5, 2, (1,)))),
    ],
)
def test_spaces_that_are_not_given_come_from_the_data(observations, actions, spaces):
    agent = clone({"observations": observations, "actions": actions}, steps=0).agent
    assert (agent.observation_space, agent.action_space) == spaces


@pytest.mark.parametrize(
    ("log", "settings", "words"),
    [
        (lambda observation: 0, {}, "needs an environment to be asked in"),
        ([{"obs": x, "action": [0.5]} for x in SEEN], {}, "Pass observation_space="),
        (LOG, {"eval_every": 100}, "Pass eval_env"),
        (LOG, {"target": 1}, "target needs an environment"),
        (LOG, {"workers": 2}, "workers needs an environment"),
    ],
)
def test_what_needs_an_environment_is_refused(log, settings, words):
    with pytest.raises(sounder.ConfigError, match=words):
        clone(log, **settings)
    with pytest.raises(sounder.ConfigError, match="the environment has its own"):
        sounder.imitate("CartPole-v1", LOG, action_space=Discrete(2))
