"""Whatever way a module is written, it trains as its plain twin does."""

import functools
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from toy_envs import Match, Walk
from toy_modules import Small
from toy_training import pinned, train

from sounder import ConfigError


def trained(model, algo="ppo", **options):
    algo = pinned(algo, optimizer="sgd", lr=0.1, normalize_observations=False)
    return train(Match, algo, 192, model=model, **options).agent.state_dict()


def assert_twins(model, twin=Small, **options):
    torch.testing.assert_close(trained(model, **options), trained(twin, **options), atol=1e-5, rtol=1e-4)


def changed(change):
    def make(*spaces):
        change(made := Small(*spaces))
        return made

    return make


def through_a_list(self):
    layers = [self.body, torch.tanh]
    self.read = lambda x: functools.reduce(lambda x, layer: layer(x), layers, x)


def through_hooks(self):
    self.read = self.body.forward
    self.register_forward_hook(lambda _, given, result: (self.policy(self.body(*given).tanh()), result[1]))
    self.value.register_forward_pre_hook(lambda _, given: given[0].tanh() + 0 * self.body.bias)


CLOSURES = {
    "lambda": lambda self: setattr(self, "read", lambda x: self.body(x).tanh()),
    "default": lambda self: setattr(self, "read", lambda x, body=self.body: body(x).tanh()),
    "partial": lambda self: setattr(
        self, "read", functools.partial(lambda f, x: f(x).tanh(), lambda x: self.body(x))
    ),
    "list": through_a_list,
    "hooks": through_hooks,
}


@pytest.mark.parametrize("name", CLOSURES)
def test_what_closes_over_the_module_learns(name):
    assert_twins(changed(CLOSURES[name]), compiled=True)


@pytest.mark.filterwarnings("ignore:.*jit")
def test_a_scripted_layer_learns():
    assert_twins(changed(lambda self: setattr(self, "body", torch.jit.script(self.body))))


def test_an_outside_object_that_holds_the_module_stays_shared():
    trainer = types.SimpleNamespace(gain=1.0)

    def attach(self):
        trainer.module, self.read = self, lambda x: trainer.gain * self.body(x)

    module = train(Match, model=changed(attach), steps=64).agent.module
    trainer.gain = 0.0
    assert not module.read(torch.ones(1, 3)).any()


def test_a_parameter_that_a_copy_cannot_reach_is_named():
    def weakly(self):
        body = weakref.ref(self.body)
        self.read = lambda x: body()(x)

    with pytest.raises(ConfigError, match=r"reaches its body\.weight"):
        trained(changed(weakly))


HOOKS = {
    "tensor": lambda self: self.body.weight.register_hook(lambda slope: slope * (0 * self.body.weight)),
    "accumulated": lambda self: self.body.weight.register_post_accumulate_grad_hook(
        lambda weight: [weight.grad.zero_()].clear()
    ),
}


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_on_a_parameter_shapes_its_gradient(name, algo):
    after, before = (
        trained(changed(HOOKS[name]), algo),
        Small(Match().observation_space, Match().action_space),
    )
    assert torch.equal(after["body.weight"], before.body.weight)
    assert not torch.equal(after["body.bias"], before.body.bias)


class Rebinding(Small):
    def read(self, x):
        self.body.weight.data = self.body.weight.data.clamp(-0.3, 0.3)
        return super().read(x)


class Clamping(Small):
    def read(self, x):
        self.body.weight.data.clamp_(-0.3, 0.3)
        return super().read(x)


def test_rebound_data_stays_the_parameter():
    assert_twins(Rebinding, Clamping)


class InPlace(Small):
    def read(self, x):
        x *= 4
        return super().read(x / 4)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_observation_may_be_changed_in_place(algo):
    assert_twins(InPlace, algo=algo, compiled=False)


class Autocast(Small):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


def test_autocast_trains_to_within_its_rounding():
    torch.testing.assert_close(trained(Autocast), plain := trained(Small), atol=5e-3, rtol=0)
    assert (
        plain["policy.bias"] - Small(Match().observation_space, Match().action_space).policy.bias
    ).norm() > 5e-3


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_change_nothing(mode, compiled):
    options = {"compiled": compiled, "extra_loss": lambda context: context.values.square().mean()}
    with mode():
        found = trained(Small, **options)
        module = train(Match, model=Small, steps=64, compiled=compiled).agent.module
        assert module(torch.zeros(1, 3))[0].shape == (1, 3)
    torch.testing.assert_close(found, trained(Small, **options))


class Deep(Small):
    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.lstm = nn.LSTM(8, 8, num_layers=2, dropout=0.5)

    def read(self, x):
        self.lstm.flatten_parameters()
        return self.lstm(super().read(x)[None])[0][0]


def test_an_lstm_is_fit_for_cudnn(monkeypatch):
    """That has no backward pass in eval mode, and moves the weights into a buffer of its own."""

    @torch.no_grad()
    def flatten(lstm):
        for parameter in lstm.parameters():
            parameter.set_(parameter.clone())

    def checked(*arguments):
        dropout, training = arguments[5:7]
        assert (dropout, training) == (0, True)
        return lstm(*arguments)

    wanted, lstm = trained(Deep, compiled=False), torch.lstm
    monkeypatch.setattr(nn.LSTM, "flatten_parameters", flatten)
    monkeypatch.setattr(torch._VF, "lstm", checked, raising=False)
    torch.testing.assert_close(trained(Deep, compiled=False), wanted)
    run = train(Walk, model=Deep, steps=128, compiled=False)
    assert np.isclose(run.metrics[-1]["first_ratio_error"], 0, atol=1e-4)
    assert "lstm (LSTM)" in str(run.findings)


def test_a_padded_transformer_acts_as_it_learns():
    """Without gradients, PyTorch's fast path gives zeros at the padded places."""

    class Padded(Small):
        def __init__(self, *spaces):
            super().__init__(*spaces)
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, 0, batch_first=True), 1)

        def read(self, x):
            x = super().read(x)
            tokens = x.view(len(x), -1, 4)
            padding = (torch.arange(tokens.shape[1]) > 0).expand(len(x), -1)
            return self.encoder(tokens, src_key_padding_mask=padding).flatten(1)

    run = train(Walk, model=Padded, steps=64, compiled=False)
    assert run.metrics[-1]["first_ratio_error"] < 1e-4
