"""What the default critics of SAC and TD3 add to the papers': histograms, a bold start and sparse first layers."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from toy_envs import Endless
from toy_training import small, train

import sounder

NUMBER = Box(-1, 1, (1,))
HERE = np.zeros(1, np.float32)
QUICK = {"warmup": 64, "updates_per_step": 0.5, "minibatch": 64, "lr": sounder.Linear(1e-2)}


class Lottery(Endless):
    """One step, which pays each of the `prizes` in turn, whatever is done."""

    action_space = NUMBER

    def __init__(self, prizes=(1.0,)):
        self.prizes, self.draws = prizes, 0

    def step(self, action):
        self.draws += 1
        return HERE, self.prizes[self.draws % len(self.prizes)], True, False, {}


def outputs_of_a_critic(agent):
    return len(agent.state_dict()["critic.q.0.value.bias"])


@pytest.mark.parametrize(
    ("prizes", "tolerance"),
    [((0.07,), 0.002), ((-13.0,), 0.05), ((0.0, 0.0, 0.0, 12.0), 0.25), ((-1.0, 79.0), 1.5), ((-60.0,), 0.2)],
)
def test_a_histogram_learns_the_mean_of_targets_that_are_skewed_or_beyond_its_bins(prizes, tolerance):
    start = train(Lottery, sounder.TD3(), 0).agent
    settings = sounder.TD3(**QUICK | {"lr": sounder.Linear(3e-2)}, normalize_rewards=False)
    agent = train(lambda: Lottery(prizes), settings, 4000, init=start).agent
    assert outputs_of_a_critic(agent) == 32
    assert agent.value(HERE) == pytest.approx(np.mean(prizes), abs=tolerance)


@pytest.mark.parametrize(
    "settings", [{"gamma": 0.9}, {"normalize_rewards": False}, {"normalize_critics": False}]
)
def test_critics_whose_values_may_be_large_give_plain_numbers(settings):
    assert outputs_of_a_critic(train(Lottery, sounder.SAC(**settings), 0).agent) == 1


@pytest.mark.parametrize("start", [lambda agent: agent, sounder.Partial])
@pytest.mark.parametrize(("before", "after"), [({}, {"gamma": 0.9}), ({"gamma": 0.9}, {})])
def test_an_agent_keeps_its_kind_of_critic_and_its_values(before, after, start):
    old = train(Lottery, sounder.SAC(**QUICK, **before), 256).agent
    new = train(Lottery, sounder.SAC(**after), 0, init=start(old)).agent
    assert outputs_of_a_critic(new) == outputs_of_a_critic(old)
    assert new.value(HERE) == pytest.approx(old.value(HERE), abs=1e-5)


def test_histograms_stay_centred_under_a_new_discount():
    old = train(lambda: Ledge(fall=-1), sounder.SAC(**QUICK), 512).agent
    run = train(lambda: Ledge(fall=-1), sounder.SAC(**QUICK, gamma=0.5), 512, init=old)
    assert run.agent._policy.value_offset == pytest.approx(2)


def test_an_agent_with_histograms_can_gain_a_discrete_action():
    class Named(Lottery):
        def __init__(self, **more):
            super().__init__()
            self.action_space = Dict(number=NUMBER, **more)

    old = train(Named, sounder.SAC(**QUICK), 256).agent
    new = train(lambda: Named(choice=Discrete(32)), sounder.SAC(), 0, init=sounder.Partial(old)).agent
    assert new.act(HERE)["number"] == pytest.approx(old.act(HERE)["number"])
    assert not new.state_dict()["critic.q.0.value.bias"].any()


class Ledge(Endless):
    """Every step pays 1. Episodes are cut after four, until one terminates at the step `fall`."""

    def __init__(self, fall, actions=6):
        self.fall, self.steps, self.action_space = fall, 0, Box(-1, 1, (actions,))

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        return HERE, 1.0, self.steps == self.fall, self.t == 4, {}


class Watched(sounder.SAC):
    def loss(self, steps):
        steps.log("cautious", self.cautious([0 * steps.values + 2, 0 * steps.values + 10]))
        steps.log("rewards", steps.bootstrap(0 * steps.values))
        return super().loss(steps)


def watched(**settings):
    return Watched(warmup=0, gamma=1, normalize_rewards=False, updates_per_step=0.1, **settings)


@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_bold_start_ends_for_good_at_the_first_termination(memory, tmp_path):
    env, options = lambda: Ledge(fall=100), {"envs": 4, "model": small(memory=memory), "out": tmp_path}
    row = train(env, watched(), 320, **options).metrics[-1]
    assert (row["cautious"], row["rewards"]) == pytest.approx((4, 1))
    again = {"algo": watched(), "progress": False}
    sounder.resume(tmp_path, env=env, steps=800, **again)
    row = sounder.resume(tmp_path, env=env, steps=960, **again).metrics[-1]
    assert (row["cautious"], row["rewards"]) == pytest.approx((2, 1.75), abs=0.06)


@pytest.mark.parametrize("settings", [{"n_step": 2}, {"pessimism": 1}, {"bold_start": False}])
def test_settings_that_the_user_chose_hold_from_the_start(settings):
    row = train(lambda: Ledge(fall=-1), watched(**settings), 320).metrics[-1]
    assert (row["cautious"], row["rewards"]) == pytest.approx((2, 1.75), abs=0.06)


@pytest.mark.parametrize(
    ("actions", "fall", "pessimism"), [(1, -1, 0.5), (1, 1, 0.5), (4, -1, 0.5), (4, 1, 2 / 3), (17, 1, 1)]
)
def test_pessimism_grows_with_the_number_of_actions(actions, fall, pessimism):
    row = train(lambda: Ledge(fall, actions), watched(), 320).metrics[-1]
    assert row["cautious"] == pytest.approx(6 - 4 * pessimism)


def test_settings_given_on_resuming_end_a_bold_start(tmp_path):
    train(env := lambda: Ledge(fall=-1), watched(), 64, out=tmp_path)
    run = sounder.resume(tmp_path, env=env, algo=watched(), steps=384, pessimism=1, progress=False)
    assert run.metrics[-1]["cautious"] == pytest.approx(2)


def test_a_target_cannot_be_made_longer_than_its_setting():
    class Greedy(sounder.DQN):
        def update(self, learner, batch):
            learner.n_step = 4
            super().update(learner, batch)

    with pytest.raises(sounder.ConfigError, match="from 1 to the setting's 3"):
        train(Endless, Greedy(warmup=0))


class Haystack(Endless):
    """One step, which pays the action times the first of many inputs. The others are always zero."""

    action_space = NUMBER

    def __init__(self, inputs):
        self.observation_space = Box(-1, 1, (inputs,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = np.zeros(self.observation_space.shape, np.float32)
        self.seen[0] = self.np_random.uniform(-1, 1)
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action[0] * self.seen[0]), True, False, {}


def test_sparsity_clears_inputs_that_never_vary_and_keeps_the_one_that_matters():
    def sizes(**settings):
        algo = sounder.SAC(**QUICK | {"lr": 0.02}, **settings)
        weights = train(lambda: Haystack(100), algo, 4000).agent.state_dict()
        return [weights[f"{name}.hidden.0.weight"].norm(dim=0) for name in ("actor", "critic.q.1")]

    for sparse, dense in zip(sizes(sparsity=0.05), sizes(sparsity=0), strict=True):
        assert sparse[0] > 0.1
        assert not sparse[1:100].any()
        assert dense.all()


def test_sparsity_leaves_a_layer_of_few_inputs_alone():
    first, second = (
        train(lambda: Haystack(20), sounder.SAC(**QUICK, sparsity=x), 128).agent.state_dict() for x in (0, 1)
    )
    assert all(first[name].equal(second[name]) for name in first)
