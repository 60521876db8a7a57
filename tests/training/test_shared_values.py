import copy
import pickle

import numpy as np
import pytest
from toy_envs import Endless
from toy_training import ONE_OF_EACH_SCHEME, pinned, small, train

import sounder
from sounder import ConfigError, SharedValue, SounderError


class Paying(Endless):
    """The reward is the shared value."""

    def __init__(self, value):
        super().__init__(limit=4)
        self.value = value

    def step(self, action):
        self.reward = float(self.value.get())
        return super().step(action)


@pytest.mark.parametrize(
    ("algo", "workers"),
    [(a, 1) for a in ONE_OF_EACH_SCHEME]
    + [pytest.param(a, 2, marks=pytest.mark.slow) for a in ("a3c", "impala")],
)
def test_a_value_reaches_environments_between_rollouts_with_the_weights(algo, workers):
    theta, batches = SharedValue("theta", 0.0), []

    def on_update(update):
        batches.append(update.batch)
        theta.set(theta.get() + 1)

    train(Paying(theta), algo, 5000, workers=workers, shared=[theta], on_update=on_update)
    assert theta.get() == theta.version == len(batches)
    assert all((batch.rewards == batch.rewards[0]).all() for batch in batches)
    if pinned(algo).scheme != "hogwild":
        assert all((batch.rewards == batch.version).all() for batch in batches)
    elif workers == 1:
        assert [batch.rewards[0, 0] for batch in batches] == list(range(len(batches)))
    else:
        assert batches[-1].rewards.min() >= 2


@pytest.mark.parametrize("algo", ["ppo", "impala", "a3c"])
def test_an_extra_loss_sets_a_value_that_the_encoder_and_environment_read(algo):
    import torch  # Not at the top: workers import this module, and would take seconds longer.

    theta, seen = SharedValue("theta", 0.0), set()

    class Reading(torch.nn.Module):
        def forward(self, observation):
            seen.add(float(theta.get()))
            return observation

    run = train(
        Paying(theta),
        algo,
        2000,
        model=small(encoder=lambda space: Reading()),
        shared=[theta],
        extra_loss=lambda context: theta.set(torch.tensor(3.0, requires_grad=True)),
    )
    assert seen == {0, 3}
    assert run.metrics[-1]["return_mean"] == 12


@pytest.mark.parametrize(
    ("set_in_training", "set_since", "expected"), [(True, False, 2), (True, True, 7), (False, False, 5)]
)
def test_init_restores_a_value_only_if_training_set_it_and_the_user_has_not(
    set_in_training, set_since, expected
):
    old, new = SharedValue("theta", 1.0), SharedValue("theta", 5.0)
    hook = (lambda update: old.set(2)) if set_in_training else None
    agent = train(Paying(old), steps=64, shared=[old], on_update=hook).agent
    if set_since:
        new.set(7)
    assert train(Paying(new), steps=64, shared=[new], init=agent).metrics[-1]["return_mean"] == 4 * expected


def test_a_value_is_saved_with_the_agent(tmp_path):
    theta = SharedValue("theta", 0.0)
    run = train(
        Paying(theta), shared=[theta], on_update=lambda update: theta.set(update.steps), out=tmp_path / "run"
    )
    for path in (run.path, run.agent.save(tmp_path / "agent")):
        fresh = SharedValue("theta", 0.0)
        agent = sounder.load(path, shared=[fresh])
        assert (fresh.get(), fresh.version) == (256, 4)
        assert sounder.evaluate(agent, Paying(fresh), episodes=1).mean == 4 * 256


@pytest.mark.parametrize("algo", ONE_OF_EACH_SCHEME)
def test_a_value_that_was_not_passed_or_is_set_in_an_environment_is_an_error(algo):
    theta = SharedValue("theta", 0.0)

    class Writing(Endless):
        def step(self, action):
            theta.set(1)

    with pytest.raises(SounderError, match="was not passed in shared"):
        train(Paying(theta), algo)
    with pytest.raises(SounderError, match="write would be lost"):
        train(Writing, algo, shared=[theta])
    theta.set(2)
    assert (theta.get(), theta.version) == (2, 1)


def test_a_loss_that_runs_in_the_workers_cannot_set_a_value():
    theta = SharedValue("theta", 0.0)
    with pytest.raises(SounderError, match="write would be lost"):
        train(Endless, "dppo", shared=[theta], extra_loss=lambda context: theta.set(1))


def test_copies_stay_connected_and_arrays_cannot_be_changed():
    source = np.zeros(2)
    theta = SharedValue("theta", source)
    copies, before = [copy.copy(theta), copy.deepcopy(theta), pickle.loads(pickle.dumps(theta))], theta.get()
    source[:] = 5
    theta.set([1, 2])
    assert [twin.get().tolist() for twin in copies] == [[1, 2]] * 3
    assert before.tolist() == [0, 0]
    with pytest.raises(ValueError, match="read-only"):
        theta.get()[0] = 3


@pytest.mark.parametrize(
    ("value", "message"), [([1], "has shape"), ([1, np.nan], "finite"), ([1, 0.5], "cannot store")]
)
def test_a_value_that_does_not_fit_is_refused(value, message):
    theta = SharedValue("theta", [0, 0])
    with pytest.raises(ConfigError, match=message):
        theta.set(value)
    assert theta.version == 0


def test_shared_must_hold_values_with_distinct_names():
    with pytest.raises(ConfigError, match="Two shared values"):
        train(Endless, shared=[SharedValue("a", 0), SharedValue("a", 1)])
    with pytest.raises(ConfigError, match="must be a list of"):
        train(Endless, shared=[np.zeros(3)])
