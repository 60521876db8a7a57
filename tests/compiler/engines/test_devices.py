"""A learner on a GPU. Each test also runs on the CPU, with an upload that copies, as one to a GPU does."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from toy_envs import MaskedCue, Match, Walk
from toy_training import pinned, small, train, weights

import sounder
from sounder._agent.runner import Runner
from sounder._compiler.engines.pytorch.engine import PyTorchEngine
from sounder._compiler.engines.pytorch.resident import ResidentOptimizer

CENTRAL = ["a2c", "ppo", "trpo", "reinforce", "impala", "appo"]


class Device:
    """`uploads` lists the arrays that its engines were sent, and `steps` the groups that were stepped there."""

    def __init__(self, name, monkeypatch):
        self.name, self._monkeypatch, self.uploads, self.steps = name, monkeypatch, [], []

    def train(self, *arguments, **options):
        upload, apply = PyTorchEngine._upload, ResidentOptimizer.apply

        def copied(engine, array):
            self.uploads.append(array)
            return upload(engine, array).clone()

        def counted(optimizer, gradient, group, rate):
            assert gradient.device.type == self.name
            self.steps.append(group)
            apply(optimizer, gradient, group, rate)

        def acting_runner(job, weights, scaling):
            return Runner(job.network, weights, scaling)

        with self._monkeypatch.context() as patch:
            patch.setattr(PyTorchEngine, "_upload", copied)
            patch.setattr(ResidentOptimizer, "apply", counted)
            patch.setattr("sounder._schemes.job.Job.acting_runner", acting_runner)
            return train(*arguments, device=self.name, compiled=False, **options)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return Device(request.param, monkeypatch)


def assert_same_run(device, env, algo, steps=192, **options):
    remote, local = device.train(env, algo, steps, **options), train(env, algo, steps, **options)
    assert device.steps
    torch.testing.assert_close(remote.agent.state_dict(), local.agent.state_dict(), rtol=0, atol=3e-4)
    for name in ("value_loss", "gradient_norm", "skipped_updates"):
        assert remote.metrics[-1][name] == pytest.approx(local.metrics[-1][name], rel=2e-3)


@pytest.mark.parametrize("algo", CENTRAL)
def test_every_central_algorithm_takes_the_steps_that_it_takes_on_the_cpu(algo, device):
    assert_same_run(device, Walk, pinned(algo, optimizer_epsilon=1e-2, weight_decay=0.5))


@pytest.mark.parametrize("algo", ["sac", "dqn"])
def test_so_does_replay_with_its_target_network_and_delayed_policy(algo, device):
    assert_same_run(device, Walk, pinned(algo, optimizer_epsilon=1e-2, updates_per_step=0.1), steps=320)


@pytest.mark.parametrize(
    ("env", "model"),
    [
        (MaskedCue, small(memory="lstm", feedback=True, distribution="beta")),
        (Walk, small(memory="gru")),
        (Match(Box(0, 255, (2, 9, 9), np.uint8)), small(layer_norm=True, memory="gru")),
        (Walk, small(encoder=lambda space: torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh()))),
    ],
    ids=["masks and memory", "memory at time limits", "images", "own encoder"],
)
def test_so_does_every_kind_of_model(env, model, device):
    assert_same_run(
        device, env, pinned("ppo", optimizer="sgd", lr=0.1, recompute_advantages=True), model=model
    )


def test_so_does_an_extra_loss(device):
    def extra_loss(context):
        return (context.values - context.returns).abs().mean() + context.log_probs.square().mean()

    assert_same_run(device, Walk, pinned("ppo", optimizer="sgd", lr=0.1), extra_loss=extra_loss)


def test_weights_moments_and_observations_go_up_once_in_an_update(device):
    def uploads(updates):
        device.uploads.clear()
        algo = pinned("ppo", epochs=5, minibatch=16, recompute_advantages=True)
        size = len(weights(device.train(Match, algo, 64 * updates).agent))
        return np.array(
            [[array.shape for array in device.uploads].count(shape) for shape in ((size,), (72, 3))]
        )

    assert (uploads(3) - uploads(2)).tolist() == [3, 1]
    assert len(device.steps) == (3 + 2) * 5 * 4


def test_a_run_goes_on_from_a_device_to_the_cpu_as_if_it_had_always_been_there(device, tmp_path):
    algo = pinned("ppo", lr=0.01, optimizer_epsilon=1e-2)
    device.train(Walk, algo, 128, out=tmp_path / "remote")
    train(Walk, algo, 128, out=tmp_path / "local")
    remote, local = (
        sounder.resume(tmp_path / name, env=Walk, steps=256, device="cpu", progress=False)
        for name in ("remote", "local")
    )
    np.testing.assert_allclose(weights(remote.agent), weights(local.agent), atol=3e-4)
