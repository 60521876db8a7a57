"""An algorithm that is written on public names gets all that a built-in one does."""

import dataclasses
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from toy_envs import Cue, Endless, Match, Walk
from toy_games import Roles
from toy_training import pinned, small, train, weights

import sounder
from sounder import ConfigError, Loss
from sounder.learning import ActionValues, GroupOptions, Head, Heads, OffPolicy, Parameter, TargetNetwork

EXAMPLES = Path(__file__).parents[2] / "examples"
QRDQN = runpy.run_path(str(EXAMPLES / "qr_dqn.py"))["QRDQN"]
LagrangianPPO = runpy.run_path(str(EXAMPLES / "cost_critic.py"))["LagrangianPPO"]
SCHEMES = ["synchronous", "distributed", "actor_learner", "hogwild"]
RAW = {"normalize_rewards": False, "gamma": 0.9}


def quantile_dqn(**settings):
    own = {"quantiles": 4, "exploration_steps": 800, "warmup": 64, "minibatch": 32, "tau": 0.1, "lr": 0.01}
    return QRDQN(**RAW | own | settings)


def algorithm(base=sounder.Algorithm, **members):
    """Return a subclass with these methods and attributes."""
    return dataclass(frozen=True, kw_only=True)(type("Mine", (base,), members))


class Gamble(Endless):
    """One step. The first action pays 1, and the second 0 or 4."""

    def step(self, action):
        return np.zeros(1, np.float32), 4.0 * self.np_random.integers(2) if action else 1.0, True, False, {}


def test_quantile_dqn_compiles_learns_the_spread_of_returns_and_resumes(tmp_path):
    algo = quantile_dqn(kappa=0.01, lr=sounder.Linear(0.02, 0, 4000))
    train(Gamble, algo, 2000, out=tmp_path, compiled=True)
    run = sounder.resume(tmp_path, env=Gamble, algo=algo, steps=4000, progress=False)
    assert run.metrics[-1]["gradient_steps"] == (run.steps - 64) / 4
    assert run.metrics[-1]["replay_held"] == 2 * run.steps
    assert run.metrics[-1]["return_spread"] > 3
    agent = sounder.load(tmp_path)
    assert (agent.act([0]), agent.value([0])) == (1, pytest.approx(2, abs=0.3))
    assert agent.export(tmp_path / "policy.py").exists()


def test_quantiles_are_bootstrapped_with_memory():
    agent = train(
        Cue, quantile_dqn(sequence=8, burn_in=2, minibatch=64), 4000, model=small(memory="gru")
    ).agent
    assert sounder.evaluate(agent, Cue, episodes=20).mean == 1
    assert agent.value([1, 0]) == pytest.approx(0.9**3, abs=0.1)


def test_quantiles_suit_actions_in_parts_and_the_users_whole_network():
    class Whole(torch.nn.Linear):
        def __init__(self, observations, actions, atoms=4):
            super().__init__(3, 5 * atoms)

        def forward(self, observation):
            return super().forward(observation), None

    env = Match(action_space=MultiDiscrete([2, 3]))
    assert env.worst_score(train(env, quantile_dqn(), 1500, model=Whole, compiled=True).agent) == 1
    with pytest.raises(ConfigError, match="needs 4 for each of the 5 options"):
        train(env, quantile_dqn(), model=lambda *spaces: Whole(*spaces, atoms=1))


