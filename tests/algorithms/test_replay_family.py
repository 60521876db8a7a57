"""SAC, TD3 and DQN against known answers."""

import math
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch import nn
from toy_envs import Cue, Endless, MaskedCue, Match
from toy_training import REPLAY, pinned, small, train, weights

import sounder
from sounder._compiler.engines.compiled import engine, program, threads

NUMBER = Box(-1, 1, (1,))


class BySign(gym.ActionWrapper):
    """Two choices, as the sign of a number."""

    action_space = NUMBER

    def action(self, action):
        return int(action[0] > 0)


def suited(algo, make):
    return make if algo == "dqn" else lambda: BySign(make())


class Chain(Endless):
    """Three states pay 1, 2 and 3 in turn, whatever is done. Then it ends or, if it is a `loop`, starts over."""

    observation_space = Discrete(3)

    def __init__(self, loop):
        self.loop = loop

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        self.t += 1
        return self.t % 3, 1.0 + (self.t - 1) % 3, self.t == 3 and not self.loop, self.t == 4, {}


@pytest.mark.parametrize(
    ("algo", "loop", "n_step"),
    [("dqn", False, 3), ("dqn", True, 1), ("dqn", True, 3), ("sac", True, 3), ("td3", False, 3)],
)
def test_the_values_of_a_tiny_mdp(algo, loop, n_step):
    own = {"temperature": 1e-6, "tune_temperature": False} if algo == "sac" else {}
    settings = pinned(algo, gamma=0.8, n_step=n_step, replay_size=150, **own)
    agent = train(suited(algo, lambda: Chain(loop)), settings, 4000).agent
    moves = np.roll(np.eye(3), 1, 1) * [loop, 1, 1]
    expected = np.linalg.solve(np.eye(3) - 0.8 * moves, [1, 2, 3])
    np.testing.assert_allclose([agent.value(state) for state in range(3)], expected, atol=0.05)


class Arms(Endless):
    """The first of two arms pays 1. A third is never legal."""

    action_space = Discrete(3)

    def action_masks(self):
        return np.array([True, True, False])

    def step(self, action):
        assert action != 2
        return np.zeros(1, np.float32), float(action == 0), False, False, {}


def test_sac_finds_the_soft_optimum():
    settings = pinned(
        "sac", gamma=0.5, n_step=1, temperature=0.7, tune_temperature=False, normalize_rewards=False
    )
    agent, odds = train(Arms, settings, 5000).agent, math.exp(1 / 0.7)
    np.testing.assert_allclose(
        agent.probabilities([0], mask=[1, 1, 0]), [odds / (1 + odds), 1 / (1 + odds), 0], atol=0.01
    )
    soft_value = 0.7 * math.log(1 + odds) / (1 - 0.5)
    assert agent.value([0], mask=[1, 1, 0]) == pytest.approx(1 + 0.5 * soft_value, abs=0.02)


@pytest.mark.parametrize(("space", "target"), [(Discrete(4), 0.9), (Box(-1, 1, (2,)), -1.5)])
def test_the_temperature_holds_the_entropy_at_its_target(space, target):
    run = train(Match(action_space=space), pinned("sac", target_entropy=target, temperature=0.2), 10_000)
    assert run.metrics[-1]["entropy"] == pytest.approx(target, abs=0.1)


@pytest.mark.parametrize("settings", [{}, {"double": False}, {"dueling": False}])
def test_an_illegal_action_of_huge_value_changes_nothing(settings):
    algo = pinned("dqn", n_step=1, normalize_rewards=False, **settings)
    plain, tempted = (train(Arms, algo, 0).agent for _ in range(2))
    tempted._policy.network.graph.layout.views(weights(tempted))["policy.bias"][2] = 1e6
    plain, tempted = (train(Arms, algo, 3000, init=agent).agent for agent in (plain, tempted))
    assert (
        tempted.value([0], mask=[1, 1, 0]) == plain.value([0], mask=[1, 1, 0]) == pytest.approx(10, abs=0.1)
    )


@pytest.mark.parametrize(
    ("algo", "space"),
    [
        ("dqn", MultiDiscrete([2, 3, 3], start=[1, -1, 0])),
        ("sac", MultiDiscrete([2, 3, 3], start=[1, -1, 0])),
        ("sac", Dict(choice=Discrete(3), number=Box(0, 400, (2,)))),
        ("td3", Box(np.array([-1, 0]), np.array([0, 400]), dtype="d")),
    ],
)
def test_the_right_action_is_learnt_in_any_space_that_suits(algo, space):
    env = Match(Dict(a=Discrete(3), b=Box(0, 255, (2, 6, 6), np.uint8)), space)
    assert env.worst_score(train(env, pinned(algo, minibatch=32), 3000).agent) > 0.9


