"""Lists that grow: in training under every scheme, and in use."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import sounder
from sounder import ConfigError, EnvError
from tests.toy_lists import Hub, Largest, LargestForTwo, best

QUICK = {"progress": False, "workers": 1, "envs": 4, "seed": 0}
SMALL = sounder.Model(hidden=(16,))
GROWING = functools.partial(Largest, lengths=(0, 2, 3), later=(0, 2, 3, 9), late=30, masks="info")


def capacities(agent):
    return agent._interface.observations.capacities


def jobs(count):
    return {"clock": np.float32([0]), "jobs": np.random.default_rng(count).random((count, 2), np.float32)}


@pytest.fixture(scope="module")
def agent():
    env = functools.partial(Largest, masks="info", lengths=(2, 3, 4))
    return sounder.train(
        env, sounder.PPO(rollout=32, gamma=0.5, lr=3e-3), steps=3000, model=SMALL, **QUICK
    ).agent


def test_an_agent_serves_lists_that_it_never_saw(agent, tmp_path):
    before = capacities(agent)
    for count in (3, 50, 0, 1, 7):
        observation, mask = jobs(count), np.arange(count) >= (count > 1)
        chances = agent.probabilities(observation, mask=mask)
        assert chances.shape == (count,)
        assert not chances[~mask].any()
        assert np.isfinite(agent.value(observation))
        action = agent.act(observation, mask=mask)
        if count:
            assert action == chances.argmax()
            assert agent.log_prob(observation, action, mask=mask) == pytest.approx(
                np.log(chances.max()), abs=1e-5
            )
    assert capacities(sounder.load(agent.save(tmp_path / "agent.safetensors"))) == before
    with pytest.raises(ConfigError, match="has 3 items now"):
        agent.act(jobs(3), mask=np.ones(4, bool))
    with pytest.raises(ConfigError, match="now goes up to 2"):
        agent.log_prob(jobs(3), 3, mask=np.ones(3, bool))


def test_neither_room_nor_order_changes_what_an_agent_thinks(agent):
    observation, order, mask = jobs(4), [2, 0, 3, 1], np.ones(4, bool)
    roomy = sounder.Agent(agent._policy.resized([100]))
    shuffled = observation | {"jobs": observation["jobs"][order]}
    chances = sounder.Agent(agent._policy).probabilities(observation, mask=mask)
    np.testing.assert_allclose(roomy.probabilities(shuffled, mask=mask), chances[order], atol=1e-5)
    assert roomy.value(shuffled) == pytest.approx(agent.value(observation), abs=1e-4)


def test_a_batch_has_a_list_and_a_mask_for_each_member(agent):
    members = [jobs(count) for count in (2, 30, 0)]
    masks = tuple(np.arange(len(each["jobs"])) > 0 for each in members)
    batch = {"clock": np.zeros((3, 1)), "jobs": tuple(each["jobs"] for each in members)}
    actions, _ = sounder.Agent(agent._policy).act_batch(batch, mask=masks)
    assert actions.tolist() == [agent.act(each, mask=mask) for each, mask in zip(members, masks, strict=True)]


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("masks", ["info", "method"])
def test_evaluation_grows_without_skipping_or_repeating_an_episode(agent, mode, masks):
    make = functools.partial(Largest, lengths=(0, 3, 5, 11, 40), masks=masks, steps=3)
    expected = []
    for seed in range(8):
        env, total = make(), 0.0
        observation, _ = env.reset(seed=seed)
        for _ in range(3):
            observation, reward, *_ = env.step(agent.act(observation, mask=env.legal))
            total += reward
        expected.append(total)
    vector = sounder.Vectorized(lambda n: gymnasium.vector.SyncVectorEnv([make] * n, autoreset_mode=mode))
    assert sounder.evaluate(agent, vector if mode else make, episodes=8, seed=0).returns == expected
    assert sum(expected) > 16  # Chance gets 9.


@pytest.mark.parametrize("make", [Largest, LargestForTwo])
@pytest.mark.parametrize("masks", [None, "info", "observation"])
def test_a_function_gets_a_mask_as_long_as_its_list_and_chance_keeps_to_it(make, masks):
    env = functools.partial(make, lengths=(0, 1, 6, 20), masks=masks)
    assert sounder.evaluate(best, env, episodes=6).mean == 2
    assert sounder.evaluate("random", env, episodes=6).mean < 2


def test_an_absent_item_and_a_mask_of_another_length_are_errors():
    with pytest.raises(ConfigError, match="now goes up to 1"):
        sounder.evaluate(lambda observation: 2, functools.partial(Largest, lengths=(2,)))

    def padded():
        env = Largest()
        env.action_masks = lambda: np.ones(4, bool)
        return env

    with pytest.raises(EnvError, match=r"observation\['jobs'\] has . items now"):
        sounder.evaluate("random", padded)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        (sounder.PPO(rollout=16), {"eval_every": 100, "eval_episodes": 2, "on_env_error": "restart"}),
        ("a3c", {}),
        (sounder.IMPALA(rollout=8), {}),
        (sounder.DPPO(rollout=16), {}),
        (sounder.DQN(warmup=50, updates_per_step=0.1, minibatch=16), {}),
    ],
)
def test_training_grows_and_resumes(algo, settings, tmp_path):
    run = sounder.train(GROWING, algo, steps=600, model=SMALL, out=tmp_path / "run", **QUICK, **settings)
    assert run.steps >= 600
    assert capacities(run.agent) == [13]
    assert run.agent._policy.moments.count >= 600
    longer = functools.partial(Largest, later=(2, 30), late=20, masks="info")
    resumed = sounder.resume(run.path, env=longer, steps=run.steps + 300, progress=False)
    assert capacities(resumed.agent) == [45]


def test_a_replay_buffer_keeps_its_steps_through_growth_and_a_resume(tmp_path):
    first = sounder.train(
        GROWING, sounder.DQN(warmup=10**6), steps=64, model=SMALL, out=tmp_path / "run", **QUICK
    )
    assert capacities(first.agent) == [4]
    sounder.resume(first.path, env=GROWING, steps=400, progress=False)
    run = sounder.resume(first.path, env=GROWING, steps=420, progress=False)
    assert capacities(run.agent) == [13]
    assert run.metrics[-1]["replay_held"] >= run.steps


class Curriculum(Largest):
    """Its lists get longer with the steps that it has taken, which it reports."""

    def step(self, action):
        self.lengths = (2 + self.taken // 8,)
        *result, _ = super().step(action)
        return *result, {"taken": self.taken}


@pytest.mark.parametrize(
    ("algo", "workers", "is_vector"),
    [
        (sounder.PPO(rollout=8), 1, False),
        (sounder.PPO(rollout=8), 1, True),
        (sounder.A3C(rollout=8, envs_per_update=1), 1, False),
        (sounder.IMPALA(rollout=8), 2, False),
    ],
)
def test_environments_keep_their_state_through_growth(algo, workers, is_vector):
    vector = sounder.Vectorized(lambda n: gymnasium.vector.SyncVectorEnv([Curriculum] * n))
    settings = QUICK | {"envs": 2, "workers": workers}
    run = sounder.train(vector if is_vector else Curriculum, algo, steps=300, model=SMALL, **settings)
    assert max(capacities(run.agent)) >= 2 + 140 // 8
    assert run.metrics[-1]["worker_restarts"] == 0


def test_kept_environments_are_made_and_closed_once():
    events = []

    class Counted(Curriculum):
        def __init__(self):
            super().__init__()
            self.role = sounder.env_context().role
            events.append((self.role, "made"))

        def close(self):
            events.append((self.role, "closed"))

    run = sounder.train(Counted, sounder.PPO(rollout=8), steps=200, model=SMALL, **QUICK)
    assert capacities(run.agent)[0] > 4
    assert [event for role, event in events if role == "train"] == ["made"] * 4 + ["closed"] * 4


class LateOrders(gymnasium.Env):
    """Orders with Unix times come only after some steps, and only if the shop is opened."""

    observation_space = spaces.Sequence(spaces.Box(0, np.inf, (1,), np.float64), stack=True)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.opened = 0
        return np.zeros((0, 1)), {}

    def step(self, action):
        self.opened += action
        return np.full((int(self.opened > 20), 1), 1.7e9), 0.0, False, False, {}


def test_timestamps_keep_their_seconds_in_a_list_that_is_long_empty():
    agent = sounder.train(LateOrders, steps=0, model=SMALL, **QUICK).agent
    assert agent.value([[1.7e9]]) != agent.value([[1.7e9 + 1]])


def test_timestamps_are_refused_in_a_list_that_gave_no_offset(monkeypatch):
    monkeypatch.setattr("sounder._envs.probing._STEPS_FOR_ITEMS", 0)
    agent = sounder.train(LateOrders, steps=0, model=SMALL, **QUICK).agent
    assert agent.value([[5.0]]) != agent.value([[6.0]])
    with pytest.raises(sounder.SounderError, match="last digits float32 would lose"):
        agent.value(np.array([[1.7e9 + 1]]))


def test_an_action_that_is_no_pick_gets_a_word_on_order():
    assert "must be a sounder.Pick" in sounder.check(LateOrders, seconds=0.01, show=False).lists


def test_a_mask_inside_the_items_is_refused():
    env = Largest()
    env.observation_space["jobs"] = spaces.Sequence(spaces.Dict(action_mask=spaces.Discrete(2)))
    with pytest.raises(ConfigError, match="would only be a feature"):
        sounder.train(env, steps=0, **QUICK)


def test_growth_does_not_depend_on_the_workers():
    env = functools.partial(Largest, lengths=(2, 3) * 200 + (6, 7, 8))
    one, two = (
        sounder.train(env, sounder.PPO(rollout=16), steps=400, model=SMALL, **QUICK | {"workers": n}).agent
        for n in (1, 2)
    )
    assert capacities(one) == capacities(two) != [4]
    np.testing.assert_allclose(one._policy.weights, two._policy.weights, atol=1e-4)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_trains(mode):
    make = functools.partial(Largest, lengths=(0, 2, 3), later=(1, 9), late=30, masks="observation")
    vector = sounder.Vectorized(lambda n: gymnasium.vector.SyncVectorEnv([make] * n, autoreset_mode=mode))
    run = sounder.train(vector, "a2c", steps=300, model=SMALL, **QUICK)
    assert capacities(run.agent) == [13, 13]


@pytest.mark.parametrize("settings", [{}, {"self_play": sounder.SelfPlay(every=50, pool=3)}])
def test_a_game_grows(settings):
    env = functools.partial(LargestForTwo, later=(0, 9), late=40, masks="info")
    run = sounder.train(env, sounder.PPO(rollout=16), steps=400, model=SMALL, **QUICK, **settings)
    assert capacities(run.agents["a"]) == [13]
    assert sounder.evaluate(run.agents, functools.partial(env, lengths=(20,)), episodes=2).mean >= 0


def test_init_takes_the_capacities_of_its_new_environment(agent):
    env = functools.partial(Largest, lengths=(20,), masks="info")
    started = sounder.train(env, "ppo", steps=0, init=agent, **QUICK).agent
    assert capacities(started) == [30]
    assert started.value(jobs(3)) == pytest.approx(agent.value(jobs(3)), abs=1e-5)


def test_edges_reach_the_policy_of_a_larger_graph():
    run = sounder.train(Hub, sounder.PPO(rollout=32, lr=3e-3), steps=1500, model=SMALL, **QUICK)
    assert sounder.evaluate(run.agent, functools.partial(Hub, lengths=(8,)), episodes=10).mean == 1


@pytest.mark.parametrize("by_agent", [False, True])
def test_a_student_learns_from_a_teacher_while_its_lists_grow(agent, by_agent):
    settings = {"steps": 600, "model": SMALL, **QUICK}
    run = sounder.imitate(GROWING, agent if by_agent else best, **settings)
    assert capacities(run.agent) == [13]
    assert (
        sounder.evaluate(run.agent, functools.partial(Largest, lengths=(5,), masks="info"), episodes=20).mean
        > 1.3
    )
