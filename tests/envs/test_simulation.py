"""Functions that run their own loop, as environments."""

import contextlib
import copy
import io
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from greenlet import greenlet
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiDiscrete, Sequence
from gymnasium.utils.env_checker import check_env
from toy_training import pinned, train, weights

import sounder
from sounder._envs.source import resolve
from sounder._training.fingerprint import Fingerprint, differences

SEEN, TWO = Box(-1, 1, (1,)), Discrete(2)


def simulation(function, **settings):
    return sounder.Simulation(function, SEEN, TWO, **settings)


def guess(decide, rng):
    reward = 0.0
    for _ in range(5):
        sign = rng.choice([-1.0, 1.0])
        reward = float(decide([sign], reward, info={"dt": rng.random()}) == (sign > 0))
    return reward


class Guess(gym.Env):
    """The same task, inside out."""

    observation_space, action_space = SEEN, TWO

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return self.show()

    def show(self):
        self.sign = self.np_random.choice([-1.0, 1.0])
        return np.float32([self.sign]), {"dt": self.np_random.random()}

    def step(self, action):
        reward, self.left = float(action == (self.sign > 0)), self.left - 1
        observation, info = self.show() if self.left else (np.float32([self.sign]), {})
        return observation, reward, not self.left, False, info


def plainly(decide):
    while True:
        decide([0])


def catching_exceptions(decide):
    while True:
        with contextlib.suppress(Exception):
            decide([0])


def catching_everything(decide):
    while True:
        try:
            with contextlib.ExitStack():
                decide([0])
        except:  # noqa: E722
            continue


def asking_on_the_way_out(decide):
    try:
        plainly(decide)
    finally:
        decide([0])


def in_simpy(decide):
    def process():
        while True:
            yield clock.timeout(1)
            decide([0])

    clock = pytest.importorskip("simpy").Environment()
    for _ in range(3):
        clock.process(process())
    clock.run()


def in_a_greenlet(decide):
    greenlet(plainly).switch(decide)


@pytest.mark.parametrize("ending", ["reset", "close", "collection", "max_steps"])
@pytest.mark.parametrize(
    "loop",
    [plainly, catching_exceptions, catching_everything, asking_on_the_way_out, in_simpy, in_a_greenlet],
)
@pytest.mark.filterwarnings("error")
def test_an_episode_that_ends_early_is_unwound(loop, ending):
    cleaned, tracer = [], sys.gettrace()

    def function(decide, rng):
        try:
            loop(decide)
        finally:
            cleaned.append(1)
            cleaned.append(2)

    env = simulation(function, max_steps=2)
    env.reset(seed=0)
    assert env.step(0)[2:4] == (False, False)
    assert not cleaned
    if ending == "collection":
        del env
    elif ending == "max_steps":
        assert env.step(0)[2:4] == (False, True)
    else:
        getattr(env, ending)()
    assert cleaned == [1, 2]
    assert sys.gettrace() is tracer


def test_a_function_that_cannot_be_unwound_is_left_paused():
    def function(decide, rng):
        while True:
            with contextlib.suppress(BaseException):
                catching_everything(decide)

    (env := simulation(function)).reset()
    with pytest.warns(UserWarning, match="left paused"):
        env.close()


def test_another_thread_cannot_step_an_episode_but_may_close_it():
    events = []

    def function(decide, rng):
        try:
            plainly(decide)
        finally:
            events.append("cleaned")

    def elsewhere():
        with pytest.raises(sounder.EnvError, match="the thread that reset it"):
            env.step(0)
        env.close()
        events.append("closed")

    (env := simulation(function)).reset()
    (thread := threading.Thread(target=elsewhere)).start()
    thread.join()
    simulation(guess).reset()
    assert events == ["closed", "cleaned"]


