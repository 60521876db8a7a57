"""Algorithms see each agent's own steps as an ordinary trajectory."""

import numpy as np
import pytest
import torch
from toy_envs import MaskedCue, Walk
from toy_games import Ledger, Nim, Roles, Secrets, Shifts, Signal, Solo, Together
from toy_training import pinned, small, train, weights

import sounder

IN_WORKERS = [pytest.param(algo, marks=pytest.mark.slow) for algo in ("dppo", "a3c")]


@pytest.mark.parametrize(
    ("env", "model"),
    [(Walk, {}), (Walk, {"memory": "gru"}), (MaskedCue, {"memory": "lstm", "feedback": True})],
)
@pytest.mark.parametrize("algo", ["ppo", "impala", "a3c"])
def test_a_game_of_one_gives_the_weights_of_its_gymnasium_twin(algo, env, model):
    settings = pinned(algo, optimizer_epsilon=1e-3)
    twin, game = (train(each, settings, 320, model=small(**model)) for each in (env, lambda: Solo(env())))
    np.testing.assert_allclose(weights(game.agents["only"]), weights(twin.agent), atol=2e-5)
    for column in ("steps", "episodes", "return_mean", "length_mean"):
        assert game.metrics[-1][column] == pytest.approx(twin.metrics[-1][column])


def test_n_step_q_bootstraps_from_its_target_network_in_a_game_too():
    algo = pinned("nstep-q", optimizer_epsilon=1e-3, target_interval=10**6)
    twin, game = (train(each, algo, 640) for each in (Walk, lambda: Solo(Walk())))
    np.testing.assert_allclose(weights(game.agents["only"]), weights(twin.agent), atol=2e-5)


def test_a_parameter_server_gives_each_policy_its_own_gradients(monkeypatch):
    algo = pinned("a3c", lr=0.01, normalize_observations=False, normalize_rewards=False)
    shared = train(Signal, algo).agents
    monkeypatch.setattr("sounder._workers.inline.InlinePool.shares_memory", False)
    for name, agent in train(Signal, algo).agents.items():
        np.testing.assert_allclose(weights(agent), weights(shared[name]), atol=1e-6)


def test_an_agent_that_never_joins_changes_nothing():
    alone, haunted = (train(lambda g=ghost: Solo(Walk(), g), steps=320) for ghost in (False, True))
    np.testing.assert_array_equal(weights(haunted.agents["only"]), weights(alone.agents["only"]))
    assert haunted.metrics[-1]["return_mean"] == alone.metrics[-1]["return_mean"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "policies"), [("ppo", None), ("impala", str), ("dqn", None), ("nstep-q", str)]
)
def test_values_with_an_early_leaver_a_late_joiner_and_a_time_limit(algo, policies):
    run = train(
        Shifts,
        pinned(algo, gamma=0.5, rollout=7),
        18_000 if algo in ("impala", "nstep-q") else 6000,
        policies=policies,
    )
    assert [run.agents["early"].value(t) for t in (0, 1)] == pytest.approx([1.5, 1], abs=0.05)
    assert [run.agents["late"].value(t) for t in (1, 2, 3)] == pytest.approx([4, 4, 4], abs=0.05)
    assert (run.metrics[-1]["return_mean"], run.metrics[-1]["length_mean"]) == ((2 + 6) / 2, 4)
    assert run.metrics[-1]["episodes"] == pytest.approx(run.steps / 4, abs=8)


@pytest.mark.parametrize(("algo", "rollout"), [("ppo", 1), ("ppo", 8), ("dqn", 3)])
def test_a_reward_on_the_other_players_turn_goes_to_the_move_before_it(algo, rollout):
    run = train(Ledger, pinned(algo, gamma=0.5, rollout=rollout), 5000)
    found = [run.agents[("first", "second")[t % 2]].value(t) for t in range(4)]
    # The 8 comes before the second player has moved. It counts in its return, and in no value.
    assert found == pytest.approx([(1 + 2) + 0.5 * -3, (1 - 1) + 0.5 * 4, 0 - 3, 4], abs=0.06)
    assert run.metrics[-1]["return_mean"] == (0 + 12) / 2


def test_no_step_is_lost_at_the_edge_of_a_rollout():
    batches = []
    run = train(
        Secrets, pinned("ppo", rollout=2), 600, envs=1, on_update=lambda update: batches.append(update.batch)
    )
    assert sum(batch.valid.sum() for batch in batches) == pytest.approx(run.steps, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "impala", "sac", *IN_WORKERS])
def test_two_policies_with_different_spaces_find_a_language(algo):
    run = train(Signal, algo, 6000, workers=2 if algo in ("dppo", "a3c") else 1)
    result = sounder.evaluate(run.agents, Signal, episodes=20)
    assert (result.mean, result.infos[0], result.by_agent["speaker"].lengths[0]) == (1, {"won": 1}, 2)
    assert {"policy/speaker/value_loss", "policy/listener/return_mean", "info/won"} <= run.metrics[-1].keys()


def test_a_shared_policy_is_told_which_agent_it_is(tmp_path):
    run = train(Roles, steps=1500, out=tmp_path / "run")
    alone = sounder.load(run.agents["worker-2"].save(tmp_path / "agent"))
    for agents in (run.agents, sounder.load(tmp_path / "run"), run.agents | {"worker-2": alone}):
        assert [agent.act(0) for agent in agents.values()] == [0, 1, 2]
    assert (
        sounder.evaluate(alone, Roles, episodes=9).returns
        == sounder.evaluate(run.agents, Roles, episodes=9).returns
    )


def test_agents_that_share_a_policy_do_not_share_its_memory():
    run = train(Secrets, pinned("ppo", rollout=7), 12_000, model=small(memory="lstm"))
    assert sounder.evaluate(run.agents, Secrets, episodes=30).mean == 1
    assert max(row["first_ratio_error"] for row in run.metrics) < 1e-4