@pytest.mark.parametrize("algo", ["sac", "td3"])
def test_bounds_of_0_to_400_learn_as_minus_one_to_one_do(algo):
    class Scaled(Endless):
        def __init__(self, low, high):
            self.action_space, self.low, self.span = Box(low, high, (1,)), low, high - low

        def step(self, action):
            return np.zeros(1, np.float32), -abs((action[0] - self.low) / self.span - 0.6), True, False, {}

    wide, unit = (train(Scaled(*bounds), algo, 2000).agent.act([0])[0] for bounds in ((0, 400), (-1, 1)))
    assert (wide / 400, (unit + 1) / 2) == pytest.approx((0.6, 0.6), abs=0.03)


@pytest.mark.parametrize("algo", ["dqn", "td3"])
def test_a_cue_is_recalled_with_memory(algo):
    env = suited(algo, lambda: Cue(length=5))
    assert (
        sounder.evaluate(train(env, algo, 6000, model=small(memory="lstm")).agent, env, episodes=40).mean == 1
    )


def test_memory_masks_and_mixed_actions_combine():
    agent = train(MaskedCue, "sac", 6000, model=small(memory="gru", feedback=True)).agent
    assert sounder.evaluate(agent, MaskedCue, episodes=20).mean == 1


class Whole(nn.Module):
    def __init__(self, observations, actions):
        super().__init__()
        self.cell, self.head = nn.GRUCell(2, 8), nn.Linear(8, 2)

    def initial_state(self, count):
        return torch.zeros(count, 8)

    def forward(self, observation, state):
        return self.head(state := self.cell(observation, state)), None, state


def encoder(space):
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh())


MODELS = {
    "plain": small(),
    "memory": small(memory="lstm", layer_norm=True),
    "encoder": small(encoder=encoder),
    "network": Whole,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "kind"),
    [
        *(("sac", kind) for kind in MODELS),
        ("td3", "plain"),
        ("td3", "network"),
        ("dqn", "memory"),
        ("dqn", "network"),
    ],
)
def test_the_compiled_update_is_autograds(algo, kind, tmp_path):
    model = MODELS[kind]
    settings, env = pinned(algo, optimizer_epsilon=1e-2, updates_per_step=0.05), suited(algo, Cue)
    ours, reference = (
        train(env, settings, 320, model=model, compiled=compiled) for compiled in (True, False)
    )
    untrained = train(env, settings, 0, model=model).agent.state_dict()
    assert ours.metrics[-1]["gradient_steps"] == 9
    assert any(
        (tensor - untrained[name]).abs().max() > 3e-3 for name, tensor in ours.agent.state_dict().items()
    )
    torch.testing.assert_close(ours.agent.state_dict(), reference.agent.state_dict(), rtol=0, atol=1e-4)
    loaded = sounder.load(ours.agent.save(tmp_path / "agent"))
    assert loaded.value([1, 0]) == pytest.approx(reference.agent.value([1, 0]), abs=1e-3)


def test_sacs_update_is_the_papers(monkeypatch):
    """Three gradient steps, written out with PyTorch's layers, distributions and Adam."""
    seen, descend = [], sounder.Learner.replay

    def recorded(self, loss, count):
        descend(self, loss, count)
        seen.append({name: torch.tensor(x) for name, x in self._source._drawn.arrays.items()})

    monkeypatch.setattr(sounder.Learner, "replay", recorded)
    raw = {"normalize_observations": False, "normalize_rewards": False, "normalize_critics": False}
    settings = pinned("sac", lr=0.01, updates_per_step=1 / 64, warmup=0, n_step=1, target_entropy=-0.7, **raw)
    env = lambda: BySign(Cue(visible=True))  # noqa: E731
    start, found = (train(env, settings, steps).agent.state_dict() for steps in (0, 192))
    now, lagged = (
        {name: x.requires_grad_() for name, x in start.items()},
        {n: x.clone() for n, x in start.items()},
    )
    critic, actor = (
        [x for name, x in now.items() if name.startswith("critic") == is_it] for is_it in (True, False)
    )
    optimizers = [torch.optim.Adam(group, 0.01, eps=1e-5) for group in (critic, actor)]

    def layer(p, name, x):
        return nn.functional.linear(x, p[f"{name}.weight"], p.get(f"{name}.bias", now["log_std"]))

    def values(p, x, action):
        inputs = torch.cat([x, action], 1)
        return [
            layer(p, f"critic.q.{n}.value", layer(p, f"critic.q.{n}.hidden.0", inputs).tanh()) for n in (0, 1)
        ]

    def draw(x, noise):
        hidden = layer(now, "actor.hidden.0", x).tanh()
        normal = torch.distributions.Normal(
            layer(now, "policy", hidden), layer(now, "deviation", hidden).exp()
        )
        action = (point := normal.loc + normal.scale * noise).tanh()
        return action, normal.log_prob(point) - (1 - action**2).log()

    for step, batch in enumerate(seen):
        (x, next_x), (noise, next_noise) = batch["features"], batch["noise"]
        alpha = 0.02 * now["log_temperature"].exp().detach()
        action, log_pi = draw(next_x, next_noise)
        target = batch["rewards"][0] + batch["discounts"][0] * (
            torch.min(*values(lagged, next_x, action)) - alpha * log_pi
        )
        critic_loss = sum((q - target.detach()).square().mean() for q in values(now, x, batch["actions"][0]))
        action, log_pi = draw(x, noise)
        actor_loss = (alpha * log_pi - torch.min(*values(now, x, action))).mean()
        actor_loss -= (now["log_temperature"] * (log_pi - 0.7).detach()).mean()
        critic_loss.backward(inputs=critic)
        actor_loss.backward(inputs=actor)
        for optimizer in optimizers[: 2 - step % 2]:
            optimizer.step()
        for name, x in now.items():
            x.grad, lagged[name] = None, lagged[name].lerp(x, 0.1).detach()
    assert len(seen) == 3
    torch.testing.assert_close(found, {name: x.detach() for name, x in now.items()}, rtol=0, atol=2e-4)