class Toll(Endless):
    """The second action pays 1."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action), *rest


def test_the_cost_critic_compiles_holds_its_limit_and_resumes(tmp_path):
    costs = algorithm(LagrangianPPO, costs=lambda self, batch: batch.actions[..., 0].copy())
    algo = costs(limit=0.3, multiplier_lr=0.5, rollout=32, lr=1e-3, **RAW)
    first = train(lambda: Toll(20), algo, 8000, out=tmp_path, compiled=True)
    paid = []
    run = sounder.resume(
        tmp_path,
        env=lambda: Toll(20),
        algo=algo,
        steps=40_000,
        on_update=lambda update: paid.append(update.batch.rewards.mean()),
        progress=False,
    )
    assert first.metrics[-1]["multiplier"] > 0
    assert np.mean(paid[len(paid) // 4 :]) == pytest.approx(0.3, abs=0.08)
    assert sounder.load(run.agent.save(tmp_path / "agent")).act([0]) in (0, 1)


def second_critic(scheme, found, on="critic"):
    """Return an algorithm whose third head values twice the rewards, and a copy of it in its target network."""

    def loss(self, steps, weight):
        error = steps["twice"] - steps["wanted"]
        steps.log("gap", (steps.target(steps["twice"]) - steps["twice"]).abs())
        return Loss("likelihood")(steps) + weight * error.square()

    def update(self, learner, batch):
        values, following = learner.head(batch, "twice")
        found.append(values.mean())
        batch["wanted"] = 2 * batch.rewards + 0.5 * following
        learner.estimate(batch, 0.9, normalize=True)
        learner.step(batch, self.loss, weight=learner.now(sounder.Linear(1.0, 0.5)))

    return algorithm(
        scheme=scheme,
        heads=lambda self, spaces: Heads().plus(Head("twice", on=on)),
        fields=lambda self, spaces: {"wanted": 1},
        target_network=lambda self: TargetNetwork(every=128),
        loss=loss,
        update=update,
    )(lr=0.05, rollout=8, max_grad_norm=100, gamma=0.5)


@pytest.mark.parametrize(
    ("scheme", "on", "memory"),
    list(zip(SCHEMES, ["own", "critic", "policy", "critic"], [None, None, None, "gru"], strict=True)),
)
def test_a_third_head_a_field_and_a_target_network_work_under_every_scheme(scheme, on, memory):
    found = []
    run = train(lambda: Endless(limit=3), second_critic(scheme, found, on), 8000, model=small(memory=memory))
    assert found[-1] == pytest.approx(2 / (1 - 0.5), abs=0.1)
    assert run.metrics[-1]["gap"] < 0.5


@pytest.mark.slow
def test_workers_that_share_a_batch_compute_the_users_loss():
    algo = dataclasses.replace(second_critic("distributed", []), optimizer="sgd", lr=0.01)
    one, two = (train(Walk, algo, 512, workers=workers).agent for workers in (1, 2))
    np.testing.assert_allclose(weights(two), weights(one), atol=1e-4)


@pytest.mark.parametrize("model", [small(encoder=lambda space: torch.nn.Linear(3, 4)), "network"])
def test_both_engines_train_a_third_head_beside_the_users_module(model, tmp_path):
    model = Both if model == "network" else model
    algo = dataclasses.replace(second_critic("synchronous", []), optimizer="sgd", lr=0.01)
    ours, theirs = (train(Walk, algo, 192, model=model, compiled=flag).agent for flag in (True, False))
    views = [agent._policy.network.graph.layout.views(weights(agent)) for agent in (ours, theirs)]
    torch.testing.assert_close(*views, rtol=0, atol=1e-4)
    assert sounder.load(ours.save(tmp_path / "agent")).act([0, 1, 1]) == ours.act([0, 1, 1])
    assert ours.state_dict().keys() == theirs.module.state_dict().keys()


class Both(torch.nn.Module):
    def __init__(self, observations, actions):
        super().__init__()
        self.policy, self.value = torch.nn.Linear(3, actions.n), torch.nn.Linear(3, 1)

    def forward(self, observation):
        return self.policy(observation), self.value(observation)


def test_a_central_critic_works_beside_the_users_whole_network(tmp_path):
    algo = pinned("ppo", central_critic=True, lr=sounder.Linear(0.02))
    agents = train(Roles, algo, 3000, model=Both, policies=str, compiled=True).agents
    agent = sounder.load(agents["worker-1"].save(tmp_path / "agent"))
    assert [agent.value(0, state=[coin]) for coin in (0, 1)] == pytest.approx([1, 3], abs=0.3)
    assert agent.act(0) == 1


def test_an_agent_starts_an_algorithm_that_has_one_more_head():
    agent = train(Match, "ppo", 512).agent
    started = train(Match, second_critic("synchronous", []), 0, init=agent).agent
    np.testing.assert_array_equal(started.probabilities([0, 1, 1]), agent.probabilities([0, 1, 1]))


def test_groups_have_their_own_rates_and_a_loss_may_reduce_over_the_batch():
    spreads = []

    def loss(self, steps):
        return {name: -steps[name] * steps.advantages.std() for name in ("slow", "fast", "rare")}

    def update(self, learner, batch):
        batch.advantages = np.arange(64).reshape(8, 8) % 3
        spreads.append(batch.advantages.std(ddof=1))
        learner.step(batch, self.loss)

    algo = algorithm(
        heads=lambda self, spaces: Heads().plus(*map(Parameter, ("slow", "fast", "rare"))),
        optimizers=lambda self: {"fast": GroupOptions(lr_scale=3), "rare": GroupOptions(period=2)},
        loss=loss,
        update=update,
    )
    learnt = train(
        Endless, algo(optimizer="sgd", lr=0.1, max_grad_norm=100, rollout=8), 256
    ).agent.state_dict()
    step = 0.1 * spreads[0]
    assert [learnt[name].item() for name in ("slow", "fast", "rare")] == pytest.approx(
        [4 * step, 12 * step, 2 * step]
    )


@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_field_is_replayed_with_its_step(memory, tmp_path):
    def update(self, learner, batch):
        batch["copy"] = np.stack([batch.actions[..., 0], batch.rewards], 2)
        OffPolicy.update(self, learner, batch)

    def loss(self, steps):
        steps.log("mismatch", (steps["copy"][:, 0] - steps.actions[:, 0]).abs())
        steps.log("paid", steps["copy"][:, 1])
        return steps.values.square()

    algo = algorithm(OffPolicy, fields=lambda self, spaces: {"copy": 2}, update=update, loss=loss)(warmup=32)
    train(Toll, algo, 128, model=small(memory=memory), out=tmp_path)
    row = sounder.resume(tmp_path, env=Toll, algo=algo, steps=192, progress=False).metrics[-1]
    assert (row["mismatch"], row["paid"]) == (0, pytest.approx(0.5, abs=0.2))


def test_a_subclass_of_sac_has_its_update_called():
    def update(self, learner, batch):
        batch.rewards += 1
        sounder.SAC.update(self, learner, batch)

    settings = vars(
        pinned("sac", n_step=1, normalize_rewards=False, temperature=1e-6, tune_temperature=False)
    )
    agent = train(
        Match(action_space=Box(-1, 1, (1,))), algorithm(sounder.SAC, update=update)(**settings), 1500
    ).agent
    assert agent.value(Match().observations[0]) == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize(("name", "settings"), [("sac", {"policy_delay": 1}), ("dqn", {})])
def test_an_extra_loss_works_under_replay_on_both_engines(name, settings):
    def extra_loss(context):
        context.log("spread", context.values.std())
        return (context.action_parameters - 3).square().mean()

    algo = pinned(name, optimizer_epsilon=1e-2, updates_per_step=0.1, **settings)
    ours, theirs = (train(Match, algo, 320, extra_loss=extra_loss, compiled=flag) for flag in (True, False))
    np.testing.assert_allclose(weights(ours.agent), weights(theirs.agent), atol=1e-4)
    assert ours.metrics[-1]["spread"] == pytest.approx(theirs.metrics[-1]["spread"], rel=1e-3)
    assert np.abs(weights(ours.agent) - weights(train(Match, algo, 320).agent)).max() > 0.01
    for flag in (True, False):
        with pytest.raises(ConfigError, match="a rollout's advantages, and replayed steps have none"):
            train(Match, algo, 320, extra_loss=lambda context: context.advantages.mean(), compiled=flag)


def stepping(loss, **members):
    return algorithm(update=lambda self, learner, batch: learner.step(batch, loss), **members)(rollout=2)


def forgetful(self, learner, batch):
    weight = learner.state["weight"] = learner.state.get("weight", 0.0) + 1
    learner.step(batch, lambda steps: weight * steps.values)


@pytest.mark.parametrize(
    ("algo", "words"),
    [
        (stepping(lambda steps: 1.0), "must return a tensor"),
        (stepping(lambda steps: steps.action_parameters), "one number for each step"),
        (stepping(lambda steps: {"actor": steps.values}), "no group of parameters 'actor'"),
        (
            stepping(lambda steps: steps["cots"], fields=lambda self, spaces: {"cost": 1}),
            "Did you mean 'cost'",
        ),
        (stepping(lambda steps: steps.target(steps.values)), r"target_network\(\) declares none"),
        (stepping(lambda steps: steps.values - steps.rewarded), "only replayed steps have"),
        (stepping(lambda steps: steps.values - steps.bootstrap(steps.values)), "only replayed steps have"),
        (stepping(lambda steps: steps.critics()[0]), "no critics of actions"),
        (stepping(Loss(), scheme="replay"), "must subclass sounder.learning.OffPolicy"),
        (stepping(Loss(), scheme="hogwild", target_network=lambda self: TargetNetwork(0.1)), "needs every="),
        (stepping(Loss(), heads=lambda self, spaces: Heads(extra=[Head("policy")])), "a name of its own"),
        (stepping(Loss(), heads=lambda self, spaces: Heads(ActionValues(atoms=0))), "atoms must be"),
        (algorithm(update=lambda self, learner, batch: learner.remember(batch))(), "has no replay buffer"),
        (algorithm(OffPolicy, loss=lambda self, steps: Loss()(steps))(warmup=0), "replayed steps have none"),
        (algorithm(update=forgetful)(rollout=1), "pass a number that changes as a keyword"),
    ],
)
def test_a_mistake_is_named(algo, words):
    with pytest.raises(ConfigError, match=words):
        train(Walk, algo, 1000)
