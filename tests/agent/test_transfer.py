import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from torch import nn
from toy_envs import Match
from toy_games import Together
from toy_training import pinned, small, train, weights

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


def trained(observed, acted, model=MODELS[0], algo="ppo"):
    return train(lambda: Match(observed, acted), algo, model=model).agent


def scrambled(observed, acted, model=MODELS[0], algo="ppo"):
    """Return an agent with large random weights, whose actions reach their bounds."""
    agent = trained(observed, acted, model, algo)
    for view in agent._policy.network.graph.layout.views(weights(agent)).values():
        view += np.random.default_rng(view.size).normal(0, 0.5, view.shape)
    return agent


def within(*limits):
    return Box(-np.float32(limits), np.float32(limits))


POINTS = np.random.default_rng(0).uniform(-1, 1, (20, 3)).astype("f")


def actions(agent):
    agent.reset()
    return np.array([agent.act(point, reward=0) for point in POINTS])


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
    assert "Starting" not in caplog.text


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


FAMILIES = [("ppo", "gaussian"), ("ppo", "beta"), ("sac", "gaussian"), ("td3", "gaussian")]


@pytest.mark.parametrize("bounds", [Box(-2, 2, (2,)), Box(np.float32([-2, -5]), np.float32([2, 20]))])
@pytest.mark.parametrize(("algo", "distribution"), FAMILIES)
def test_actions_keep_their_units_in_any_algorithm_and_wider_bounds(algo, distribution, bounds):
    old = scrambled(None, Box(-2, 2, (2,)), small(distribution=distribution), algo)
    expected = actions(old)
    assert np.abs(expected).min() < 1 < 1.95 < np.abs(expected).max()
    for other in ("ppo", "sac", "td3"):
        np.testing.assert_allclose(actions(carried(old, None, bounds, algo=other)), expected, atol=0.02)


class Motor(nn.Module):
    def __init__(self, observed, acted):
        super().__init__()
        self.policy, self.value = nn.Linear(3, 1), nn.Linear(3, 1)

    def forward(self, x):
        return self.policy(x), self.value(x)


@pytest.mark.parametrize("model", [small(memory="gru", feedback=True), small(hidden=()), Motor])
def test_an_agent_that_has_moved_can_be_saved_exported_and_moved_again(model, tmp_path):
    first = scrambled(None, within(1), model)
    again = {"model": Motor} if model is Motor else {}
    second = carried(first, None, within(3), 256, algo=pinned("sac", critic_warmup=0), **again)
    third = carried(second.save(tmp_path / "second"), None, within(9), **again)
    np.testing.assert_allclose(actions(third), actions(second), atol=1e-3)
    np.testing.assert_array_equal(actions(sounder.load(third.save(tmp_path / "third"))), actions(third))
    third.export(tmp_path / "policy.py")  # It raises if the module disagrees with the agent.


def test_a_policy_learns_to_use_its_wider_bounds():
    class Far(Match):
        def step(self, action):
            return self.observations[0], -abs(action[0] - 3), True, False, {}

    old = train(lambda: Far(None, within(1)), steps=2000).agent
    new = train(lambda: Far(None, within(5)), steps=3000, init=Partial(old)).agent
    seen = Far().observations[0]
    assert (old.act(seen), new.act(seen)) == pytest.approx((1, 3), abs=0.2)


def test_the_noise_keeps_its_units_and_narrower_bounds_are_named(caplog):
    old = scrambled(None, within(2))
    new = carried(old, None, within(1))
    np.testing.assert_allclose(actions(new), actions(old).clip(-1, 1), atol=1e-5)
    assert new.probabilities(POINTS[0])[1] == pytest.approx(old.probabilities(POINTS[0])[1], rel=1e-4)
    assert "The new bounds of action clip its old actions." in caplog.text


def test_a_deviation_that_depended_on_the_observation_keeps_its_size():
    old = trained(None, within(1), algo="sac")
    views = old._policy.network.graph.layout.views(weights(old))
    views["actor.hidden.0.weight"][0], views["actor.hidden.0.bias"][0] = 0, 9
    views["deviation.weight"][0], views["log_std"][0] = -3 * np.eye(16)[0], 0
    assert carried(old, None, within(1)).probabilities(POINTS[0])[1] == pytest.approx(np.exp(-3), rel=1e-3)


