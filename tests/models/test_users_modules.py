import itertools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn
from toy_envs import Cue, Match, Walk
from toy_training import ALL, joined, pinned, small, train

import sounder
from sounder import ConfigError


class Plain(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(observation_space.shape[0], 16), nn.Tanh())
        self.policy = nn.Linear(
            16, action_space.n if isinstance(action_space, Discrete) else action_space.shape[0]
        )
        self.value = nn.Linear(16, 1)

    def forward(self, observation, state):
        x = self.body(observation)
        return self.policy(x), self.value(x), state


class Recurrent(Plain):
    """nn.LSTM keeps the batch on its state's second axis."""

    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.lstm = nn.LSTM(16, 16)

    def initial_state(self, n):
        return torch.zeros(1, n, 16), torch.ones(1, n, 16)

    def forward(self, observation, state):
        x, state = self.lstm(self.body(observation)[None], state)
        return self.policy(x[0]), self.value(x[0]), state


def encoder(space):
    return nn.Sequential(nn.Linear(space.shape[0], 8), nn.Tanh())


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "model"), list(zip(ALL, itertools.cycle([Plain, small(encoder=encoder)]))))
def test_users_modules_learn_and_are_saved_and_loaded(model, algo, tmp_path):
    run = train(Match, algo, 1500, model=model, out=tmp_path)
    loaded = sounder.load(tmp_path, model=model)
    assert Match().worst_score(loaded) == 1
    assert loaded.value([0.1, 0.2, 0.3]) == run.agent.value([0.1, 0.2, 0.3])
    without_code = sounder.load(tmp_path)
    assert without_code.value([0.1, 0.2, 0.3]) == run.agent.value([0.1, 0.2, 0.3])
    with pytest.raises(ConfigError, match="Name that again"):
        _ = without_code.module


def test_a_whole_network_with_memory_recalls_a_cue():
    agent = train(lambda: Cue(3), pinned("a2c", rollout=4), 10_000, model=Recurrent, envs=32).agent
    assert isinstance(agent.module, Recurrent)
    assert sounder.evaluate(agent, lambda: Cue(3), episodes=20).mean == 1


@pytest.mark.filterwarnings("error")
def test_a_whole_network_is_stepped_as_its_author_would_from_its_own_initial_state():
    batches, algo = [], pinned("a2c", lr=0, normalize_observations=False)
    run = train(
        Walk, algo, 48, envs=3, model=Recurrent, on_update=lambda update: batches.append(update.batch)
    )
    ended, network = joined(batches, "terminated") | joined(batches, "truncated"), run.agent.module
    state = network.initial_state(1)
    for t, observation in enumerate(torch.tensor(joined(batches, "observations")[:, 1:2])):
        _, value, state = network(observation, state)
        assert value.item() == pytest.approx(joined(batches, "values")[t, 1], abs=1e-6)
        state = network.initial_state(1) if ended[t, 1] else state
    assert run.metrics[-1]["first_ratio_error"] < 1e-4


def test_a_whole_network_may_leave_the_deviation_to_sounder():
    env = Match(action_space=Box(-2, 2, (1,)))
    assert env.worst_score(train(env, steps=8000, envs=16, model=Plain).agent) > 0.85


def test_users_weights_and_buffers_are_kept_and_frozen_ones_stay(tmp_path):
    def make(*spaces):
        network = Plain(*spaces)
        nn.init.constant_(network.body[0].weight, 0.25).requires_grad_(False)
        network.register_buffer("noise", torch.randn(3))
        return network

    agent = train(Walk, model=make, seed=3).agent
    loaded = sounder.load(agent.save(tmp_path / "agent"), model=make)
    assert (loaded.module.body[0].weight == 0.25).all()
    torch.testing.assert_close(loaded.state_dict(), agent.state_dict())


def test_a_module_that_is_handed_out_twice_is_not_trained_in_place():
    network = Plain(Walk.observation_space, Walk.action_space)
    before = network.policy.weight.clone()
    trained = train(Walk, model=lambda *_: network).agent.module
    assert torch.equal(network.policy.weight, before)
    assert not torch.equal(trained.policy.weight, before)


def test_an_encoder_gets_float_batches_with_images_channels_first():
    class Watching(nn.Module):
        def __init__(self, space):
            super().__init__()
            assert space["image"].shape == (3, 8, 9)

        def forward(self, observation):
            image, kind = observation["image"], observation["kind"]
            assert image.shape[1:] == (3, 8, 9)
            assert image.dtype == kind.dtype == torch.float32
            seen.append(image[0].clone())
            return torch.cat([image.mean((2, 3)), kind], dim=1)

    seen, env = [], Match(Dict(image=Box(0, 255, (8, 9, 3), np.uint8), kind=Discrete(4)))
    train(env, pinned("a2c", normalize_observations=False), 64, model=small(encoder=Watching))
    frames = [observation["image"].transpose(2, 0, 1) / 255 for observation in env.observations]
    assert any(np.allclose(seen[-1], frame) for frame in frames)


def test_dropout_and_batch_norm_act_alike_in_acting_and_learning():
    def unsteady(space):
        return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))

    run = train(Walk, "ppo", 1024, model=small(encoder=unsteady))
    assert run.metrics[-1]["first_ratio_error"] < 1e-4


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda *_: "network", "must return an nn.Module"),
        (lambda space, _: Plain(space, Discrete(5)), "gives 5 action parameters"),
        (lambda *spaces: Plain(*spaces).double(), "float32"),
        (lambda *_: Wrong(), r"must return \(action_parameters"),
        (Plain(Walk.observation_space, Walk.action_space), "function make"),
        (small(encoder=lambda space: nn.Flatten(0)), r"must return \[batch, features\]"),
        (small(encoder="nature"), "needs images"),
    ],
)
def test_a_model_that_cannot_work_is_explained(model, message):
    with pytest.raises(ConfigError, match=message):
        train(Walk, model=model)


class Wrong(nn.Module):
    def forward(self, observation, state):
        return observation


def test_loading_with_another_network_names_the_difference(tmp_path):
    file = train(Walk, model=Plain).agent.save(tmp_path / "agent")
    with pytest.raises(ConfigError, match=r"lstm\.weight_ih_l0 is missing"):
        sounder.load(file, model=Recurrent)
