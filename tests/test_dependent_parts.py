"""Actions whose parts depend on each other. The environments raise at any action that they do not allow."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from toy_exports import numpy_policy
from toy_parts import Assign, Differ, Dispatch, Rising, Sides
from toy_training import POLICY_GRADIENT, small, train

import sounder
from sounder.errors import ConfigError, EnvError

DQN = sounder.DQN(
    warmup=64, gamma=0.5, n_step=1, minibatch=32, normalize_rewards=False, tau=0.1, lr=sounder.Linear(5e-3)
)


def opened(kind=Assign, **settings):
    env = kind(**settings)
    return env, *env.reset(seed=0)


def choices(agent):
    env, found = Assign(), []
    for env.day in range(2):
        found.append(agent.act(env.day, mask=env.next_action_mask))
    return tuple(found)


def ratio_error(run):
    return max(row["first_ratio_error"] for row in run.metrics if "first_ratio_error" in row)


def last_legal(observation, mask):
    job = np.flatnonzero(mask(()))[-1] - 1
    return {"job": job, "machine": np.flatnonzero(mask((job,)))[-1] + 1}


@pytest.fixture(scope="module")
def agent():
    return train(Assign, "ppo", 2048).agent


def test_the_best_legal_pair_is_learnt(agent, tmp_path):
    assert choices(agent) == choices(sounder.load(agent.save(tmp_path / "agent"))) == Assign.BEST
    assert sounder.evaluate(agent, Assign, episodes=2).mean == pytest.approx(1.4)


@pytest.mark.parametrize("name", POLICY_GRADIENT)
def test_every_policy_gradient_algorithm_obeys_both_masks(name):
    run = train(gym.wrappers.RecordEpisodeStatistics(Rising()), name, 128, model=small(memory="gru"))
    assert name in ("a3c", "impala", "appo") or ratio_error(run) < 1e-4


def test_action_values_are_those_of_the_best_legal_completion():
    """The best job is the worst on average, and one that is forbidden on the second day would pay more there."""
    agent, env = train(Assign, DQN, 2000, envs=4).agent, Assign()
    assert choices(agent) == Assign.BEST
    for env.day, value in enumerate([1 + 0.5 * 0.4, 0.4]):
        assert agent.value(env.day, mask=env.next_action_mask) == pytest.approx(value, abs=0.05)
    train(Assign, "nstep-q", 64)


def test_log_probabilities_are_those_of_whole_actions():
    agent, (env, day, _) = train(Assign, "a2c", 256).agent, opened()
    pairs = itertools.product(range(-1, 2), range(1, 5))
    logs = [agent.log_prob(day, {"job": j, "machine": m}, mask=env.next_action_mask) for j, m in pairs]
    chances = np.exp(logs).reshape(3, 4)
    np.testing.assert_array_equal(chances > 0, Assign.ALLOWED[0])
    shown = agent.probabilities(day, mask=env.next_action_mask)
    best = chances[shown["job"].argmax()]
    np.testing.assert_allclose(shown["job"], chances.sum(1), atol=1e-6)
    np.testing.assert_allclose(shown["machine"], best / best.sum(), atol=1e-6)


def test_an_agent_asks_for_every_mask_that_it_was_trained_with(agent):
    with pytest.raises(ConfigError, match=r"Pass mask=env\.next_action_mask"):
        agent.act(0, mask=np.ones(7))
    both, (env, seen, info) = train(Rising, "a2c", 64).agent, opened(Rising)
    with pytest.raises(ConfigError, match=r"mask=\(info\['action_mask'\], env\.next_action_mask\)"):
        both.act(seen, mask=env.next_action_mask)
    env.step(both.act(seen, mask=(info["action_mask"], env.next_action_mask), deterministic=False))
    sounder.evaluate(lambda seen, mask: both.act(seen, mask=mask), Rising, episodes=2)


def test_a_batch_has_a_function_for_each_observation(agent):
    envs = Assign(), Assign()
    envs[0].day, envs[1].day = 0, 1
    actions, _ = agent.act_batch(np.arange(2), mask=[env.next_action_mask for env in envs])
    assert (actions["job"].tolist(), actions["machine"].tolist()) == ([0, 1], [1, 2])
    with pytest.raises(ConfigError, match="a function for each of the 2"):
        agent.act_batch(np.arange(2), mask=envs[0].next_action_mask)


class Unsorted(Assign):
    action_space = spaces.Dict({"task": spaces.Discrete(3), "machine": spaces.Discrete(4)})


class DeadEnd(Assign):
    def next_action_mask(self, chosen):
        return [0, 0, 0, 0] if chosen else None


class Indices(Assign):
    def next_action_mask(self, chosen):
        return [0, 1, 2]


class Raises(Assign):
    def next_action_mask(self, chosen):
        return 1 / 0 if chosen and self.np_random.random() < 0.05 else super().next_action_mask(chosen)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Unsorted, r"has 4 options.*action\['machine'\], then action\['task'\].*sorts the keys"),
        (DeadEnd, r"next_action_mask\(\(-?\d,\)\) allows no option of action\['machine'\]\. Forbid"),
        (Indices, r"gave \[0, 1, 2\].*marked 1 if it is legal"),
        (Raises, r"(?s)toy_parts|test_dependent_parts.*ZeroDivisionError"),
    ],
)
def test_a_fault_in_a_mask_is_named(env, message):
    with pytest.raises(EnvError, match=message):
        train(env)


def test_an_environment_whose_mask_raises_can_be_replaced():
    assert train(Raises, on_env_error="restart").steps >= 256


def test_check_shows_the_order_and_finds_a_dead_end():
    report = sounder.check(Rising, seconds=0.05, show=False)
    assert report.ok
    assert "action[1][0], then action[1][1], then action[1][2], then the continuous parts" in str(report)
    assert "allows no option" in str(sounder.check(DeadEnd, show=False).errors)


def test_a_teacher_meets_the_masks_of_its_own_choices(agent):
    settings = {"steps": 600, "progress": False, "model": small(), "updates_per_step": 0.25, "lr": 1e-2}
    taught = ({"job": 1, "machine": 3},) * 2
    assert choices(sounder.imitate(Assign, last_legal, **settings).agent) == taught
    assert choices(sounder.imitate(Assign, agent, **settings).agent) == Assign.BEST
    with pytest.raises(ConfigError, match="mask forbids"):
        sounder.imitate(Assign, lambda day: {"job": 1, "machine": 4}, **settings)


def test_a_log_keeps_the_masks_along_its_actions(tmp_path):
    sounder.record(last_legal, Assign, steps=50).save(tmp_path / "log")
    data = sounder.Dataset(tmp_path / "log")
    clone = sounder.train(data, sounder.BC(lr=1e-2), steps=100, progress=False, model=small()).agent
    assert sounder.evaluate(clone, Assign, episodes=1).mean == pytest.approx(0.4)
    with pytest.raises(ConfigError, match="Use evaluate"):
        sounder.estimate(clone, data)


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_the_members_of_a_vector_are_asked(mode):
    vector = sounder.Vectorized(lambda n: gym.vector.SyncVectorEnv([Assign] * n, autoreset_mode=mode))
    sounder.evaluate(train(vector).agent, vector, episodes=3, deterministic=False)


def test_what_cannot_obey_is_refused():
    class Whole(gym.vector.SyncVectorEnv):
        next_action_mask = print

    with pytest.raises(ConfigError, match="asked its own next_action_mask"):
        train(sounder.Vectorized(lambda n: Whole([Assign] * n)))
    with pytest.raises(ConfigError, match="only along the one that was taken"):
        train(Rising, sounder.SAC())


@pytest.mark.parametrize(
    ("game", "options"), [(Differ, {"self_play": sounder.SelfPlay(every=64)}), (Sides, {})]
)
def test_games(game, options):
    run = train(game, "ppo", 512, **options)
    assert ratio_error(run) < 1e-4
    sounder.evaluate("random", game, episodes=4)


class Countdown(sounder.CompiledEnv):
    observation_space, action_space = spaces.Discrete(4), spaces.MultiDiscrete([2, 2])
    left: int

    def start(self, rng):
        self.left = 3

    def observe(self, out):
        out[0] = self.left

    def next_action_mask(self, chosen):
        return np.arange(2) != chosen[0] if chosen else None

    def advance(self, action, rng):
        self.left -= 1
        return float(action[0] != action[1]), self.left == 0


class Duel(sounder.CompiledGame):
    players, left = 2, 0
    observation_space, action_space = Countdown.observation_space, Countdown.action_space
    start, next_action_mask = Countdown.start, Countdown.next_action_mask

    def turn(self):
        return self.left % 2

    def observe(self, player, out):
        out[0] = self.left

    def advance(self, action, rewards, rng):
        self.left -= 1
        rewards[:] = action[0] != action[1]
        return self.left == 0


@pytest.mark.parametrize("env", [Countdown, Duel])
def test_a_compiled_environment_with_the_method_runs_as_python(env):
    with pytest.warns(UserWarning, match="it has `next_action_mask`"):
        assert set(sounder.evaluate("random", env, episodes=4).returns) == {3}


def test_a_simulation_gives_its_function():
    def shift(decide, rng):
        first, second = decide(0, mask=lambda chosen: np.arange(2) != chosen[0] if chosen else None)
        decide(1)
        return float(first != second)

    env = sounder.Simulation(shift, spaces.Discrete(2), spaces.MultiDiscrete([2, 2]))
    agent = train(env, "a2c", 64).agent
    assert sounder.evaluate(agent, env, episodes=8, deterministic=False).mean == 1
    assert agent.act(1) in agent.action_space


class Whole(nn.Linear):
    def __init__(self, observed, acted):
        super().__init__(1, 20)

    def forward(self, x):
        return super().forward(x).split([19, 1], 1)


@pytest.mark.parametrize("compiled", [True, False])
def test_a_whole_network_of_the_users_gains_the_dependence(compiled):
    agent = (run := train(Rising, model=Whole, compiled=compiled)).agent
    assert ratio_error(run) < 1e-4
    after = [lambda chosen, k=k: None if chosen else np.arange(6) == k for k in range(2)]
    means = [agent.probabilities(np.ones(1), mask=(np.ones(18), each))[0][0] for each in after]
    assert means[0] != means[1]


def carried(agent, env):
    return train(env, steps=0, init=sounder.Partial(agent)).agent


class Free(Assign):
    next_action_mask, ALLOWED = None, np.ones((2, 3, 4), bool)


def test_an_agent_goes_on_where_masks_have_been_added(agent):
    old = train(Free).agent
    with pytest.raises(ConfigError, match="trained without next_action_mask"):
        sounder.evaluate(old, Assign)
    with pytest.raises(ConfigError, match="trained with next_action_mask"):
        sounder.evaluate(agent, Free)
    for name, chances in carried(old, Assign).probabilities(0, mask=lambda chosen: None).items():
        np.testing.assert_allclose(chances, old.probabilities(0)[name], atol=1e-5)


class Wider(Assign):
    next_action_mask = staticmethod(lambda chosen: None)

    action_space = spaces.Dict(
        day=spaces.Discrete(2), job=spaces.Discrete(4, start=-2), machine=spaces.Discrete(4, start=1)
    )


def test_what_depends_on_a_choice_follows_it_to_its_new_place():
    old = train(Assign, "a2c", 2048).agent
    new = carried(old, Wider)
    new._policy.network.graph.layout.views(new._policy.weights)["actor.parts.choice0.weight"][:] = 0
    for job in range(3):
        before = old.probabilities(0, mask=lambda x, job=job: None if x else np.arange(3) == job)
        after = new.probabilities(0, mask=lambda x, job=job: np.arange(4) == job + 1 if len(x) == 1 else None)
        np.testing.assert_allclose(after["machine"], before["machine"], atol=1e-5)


def best_fit(seen, mask):
    pairs = [(job, machine) for job in np.flatnonzero(mask(())) for machine in np.flatnonzero(mask((job,)))]
    return max(pairs, key=lambda pair: seen["jobs"][pair[0]].sum() - seen["machines"][pair[1], 0])


def test_a_later_pick_sees_the_item_that_was_picked():
    """Without masks, only that shows which machine suits the job."""
    free, model = lambda: Dispatch(3, masked=False), small(item_size=16, item_layers=1, attention_heads=0)
    run = train(free, "ppo", 6000, model=model)
    assert ratio_error(run) < 1e-4
    machines = np.float32([[0.1], [0.9]])
    seen = {"jobs": np.float32([[0.9, 0.5], [0.1, 0.5]]), "machines": machines}
    assert [run.agent.act(seen, mask=(np.arange(2) == job, None))[1] for job in range(2)] == [1, 0]


class Growing(Dispatch):
    episodes = 0

    def reset(self, **settings):
        self.episodes += 1
        self.most = 3 if self.episodes < 12 else 9
        return super().reset(**settings)


def test_masks_follow_lists_that_grow():
    model = small(item_size=8, item_layers=0)
    agent = train(Growing, DQN, 160, envs=4, model=model).agent
    assert len(sounder.evaluate(agent, lambda: Dispatch(30), episodes=4).returns) == 4
    for teacher in (best_fit, agent):
        sounder.imitate(Growing, teacher, steps=96, progress=False, model=model, updates_per_step=0.05)


def test_an_export_is_called_once_for_each_part(agent, tmp_path):
    policy, env = numpy_policy(agent.export(tmp_path / "policy.py")), Assign()
    for env.day, best in enumerate(Assign.BEST):
        first = env.next_action_mask(())
        job = policy.act(env.day, mask=np.r_[first, np.ones(4, bool)])["job"]
        assert policy.act(env.day, mask=np.r_[first, env.next_action_mask((job,))]) == best


def test_dqn_begins_with_the_picks_of_a_policy():
    old = train(Dispatch, "a2c", 64, model=small(item_size=8, item_layers=0)).agent
    new = train(Dispatch, DQN, 0, init=sounder.Partial(old)).agent
    before, after = (sounder.evaluate(each, Dispatch, episodes=20).returns for each in (old, new))
    assert before == after


class Scorer(nn.Linear):
    """It scores each job and each machine by its size alone."""

    def __init__(self, observed, acted):
        super().__init__(1, 1)

    def forward(self, seen):
        sizes = torch.cat([seen["jobs"].values[..., :1], seen["machines"].values], 1)
        return super().forward(sizes).squeeze(2), self.bias.expand(len(sizes))


def test_a_later_pick_of_the_users_network_sees_the_earlier_item():
    run = train(lambda: Dispatch(masked=False), model=Scorer, compiled=False)
    assert ratio_error(run) < 1e-4
    seen = {"jobs": np.float32([[0.9, 0.5], [0.1, 0.5]]), "machines": np.float32([[0.1], [0.9]])}
    first, second = (run.agent.probabilities(seen, mask=(np.arange(2) == k, None))[1] for k in range(2))
    assert abs(first[0] - second[0]) > 1e-4