@pytest.mark.parametrize("with_state", [True, False], ids=["state", "all observations"])
def test_a_central_critic_sees_what_the_agents_act_without(with_state):
    run = train(lambda: Roles(with_state), pinned("ppo", central_critic=True), 3000)
    agent = run.agents["worker-1"]
    states = ([coin] if with_state else [0, 0, 1 + coin] for coin in (0, 1))
    assert [agent.value(0, state=state) for state in states] == pytest.approx([1, 3], abs=0.1)
    assert agent.act(0) == 1
    with pytest.raises(sounder.ConfigError, match="has a central critic"):
        agent.value(0)


def test_an_own_encoder_or_network_compiles_for_each_policy():
    class Network(torch.nn.Module):
        def __init__(self, observations, actions):
            super().__init__()
            self.policy, self.value = (
                torch.nn.Linear(2, 2 if actions.shape == () else 1),
                torch.nn.Linear(2, 1),
            )

        def forward(self, observation):
            return self.policy(observation), self.value(observation)

    agents = train(Signal, pinned("ppo", lr=0.05), 3000, model=Network, compiled=True).agents
    assert sounder.evaluate(agents, Signal).mean == 1
    model = small(encoder=lambda space: torch.nn.Linear(3, 4))
    agents = train(Roles, pinned("ppo", central_critic=True), 1500, model=model, compiled=True).agents
    assert [agent.act(0) for agent in agents.values()] == [0, 1, 2]


def perfect(observation):
    return (observation["pile"] - 1) % 4 % 3


@pytest.mark.slow
def test_fixed_players_are_played_against_and_not_learnt_from():
    run = train(Nim, steps=12_000, policies={"second": perfect})
    assert list(run.agents) == ["first"]
    assert run.metrics[-1]["return_mean"] > 0.8  # The mean of the agents that learn.
    result = sounder.evaluate(run.agents | {"second": perfect}, Nim, episodes=20)
    assert (result.mean, result.by_agent["first"].mean, result.by_agent["second"].mean) == (0, 1, -1)
    beaten = train(Nim, steps=2000, policies={"first": run.agents["first"]}, eval_every=1000)
    assert beaten.metrics[-1]["eval_return"] == -beaten.metrics[-1]["eval_return/first"] != 0


@pytest.mark.slow
def test_the_result_does_not_depend_on_the_workers():
    one, two = (
        train(Nim, steps=600, workers=workers, self_play=sounder.SelfPlay(every=200)) for workers in (1, 2)
    )
    np.testing.assert_allclose(weights(one.agent), weights(two.agent), atol=1e-5)


class Flaky(Roles):
    def step(self, actions):
        if self.rng.random() < 0.02:
            raise RuntimeError("the simulator fell over")
        return super().step(actions)


def test_a_game_that_raises_is_named_or_replaced():
    with pytest.raises(
        sounder.EnvError, match=r"(?s)Environment \d of Flaky \(worker 0, step \d+\).*fell over"
    ):
        train(Flaky)
    run = train(Flaky, steps=2000, on_env_error="restart")
    assert run.metrics[-1]["env_restarts"] > 20
    assert [agent.act(0) for agent in run.agents.values()] == [0, 1, 2]
    assert run.agents["worker-0"].value(0) == pytest.approx(1 + 2 * 0.5, abs=0.15)


def changed(**parts):
    """`Shifts`, with some parts of its second step replaced."""

    class Changed(Shifts):
        def step(self, actions):
            result = dict(
                zip(("seen", "rewards", "ended", "cut", "infos"), super().step(actions), strict=True)
            )
            self.agents = parts.get("agents", self.agents) if self.t == 2 else self.agents
            return tuple((result | {k: v for k, v in parts.items() if self.t == 2 and k in result}).values())

    return Changed


class Lingers(Ledger):
    def _was_dead_step(self, action): ...


class Nameless(Together):
    def __init__(self): ...


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (changed(rewards={"late": np.nan}), {}, "the reward of 'late' is nan"),
        (changed(rewards=[1, 2]), {}, "a dict by agent"),
        (changed(seen={"early": 2, "late": 9}), {}, "for 'late', observation is .9., which is outside"),
        (changed(seen={}), {}, "'late' is in `agents`, but has no observation"),
        (changed(agents=["stranger"]), {}, "'stranger' is not among possible_agents"),
        (Lingers, {}, "_was_dead_step"),
        (Nameless, {}, "possible_agents"),
        (Signal, {"policies": {"speeker": "random"}}, "Did you mean 'speaker'"),
        (Signal, {"policies": lambda agent: "both"}, "'both' of 'speaker' cannot play 'listener' too"),
        (Signal, {"policies": lambda agent: "random"}, "nothing to train"),
        (Signal, {"policies": {"speaker": 0.5}}, "must be a name"),
        (Nim, {"policies": {"first": "random"}, "self_play": True}, "at least two agents"),
        (Nim, {"algo": pinned("dqn", central_critic=True)}, "needs a built-in critic"),
        (Walk, {"self_play": True}, "self_play is for a game"),
        (Walk, {"algo": pinned("ppo", central_critic=True)}, "central_critic is for a game"),
        (Nim, {"eval_env": Walk}, "several agents, and the other has one"),
    ],
)
def test_what_is_wrong_is_named(env, settings, words):
    with pytest.raises(sounder.SounderError, match=words):
        train(env, **settings)


def test_an_agent_that_is_dropped_without_a_flag_is_terminated():
    plain, silent = (train(env, steps=300) for env in (Shifts, changed(ended={})))
    np.testing.assert_array_equal(weights(silent.agent), weights(plain.agent))
