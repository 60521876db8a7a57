import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn
from toy_envs import Match
from toy_training import small, train, weights

import sounder
from sounder import ConfigError, Partial
from sounder._cli import main

IMAGE = Box(0, 255, (1, 8, 8), np.uint8)
MODELS = [
    small(),
    small(hidden=()),
    small(hidden=(), memory="lstm"),
    small(memory="gru", feedback=True, layer_norm=True),
    small(critic_only=("z",), critic_hidden=(8,)),
]


def trained(observed, acted, model=MODELS[0]):
    return train(lambda: Match(observed, acted), model=model).agent


def carried(agent, observed, acted, steps=0, **options):
    return train(lambda: Match(observed, acted), steps=steps, init=Partial(agent), **options).agent


@pytest.mark.parametrize("model", MODELS, ids=range(len(MODELS)))
@pytest.mark.parametrize("images", [False, True])
def test_an_agent_with_more_to_see_and_to_do_is_at_first_the_same_function(model, images):
    before = Dict(m=Box(5, 9, (2, 2)), n=Discrete(3, start=1), z=Box(0, 1, (2,)))
    after = Dict(a=Box(0, 1, (3,)), m=Box(5, 9, (3, 3)), n=Discrete(5), z=Box(0, 1, (3,)))
    if images:
        before["p"] = after["b"] = after["p"] = IMAGE
    old = trained(before, Dict(k=Discrete(2, start=1), x=Box(-2, 2, (1,))), model)
    new = carried(old, after, Dict(a=Discrete(2), b=Box(0, 1), k=Discrete(4), x=Box(-2, 2, (2,))))
    after.seed(0)
    for _ in range(3):
        whole = after.sample() | {"n": 2}
        part = {key: whole[key] for key in before} | {"m": whole["m"][:2, :2], "z": whole["z"][:2]}
        expected, found = old.probabilities(part), new.probabilities(whole)
        np.testing.assert_allclose(found["k"][1:3] / found["k"][1:3].sum(), expected["k"], atol=1e-5)
        np.testing.assert_allclose(np.array(found["x"])[:, :1], expected["x"], atol=1e-5)
        assert new.value(whole) == pytest.approx(old.value(part), abs=1e-4)


def test_with_nothing_changed_it_is_plain_init(tmp_path, caplog):
    file = trained(None, None).save(tmp_path / "agent")
    whole, part = (train(Match, init=init).agent for init in (file, Partial(file)))
    np.testing.assert_array_equal(weights(whole), weights(part))
    assert "Left out: nothing. New: nothing." in caplog.text


def test_it_says_what_it_left_out(caplog):
    old = trained(Dict(a=Box(0, 1, (4,)), gone=Box(0, 1)), Discrete(5))
    carried(old, Dict(a=Box(0, 1, (3,)), goal=Box(0, 1)), Discrete(6), model=small(critic_hidden=(16, 4)))
    assert (
        "Left out: 1 of the 4 entries of observation['a'], observation['gone'], value.weight. New: "
        "observation['goal'], 1 of the 6 entries of action, critic.hidden.1.weight"
    ) in caplog.text


def test_a_new_input_is_soon_normalised_and_learnt_from():
    class Shifted(Match):
        def __init__(self):
            super().__init__(Box(0, 2000, (2,)), Discrete(2))
            self.observations = np.float32([[0.5, 1000], [0.5, 1010]])

    old = train(lambda: Match(Box(0, 1), Discrete(2)), sounder.A2C(lr=0), steps=4096).agent
    assert Shifted().worst_score(train(Shifted, steps=4096, init=Partial(old)).agent) == 1


class Network(nn.Module):
    def __init__(self, observed, acted):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(observed.shape[0], 8), nn.Tanh())
        self.policy, self.value = nn.Linear(8, acted.n), nn.Linear(8, 1)
        self.register_buffer("gain", torch.rand(8))

    def forward(self, x):
        x = self.body(x) * self.gain
        return self.policy(x), self.value(x)


def encoder(observed):
    return nn.Linear(observed.shape[0], 8)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(("model", "again"), [(Network, Network), (small(encoder=encoder), encoder)])
def test_a_users_module_keeps_its_weights_and_buffers(model, again, compiled):
    old = trained(Box(-1, 1, (3,)), Discrete(2), model)
    with pytest.raises(ConfigError, match="Name that again"):
        carried(old, Box(-1, 1, (5,)), Discrete(3))
    new = carried(old, Box(-1, 1, (5,)), Discrete(3), model=again, seed=1, compiled=compiled)
    x = np.linspace(-1, 1, 5)
    found = new.probabilities(x)[:2]
    np.testing.assert_allclose(found / found.sum(), old.probabilities(x[:3]), atol=1e-5)
    assert new.value(x) == pytest.approx(old.value(x[:3]), abs=1e-4)


def test_it_is_refused_if_nothing_fits():
    with pytest.raises(ConfigError, match="None of the saved agent's weights"):
        carried(trained(None, None), None, None, model=Network)


def test_plain_init_points_to_it_and_the_command_has_it(tmp_path, capsys):
    file = sounder.train("CartPole-v1", steps=0, progress=False).agent.save(tmp_path / "agent")
    words = f"train ppo Acrobot-v1 --steps 0 --init {file} --out {tmp_path}/run".split()
    assert (main(words), "--partial" in capsys.readouterr().err) == (2, True)
    assert main([*words, "--partial"]) == 0
    assert "New: 2 of the 6 entries of observation, 1 of the 3 entries of action." in capsys.readouterr().err