@pytest.mark.parametrize(
    ("space", "arrange"),
    [
        (within(7, 1, 2, 3), lambda x: [5, *x]),
        (within(1, 7, 2, 3), lambda x: [x[0], 5, x[1], x[2]]),
        (within(3, 1, 2), lambda x: x[[2, 0, 1]]),
        (within(2, 4, 6), lambda x: x),
        (within(9, 1, 2, 5), lambda x: [5, *x]),
        (Dict(goal=within(1), state=within(1, 2, 3)), lambda x: {"goal": [1], "state": x}),
        (Tuple([Discrete(2), within(1, 2, 3)]), lambda x: (1, x)),
    ],
    ids=["front", "middle", "order", "scaled", "front and a new bound", "into a Dict", "into a Tuple"],
)
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_inputs_go_by_their_bounds(algo, space, arrange):
    old = scrambled(within(1, 2, 3), within(1), small(memory="gru"), algo)
    new = carried(old, space, within(4), algo=algo)
    for point in POINTS[:3]:
        assert new.value(arrange(point)) == pytest.approx(old.value(point), abs=1e-3)
        assert new.act(arrange(point)) == pytest.approx(old.act(point), abs=1e-4)


def test_plain_init_follows_inputs_that_changed_places(caplog):
    old = scrambled(within(1, 2, 3), Discrete(3))
    new = train(lambda: Match(within(3, 1, 2)), steps=0, init=old).agent
    np.testing.assert_allclose(new.probabilities([3, 1, 2]), old.probabilities([1, 2, 3]), atol=1e-5)
    assert "The entries of observation have moved" in caplog.text
    with pytest.raises(ConfigError, match="entries of the observation have changed places"):
        carried(trained(within(1, 2, 3), None, Network), within(3, 1, 2), None, model=Network)


@pytest.mark.parametrize("algo", ["dqn", "ppo"])
def test_new_options_and_parts_change_no_greedy_action(algo):
    old = scrambled(None, Dict(k=MultiDiscrete([2, 3])), algo=algo)
    old._policy.network.graph.layout.views(weights(old))["policy.bias"][:] -= 10
    new = carried(old, None, Dict(a=Discrete(2), k=MultiDiscrete([4, 4])), algo=algo)
    assert [x["k"].tolist() for x in actions(new)] == [x["k"].tolist() for x in actions(old)]


def test_a_given_model_has_the_saved_activation_unless_it_sets_another(caplog):
    old = scrambled(None, within(1))
    new = carried(old, None, within(1), algo="td3", model=sounder.Model(critic_hidden=(8,)))
    np.testing.assert_allclose(actions(new), actions(old), atol=0.01)
    assert "may not act" not in caplog.text
    carried(old, None, within(1), model=small(activation="relu"))
    assert "may not act as it did, because the model has other activations" in caplog.text


class Crowd(Together):
    """One step, in which each agent sees a number of its own."""

    def __init__(self, names):
        self.spaces = dict.fromkeys(names, (Box(-1, 1, (1,)), Discrete(2)))
        super().__init__()

    def reset(self, seed=None, options=None):
        self.agents = list(self.spaces)
        return {name: np.float32([ord(name) % 3 - 1]) for name in self.agents}, {}

    def step(self, actions):
        shown, self.agents = self.reset()[0], []
        return shown, dict.fromkeys(shown, 1.0), dict.fromkeys(shown, True), {}, {}


@pytest.mark.parametrize("names", ["cab", "xabc"])
def test_a_central_critic_finds_agents_by_name(names):
    algo, seen = pinned("ppo", central_critic=True), {"a": [0.9], "b": [-0.4], "c": [0.1], "x": [0.7]}
    old = train(lambda: Crowd("abc"), algo, 0).agents
    new = train(lambda: Crowd(names), algo, 0, init=old if len(names) == 3 else Partial(old)).agents
    wanted = old["b"].value(seen["b"], state=[seen[name] for name in "abc"])
    assert new["b"].value(seen["b"], state=[seen[name] for name in names]) == pytest.approx(wanted, abs=1e-5)
