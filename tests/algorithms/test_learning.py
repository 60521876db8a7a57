"""Every algorithm finds the known answer of a small task. What they share is tested under one of each kind."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from toy_envs import Cue, Endless, MaskedCue, Match
from toy_training import ONE_OF_EACH_SCHEME, POLICY_GRADIENT, pinned, small, train, weights

import sounder
from sounder.tasks import CartPole

SPACES = {
    "offset": (Discrete(4, start=2), Discrete(3, start=-1)),
    "shaped": (MultiDiscrete([[2, 3], [3, 2]]), MultiDiscrete([[2], [3]], np.int32, start=[[1], [-1]])),
    "binary": (MultiBinary([2, 3]), MultiBinary([1, 2])),
    "nested": (
        Dict(a=Tuple([Discrete(2), Box(0, 9, (2,), np.int64)]), b=Box(-1, 1, ())),
        Tuple([Discrete(2), Dict(c=Discrete(2))]),
    ),
    "lopsided": (
        Box(-np.inf, np.inf, (2,), np.float64),
        Box(np.array([-1, 100]), np.array([0, 300]), dtype="d"),
    ),
    "mixed": (Box(0, np.inf, (2,)), Dict(choice=Discrete(2), number=Box(0, np.inf, ()))),
}
CONTINUOUS = ("lopsided", "mixed")
ESTIMATORS = ["ppo", "impala", "nstep-q"]
"""Their returns come from GAE, from V-trace, and from a target network."""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "kind"),
    [("ppo", kind) for kind in SPACES]
    + [("nstep-q", kind) for kind in SPACES if kind not in CONTINUOUS]
    + [(algo, "mixed") for algo in POLICY_GRADIENT if algo != "ppo"],
)
def test_the_right_action_is_learnt(algo, kind):
    env = Match(*SPACES[kind])
    run = train(env, algo, 5000 if kind in CONTINUOUS else 2000)
    assert env.worst_score(run.agent) > 0.85


@pytest.mark.slow
def test_default_ppo_keeps_cartpole_once_it_has_it():
    """A run that loses it for a while ends with 300 to 400 over its last 100 episodes."""
    runs = [sounder.train(CartPole, steps=60_000, seed=seed, workers=1, progress=False) for seed in range(8)]
    assert np.mean([run.metrics[-1]["return_mean"] for run in runs]) > 485


def test_the_autograd_path_learns():
    assert Match().worst_score(train(Match, "ppo", 1500, compiled=False).agent) == 1


@pytest.mark.parametrize("algo", ESTIMATORS)
def test_a_time_limit_is_not_the_end_of_the_world(algo):
    agent = train(lambda: Endless(limit=5), algo, 12_000).agent
    assert agent.value(np.zeros(1)) == pytest.approx(1 / (1 - 0.9), abs=0.5)


@pytest.mark.parametrize("rollout", [4, 7])
@pytest.mark.parametrize("algo", ESTIMATORS)
def test_a_reward_on_the_last_step_is_learnt_and_does_not_leak(algo, rollout):
    def env():
        return Cue(length=4, visible=True)

    agent = train(env, pinned(algo, rollout=rollout), 5000).agent
    assert sounder.evaluate(agent, env, episodes=20).mean == 1
    assert agent.value([1, 1]) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("algo", [*ONE_OF_EACH_SCHEME, "nstep-q", "trpo"])
def test_a_cue_is_recalled_with_memory_across_rollout_edges(algo):
    # Episodes of 5 straddle rollouts of 8.
    agent = train(lambda: Cue(length=5), algo, 8000, model=small(memory="lstm")).agent
    assert sounder.evaluate(agent, lambda: Cue(length=5), episodes=40).mean == 1


def test_a_cue_is_not_recalled_without_memory():
    assert sounder.evaluate(train(Cue, "ppo", 12_000).agent, Cue, episodes=200).mean == pytest.approx(
        0.5, abs=0.12
    )


def test_a_two_layer_gru_recalls_a_cue():
    agent = train(Cue, "a2c", 5000, model=small(memory="gru", memory_layers=2), envs=16).agent
    assert sounder.evaluate(agent, Cue, episodes=40).mean == 1


@pytest.mark.parametrize("algo", ["ppo", "impala", "trpo"])
def test_memory_masks_and_mixed_actions_combine(algo):
    agent = train(MaskedCue, algo, 5000, model=small(memory="lstm", feedback=True)).agent
    assert sounder.evaluate(agent, MaskedCue, episodes=20).mean == 1


@pytest.mark.parametrize("algo", ["ppo", "nstep-q"])
def test_observations_offset_by_a_thousand_train_and_reload(algo, tmp_path):
    def env():
        return Cue(length=2, visible=True, offset=1000.0)

    run = train(env, algo, 8000)
    loaded = sounder.load(run.agent.save(tmp_path / "agent.safetensors"))
    assert sounder.evaluate(loaded, env, episodes=20).mean == 1
    assert loaded.value([1001, 1000]) == run.agent.value([1001, 1000]) == pytest.approx(0.9, abs=0.2)


class Crowded(Endless):
    """Thousands of actions, of which one is legal."""

    action_space = Discrete(3000)

    def action_masks(self):
        return np.arange(3000) == 1234


@pytest.mark.parametrize("algo", [*ONE_OF_EACH_SCHEME, "nstep-q", "trpo"])
@pytest.mark.parametrize(
    ("env", "envs", "rollout"),
    [
        (Endless, 1, 1),
        (lambda: Endless(3, reward=0.0), 2, 4),
        (lambda: Endless(1, 1e6), 2, 4),
        (Crowded, 2, 4),
    ],
    ids=["one sample", "no reward", "constant reward", "one legal action"],
)
def test_degenerate_batches_stay_finite(algo, env, envs, rollout):
    run = train(env, pinned(algo, rollout=rollout), 6 * envs * rollout, envs=envs)
    assert np.isfinite(weights(run.agent)).all()
    assert run.metrics[-1]["skipped_updates"] == 0
    assert run.metrics[-1]["value_loss"] is not None