@pytest.mark.parametrize("algo", ["sac", "dqn"])
def test_threads_and_shards_change_nothing_but_rounding(algo, monkeypatch):
    monkeypatch.setattr(engine, "_WORTH_WAKING", 0)
    monkeypatch.setattr(program, "_SHARD_COST", 1)
    results = []
    for cores, usable in ((1, 1), (3, 1), (3, 2)):
        monkeypatch.setattr("sounder._training.planning.learner_cores", lambda *_, cores=cores: cores)
        monkeypatch.setattr(threads, "usable_cores", lambda usable=usable: usable)
        results.append(train(suited(algo, Cue), pinned(algo, optimizer_epsilon=1e-2), 256))
    whole, sharded, threaded = (weights(run.agent) for run in results)
    np.testing.assert_array_equal(threaded, sharded)
    np.testing.assert_allclose(sharded, whole, atol=1e-4)
    assert results[2].metrics[-1]["value_loss"] == pytest.approx(
        results[0].metrics[-1]["value_loss"], rel=1e-2
    )


class Uneven(Cue):
    def __init__(self):
        super().__init__(visible=True)
        self.pause = 1e-3 * (sounder.env_context().index == 0)

    def step(self, action):
        time.sleep(self.pause)
        return super().step(action)


@pytest.mark.slow
def test_updates_per_step_holds_whatever_the_speeds_of_the_workers():
    run = train(Uneven, pinned("dqn", updates_per_step=0.37), 2000, workers=2)
    assert [row["gradient_steps"] for row in run.metrics] == [
        int(0.37 * (row["steps"] - 128)) for row in run.metrics
    ]
    assert sounder.evaluate(run.agent, Uneven).mean == 1


@pytest.mark.parametrize("pessimism", [0, 0.25, 1])
def test_pessimism_moves_a_value_from_the_critics_mean_to_the_lesser(pessimism):
    class Watched(sounder.SAC):
        def loss(self, steps):
            steps.log("cautious", self.cautious([0 * steps.values + 2, 0 * steps.values + 10]))
            return super().loss(steps)

    run = train(Match, Watched(pessimism=pessimism, warmup=0), 64)
    assert run.metrics[-1]["cautious"] == pytest.approx(6 - 4 * pessimism)


def test_a_resumed_run_goes_on_with_its_target_network_and_its_count(tmp_path):
    env = suited("sac", lambda: Endless(limit=5))
    train(env, pinned("sac", lr=0.003), 3000, out=tmp_path)
    run = sounder.resume(tmp_path, env=env, steps=3100, progress=False)
    assert run.metrics[-1]["gradient_steps"] == (run.steps - 128) / 4
    assert run.metrics[-1]["q_mean"] == pytest.approx(10, abs=1)


@pytest.mark.parametrize(
    ("algo", "space", "advice"),
    [
        ("dqn", NUMBER, "Use sac, td3 or ppo"),
        ("td3", Discrete(2), "Use sac, dqn or ppo"),
        ("sac", Box(0, np.inf, (1,)), "Give it bounds, or use ppo"),
    ],
)
def test_an_algorithm_that_does_not_suit_the_actions_says_which_does(algo, space, advice):
    with pytest.raises(sounder.ConfigError, match=advice):
        train(Match(action_space=space), algo)


def test_an_agent_of_another_family_is_taken_only_in_part(capsys):
    env = Match(action_space=NUMBER)
    soft = train(env, "sac", 1500).agent
    with pytest.raises(
        sounder.ConfigError, match=r"has a squashed policy.*needs a deterministic policy.*Partial"
    ):
        train(env, "td3", init=soft)
    with pytest.raises(
        sounder.ConfigError, match=r"has ActionCritics.*layer_norm=True.*ask for.*layer_norm=False"
    ):
        train(env, pinned("sac", normalize_critics=False), init=soft)
    squashed = train(env, "ppo", 0, init=sounder.Partial(soft), model=small(distribution="squashed")).agent
    assert squashed.act(env.observations[0]) == soft.act(env.observations[0])


@pytest.mark.parametrize("algo", REPLAY)
def test_export_checks_out(algo, tmp_path):
    agent = train(suited(algo, Cue), algo, 512, model=small()).agent
    assert agent.export(tmp_path / "agent.onnx").exists()  # It raises if the model disagrees with the agent.
