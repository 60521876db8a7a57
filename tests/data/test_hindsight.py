import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Bits, Cue
from toy_training import pinned, small, train

import sounder
from sounder._data.hindsight import Hindsight


class OneAtATime(Bits):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0 if np.array_equal(achieved_goal, desired_goal) else -1


class Endures(Bits):
    """Meeting the goal does not end an episode, and setting the first two bits does."""

    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, bool(self.bits[:2].all() and reward), truncated, info


class SaysWhen(Bits):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)


class Stub(Bits):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


class Toll(Bits):
    """The first bit costs 30 more to flip while the others are set, which about one step in 50 does."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - info.get("toll", 0)

    def step(self, action):
        toll = 30.0 * (action == 0 and self.bits.all())
        observation, reward, *ends, info = super().step(action)
        return observation, reward - toll, *ends, info | {"toll": toll}


@pytest.mark.parametrize("kind", [Bits, OneAtATime, Endures, SaysWhen, Stub, Toll])
def test_every_relabelled_step_is_one_that_the_environment_could_have_given(kind, monkeypatch):
    relabel, checked, changed, paid = Hindsight.relabel, [], [], []

    def compared(self, replay, rng, drawn, seen):
        old = seen["features"].copy()
        relabel(self, replay, rng, drawn, seen)
        (bits, _, first_goal), (_, achieved, goal) = seen["features"].reshape(2, -1, 3, 4).swapaxes(1, 2)
        met = (achieved == goal).all(1)
        assert (first_goal == goal).all()
        tolls = 30 * (kind is Toll) * (bits.all(1) & (achieved[:, 0] == 0))
        assert drawn.rewards[0].tolist() == (met - 1.0 - tolls).tolist()
        paid.append(tolls.any())
        ended = replay["terminated", drawn.path[1]] if kind is Endures else met
        checked.append(drawn.terminated[0].tolist() == ended.tolist())
        for position, new, before in zip(drawn.path[1], goal.tolist(), old[0, :, 8:].tolist(), strict=True):
            later = [position]
            while replay["kind", after := replay.following[later[-1] % replay.capacity]] == 2 and after >= 0:
                later.append(after)
            assert new in [before, *replay["piece 0", np.array(later)][:, 0, :4].tolist()]
            changed.append(new != before)

    monkeypatch.setattr(Hindsight, "relabel", compared)
    train(
        lambda: kind(4), pinned("dqn", hindsight=True, n_step=1, replay_size=200, updates_per_step=0.05), 1000
    )
    assert len(checked) > 10
    assert all(checked)
    assert any(paid) == (kind is Toll)
    assert 0.5 < np.mean(changed) < 0.8


@pytest.mark.parametrize(("length", "horizon"), [(8, 50), (60, 60)])
def test_it_looks_one_episode_ahead(length, horizon):
    run = train(
        lambda: Bits(length), sounder.DQN(hindsight=True), 600, envs=2, eval_every=300, eval_episodes=1
    )
    assert run.metrics[-1]["gamma"] == pytest.approx(1 - 1 / horizon)


@pytest.mark.slow
def test_it_solves_what_plain_replay_does_not():
    def success(hindsight):
        algo = pinned("dqn", hindsight=hindsight, n_step=1, replay_size=10_000, updates_per_step=0.5)
        agent = train(lambda: Bits(10), algo, 10_000, model=small(hidden=(96,), activation="relu")).agent
        return np.mean(
            [info["is_success"] for info in sounder.evaluate(agent, lambda: Bits(10), episodes=50).infos]
        )

    assert success(True) > 0.9
    assert success(False) < 0.3


def test_a_rare_bonus_for_the_goal_that_compute_reward_lacks_is_refused():
    def make():
        return gym.wrappers.TransformReward(Bits(), lambda reward: reward or 5.0)

    with pytest.raises(sounder.ConfigError, match=r"that is -?0, and step gave 5"):
        train(make, pinned("dqn", hindsight=True, replay_size=5000), 5000)


class NeedsInfo(Bits):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["distance"]


class NoRule(gym.Env):
    observation_space, action_space = Bits().observation_space, Bits().action_space
    size, step, observe = 8, Bits.step, Bits.observe

    def reset(self, *, seed=None, options=None):
        self.t, (self.bits, self.goal) = 0, np.eye(2, 8, dtype=np.int8)
        return self.observe(), {}


@pytest.mark.parametrize(
    ("env", "model", "words"),
    [
        (Cue, {}, "needs a Dict observation with 'achieved_goal' and 'desired_goal'"),
        (NoRule, {}, "needs compute_reward"),
        (NeedsInfo, {}, "keeps no info"),
        (lambda: gym.wrappers.TransformReward(Bits(), lambda r: 2 * r), {}, "that is -1, and step gave -2"),
        (Bits, {"memory": "gru"}, "memory was formed under the old one"),
        (Bits, {"feedback": True}, "shows the network the old ones"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_cause(env, model, words):
    with pytest.raises(sounder.SounderError, match=words):
        train(env, pinned("dqn", hindsight=True), model=small(**model))
