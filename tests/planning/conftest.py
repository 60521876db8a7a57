import functools

import pytest

import sounder


@functools.cache
def _untrained(kind):
    run = sounder.train(kind, sounder.A2C(rollout=2), steps=2, envs=1, workers=1, progress=False)
    return run.agents["player_0"] if run.agents else run.agent


@pytest.fixture
def constant():
    """Return what makes an agent for a class whose policy is uniform, and whose critic always gives `value`."""

    def make(kind, value=0.0):
        policy = _untrained(kind)._policy.copy()
        policy.weights[:], policy.value_offset = 0, value
        return sounder.Agent(policy)

    return make