def test_the_interpreters_exit_unwinds_it():
    code = """
import sounder
from gymnasium.spaces import Discrete
def function(decide, rng):
    try:
        decide(0)
    finally:
        print("cleaned", env.max_steps)
env = sounder.Simulation(function, Discrete(2), Discrete(2))
env.reset()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == ("cleaned None\n", "", 0)


@pytest.mark.posix
@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_a_run_and_every_episode():
    running = []

    def function(decide, rng):
        running.append(1)
        try:
            for step in range(1000):
                decide([0])
                if step == 30 and len(running) == 1:
                    os.kill(os.getpid(), signal.SIGINT)
        finally:
            running.pop()

    with pytest.raises(KeyboardInterrupt):
        train(simulation(function), steps=10_000, envs=1)
    assert not running


def test_exceptions_come_with_the_functions_traceback():
    def breaks_down():
        raise KeyError("no such machine")

    def function(decide, rng):
        try:
            decide([0])
        finally:
            breaks_down()

    env = simulation(function)
    for end in (lambda: env.step(0), env.close):
        env.reset()
        with pytest.raises(KeyError) as caught:
            end()
        assert [frame.name for frame in traceback.extract_tb(caught.tb)][-2:] == ["function", "breaks_down"]
        with pytest.raises(gym.error.ResetNeeded):
            env.step(0)
    with pytest.raises(sounder.EnvError, match=r"(?s)of function .*in breaks_down.*no such machine"):
        train(env)


def test_every_reward_is_paid_and_nothing_changes_once_returned():
    def function(decide, rng):
        seen, info, mask = np.zeros(1), {"dt": 1.0}, np.array([1, 0])
        try:
            action = decide(seen, reward=10, mask=mask, info=info)
            seen += 0.5
            info["dt"] = mask[1] = 1 + action
            decide(seen, np.float32(1), info=info)
            return 100, {"served": 2}
        finally:
            seen += 0.25

    env = simulation(function)
    steps = [env.reset(), env.step(1), env.step(0)]
    assert [step[0].tolist() for step in steps] == [[0], [0.5], [0.5]]
    assert steps[0][1].pop("action_mask").tolist() == [1, 0]
    assert [step[1:] for step in steps] == [
        ({"dt": 1},),
        (11, False, False, {"dt": 2}),
        (100, True, False, {"served": 2}),
    ]
    (env := simulation(function, max_steps=1)).reset()
    assert env.step(0)[0].tolist() == [0.5]


def test_the_function_can_truncate_and_calls_with_no_decision_are_passed_over():
    def function(decide, rng):
        if rng.random() < 0.8:
            return 5
        decide([0])
        decide([1], 2, truncated=True)
        raise AssertionError

    env = simulation(function)
    for seed in range(5):
        env.reset(seed=seed)
        assert env.step(0)[1:4] == (2, False, True)


def test_lists_and_graphs_pass_through():
    graph = GraphInstance(np.ones((2, 1)), np.zeros(1, int), np.array([[0, 1]]))
    space = Dict(jobs=Sequence(SEEN), shop=Graph(SEEN, TWO))
    env = sounder.Simulation(lambda decide, rng: decide({"jobs": ([0.5],), "shop": graph}), space, TWO)
    seen = env.reset()[0]
    graph.nodes[:] = 0
    assert (seen["jobs"], type(seen["shop"]), seen["shop"].nodes.sum()) == (([0.5],), GraphInstance, 2)


def keeps_its_first_decide(decide, rng, first=[]):  # noqa: B006
    first.append(decide)
    first[0]([0])


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda decide, rng: None, "It must call decide"),
        (lambda decide, rng: [decide([0]), "done"], "must be the last reward"),
        (lambda decide, rng: decide([0], "much"), "the reward is 'much'"),
        (lambda decide, rng: decide([0], info=3), "not a dict"),
        (lambda decide, rng: decide([0]) + decide([0], mask=len), "a function as a mask only now"),
        (keeps_its_first_decide, "an earlier episode"),
        (lambda decide, rng: (yield), "has yield or async"),
        (lambda decide: None, r"calls <lambda>\(decide, rng\)"),
    ],
)
def test_mistakes_are_named(function, problem):
    with pytest.raises(sounder.SounderError, match=problem):
        sounder.evaluate("random", simulation(function))


def test_a_function_as_a_mask_is_next_action_mask():
    def function(decide, rng):
        decide([0], mask=lambda chosen: [1, not chosen])
        decide([0])

    env, plain = sounder.Simulation(function, SEEN, MultiDiscrete([2, 2])), simulation(guess)
    assert env.reset()[1] == {}
    assert (env.next_action_mask(()), env.next_action_mask((0,))) == ([1, True], [1, False])
    env.step([0, 0])
    plain.reset()
    assert env.next_action_mask(()) is None
    assert not hasattr(plain, "next_action_mask")


def test_the_mask_at_a_time_limit_is_read_before_the_function_cleans_up():
    def function(decide, rng):
        legal = [0, 1]
        try:
            while True:
                decide([0], mask=lambda chosen: legal)
        finally:
            legal.clear()

    (env := simulation(function, max_steps=1)).reset()
    assert env.step(1)[3]
    assert env.next_action_mask(()) == [0, 1]


@pytest.mark.parametrize("masked", [range(40, 50), range(0, 50, 2)])
def test_masks_may_come_at_only_some_decisions(masked):
    def function(decide, rng):
        for step in range(50):
            if step in masked:
                assert decide([1], mask=[False, True]) == 1
            else:
                decide([0])

    agent = train(simulation(function), steps=128, envs=2).agent
    assert sounder.evaluate(agent, simulation(function), episodes=1).lengths == [50]
    assert agent.act([0]) in TWO


def test_it_is_an_ordinary_environment_whose_copies_play_alike():
    check_env(env := simulation(lambda decide, rng: guess(decide, rng)), skip_render_check=True)
    env.reset()
    expected = sounder.evaluate("random", Guess, seed=3).returns
    for each in (env, copy.deepcopy(env), pickle.loads(cloudpickle.dumps(env))):
        assert sounder.evaluate("random", each, seed=3).returns == expected
    assert np.array_equal(*(sounder.record("random", each, steps=22).rewards for each in (env, Guess)))
    assert np.array_equal(*(weights(train(each, duration="dt").agent) for each in (env, Guess)))


@pytest.mark.slow
def test_a_closure_trains_in_workers_and_resumes(tmp_path):
    def shop(pay):
        return simulation(lambda decide, rng: pay * decide([0], info={"dt": 1}))

    train(shop(2), pinned("ppo"), steps=512, workers=2, out=tmp_path, duration="dt")
    run = sounder.resume(tmp_path, env=shop(2), steps=1024, workers=1, progress=False)
    assert not run.metrics[-1].get("env_changes")
    assert sounder.compare({"ppo": run.agent, "idle": lambda seen: 0}, shop(2), episodes=2).means == {
        "ppo": 2,
        "idle": 0,
    }


def test_the_fingerprint_has_the_function_and_not_the_episode():
    def reading(pay, function=None, played=False, **settings):
        env = simulation(function or (lambda decide, rng: pay * decide([0])), **settings)
        if played:
            env.reset(seed=1)
        return Fingerprint(resolve(env)).reading()

    assert reading(1) == reading(1, played=True)
    assert differences(reading(1), reading(2)) == ["pay"]
    assert differences(reading(1), reading(1, max_steps=3)) == ["Simulation.max_steps"]
    assert differences(reading(1), reading(1, lambda decide, rng: -decide([0])))


@pytest.mark.parametrize(
    ("time", "named", "codes", "said"),
    [
        (
            lambda step: step % 3,
            None,
            [],
            "from 0 to 2, and 1.03 in the mean. To discount by it, train with duration='dt'",
        ),
        (lambda step: step, "dt", ["duration_is_a_clock"], "from 1 to 29"),
        (lambda step: step % 3, "dt", ["time_limit_in_steps"], "after 29 steps"),
        (lambda step: 0, "dt", ["no_time_passes"], "was 0 at each"),
        (lambda step: 9 - step, "dt", ["bad_duration"], "'dt' is -1"),
        (lambda step: 1, "took", ["bad_duration"], "no 'took'"),
    ],
)
def test_check_speaks_of_durations(time, named, codes, said, monkeypatch):
    def function(decide, rng):
        for step in range(30):
            decide([rng.random()], rng.random(), info={"dt": time(step)}, truncated=step == 29)

    monkeypatch.setattr("sounder._tools.check.copies.send_to_worker", lambda *arguments: None)
    monkeypatch.setattr("sounder._tools.check.play._MOST_STEPS", 29 * 4)
    report = sounder.check(simulation(function), duration=named, seconds=60, show=False)
    assert [finding.code for finding in report.findings] == codes
    assert said in " ".join(str(report).split())


def test_it_trains_on_lists_and_on_parts_that_depend_on_each_other():
    def picking(decide, rng):
        jobs = rng.random((rng.integers(2, 9), 1)).tolist()
        while jobs:
            mask = None if len(jobs) % 2 else [0] + [1] * (len(jobs) - 1)
            job = decide({"jobs": jobs}, mask=mask, info={"dt": 1})
            assert mask is None or job > 0
            del jobs[job]

    def pairing(decide, rng):
        while True:
            first, second = decide(
                [0], mask=lambda chosen: [n not in chosen for n in range(3)], info={"dt": 1}
            )
            assert first != second

    for env in (
        sounder.Simulation(picking, Dict(jobs=Sequence(SEEN)), sounder.Pick("jobs")),
        sounder.Simulation(pairing, SEEN, MultiDiscrete([3, 3]), max_steps=5),
    ):
        agent = train(env, steps=64, envs=2, duration="dt").agent
        assert min(sounder.evaluate(agent, env, episodes=3, deterministic=False).lengths) > 1


def test_episodes_that_share_their_model_are_refused():
    model = {}

    def function(decide, rng):
        model["time"] = 0
        while model["time"] < 10:
            decide([model["time"] / 10], 1)
            model["time"] += 1

    for settings in ({}, {"envs": 1, "eval_every": 64}):
        with pytest.raises(sounder.ConfigError, match="changed the other's course"):
            train(simulation(function), **settings)
    assert train(simulation(function), envs=1).metrics[-1]["return_mean"] == 10


@pytest.mark.parametrize("generator", [random, np.random])
def test_a_global_generator_may_be_seeded_but_not_alike_each_time(generator):
    def seeded(seed, draw):
        def function(decide, rng):
            generator.seed(seed(rng))
            for _ in range(4):
                decide([draw()])

        return simulation(function)

    with pytest.raises(sounder.ConfigError, match="same seed in every episode"):
        train(seeded(lambda rng: 42, generator.random))
    train(seeded(lambda rng: 42, lambda: 0))
    train(seeded(lambda rng: int(rng.integers(2**31)), generator.random))


def test_an_episode_redirects_only_its_own_output(capsys):
    kept = []

    def function(decide, rng):
        with contextlib.redirect_stdout(io.StringIO()) as own:
            kept.append(own)
            while True:
                print(decide([0]))

    envs = [simulation(function), simulation(function)]
    for action, env in enumerate(envs):
        env.reset()
        env.step(action)
    for action, env in enumerate(envs):
        print("outside")
        env.step(action)
        env.close()
    print("after")
    assert [own.getvalue() for own in kept] == ["0\n0\n", "1\n1\n"]
    assert capsys.readouterr().out == "outside\noutside\nafter\n"


def test_a_decision_that_was_lost_in_another_thread_is_an_error():
    def function(decide, rng):
        decide([0])
        with ThreadPoolExecutor() as pool:
            pool.submit(decide, [0])

    (env := simulation(function)).reset()
    with pytest.raises(sounder.EnvError, match="in the thread that runs"):
        env.step(0)


def paired(decide, rng):
    assert tuple(decide([0], mask=([0, 1, 1, 1], lambda chosen: [1, 0] if chosen else None))) == (1, 0)


def test_a_mask_may_be_flags_and_a_function_unless_a_wrapper_renumbers_the_actions():
    train(env := sounder.Simulation(paired, SEEN, MultiDiscrete([2, 2])))
    shifted = gym.wrappers.TransformAction(
        env, lambda action: action - 1, MultiDiscrete([2, 2], start=[1, 1])
    )
    with pytest.raises(sounder.ConfigError, match="a next_action_mask of its own"):
        train(shifted)


def test_a_bare_function_and_a_timedelta_are_named():
    with pytest.raises(sounder.ConfigError, match=r"Pass sounder.Simulation\(guess"):
        train(guess)

    def function(decide, rng):
        while True:
            decide([0], info={"dt": np.timedelta64(1, "s")})

    with pytest.raises(sounder.EnvError, match="not one number"):
        train(simulation(function), duration="dt")
