"""Logs, checks, comparisons and transfer with lists, graphs and `Pick`."""

import functools

import gymnasium
import numpy as np
import pytest

import sounder
from sounder import ConfigError, Dataset
from tests.toy_lists import Hub, Largest, LargestForTwo, best

QUICK = {"progress": False, "seed": 0, "model": sounder.Model(hidden=(16,))}
UNEVEN = functools.partial(Largest, lengths=(0, 2, 3, 4, 12), masks="info", steps=20)
SPACES = {"observation_space": Largest().observation_space, "action_space": Largest().action_space}


def played(make, seed):
    env = make()
    observation, info = env.reset(seed=seed)
    episode = {"observations": [observation], "actions": [], "rewards": [], "infos": [info]}
    for _ in range(env.steps):
        action = best(observation, env.legal)
        observation, reward, _, _, info = env.step(action)
        for part, value in zip(episode.values(), (observation, action, reward, info), strict=True):
            part.append(value)
    return episode


@pytest.mark.parametrize("masks", [None, "info"])
def test_a_recorded_log_is_the_one_that_is_kept_by_hand_and_survives_saving(masks, tmp_path):
    make = functools.partial(UNEVEN, masks=masks)
    episodes = [played(make, seed) for seed in range(3)]
    recorded, by_hand = sounder.record(best, make, episodes=3), Dataset(episodes, **SPACES)
    loaded = Dataset(recorded.save(tmp_path / "log.safetensors"))
    expected = [step["jobs"].tolist() for episode in episodes for step in episode["observations"][:-1]]
    for log in (recorded, by_hand, loaded):
        assert [jobs.tolist() for jobs in log.observations["jobs"]] == expected
        assert log.actions.tolist() == [action for episode in episodes for action in episode["actions"]]
        assert ("with masks" in str(log)) == bool(masks)
        np.testing.assert_array_equal(log._steps.masks, recorded._steps.masks)
    assert loaded._digest() == recorded._digest()
    shorter = sounder.record(best, functools.partial(Largest, masks=masks), episodes=2)
    assert len(Dataset([shorter, loaded])) == 64


def test_a_log_of_graphs_survives_saving(tmp_path):
    log = sounder.record("random", functools.partial(Hub, lengths=(2, 9)), episodes=6)
    loaded = Dataset(log.save(tmp_path / "log.safetensors"))
    for seed, graph in enumerate(loaded.observations):
        expected = Hub(lengths=(2, 9)).reset(seed=seed)[0]
        assert graph.nodes.tolist() == expected.nodes.tolist()
        assert graph.edge_links.tolist() == expected.edge_links.tolist()


def test_transitions_with_lists_are_cut_where_they_do_not_follow_each_other():
    steps = [
        {"observation": before, "action": action, "reward": 1.0, "next_observation": after}
        for episode in (played(UNEVEN, 0), played(UNEVEN, 1))
        for before, action, after in zip(
            episode["observations"], episode["actions"], episode["observations"][1:], strict=False
        )
    ]
    assert Dataset(steps, **SPACES).lengths.tolist() == [20, 20]


def test_a_logged_pick_of_an_absent_item_is_refused():
    episode = played(functools.partial(Largest, lengths=(2,)), 0)
    with pytest.raises(
        ConfigError, match=r"step 1, the action picks item 2, and observation\['jobs'\] has 2"
    ):
        Dataset([episode | {"actions": [0, 2]}], **SPACES)
    with pytest.raises(ConfigError, match="fixed size"):
        sounder.estimate("random", Dataset([episode], **SPACES))


@pytest.fixture(scope="module")
def clone():
    log = sounder.record(best, UNEVEN, episodes=20)
    return sounder.train(None, sounder.BC(minibatch=32, lr=3e-3), data=log, steps=300, **QUICK).agent


def test_a_clone_plays_longer_lists_than_its_log_had(clone):
    env = functools.partial(Largest, lengths=(14,), masks="info")
    table = sounder.compare({"clone": clone, "chance": "random"}, env, episodes=5)
    assert sounder.evaluate(clone, env, episodes=20).mean > 1.2  # Chance gets 0.15.
    assert "clone" in str(table)


def test_demonstrations_may_have_longer_lists_than_the_environment_and_shorter():
    env = functools.partial(Largest, later=(2, 30), late=20, masks="info")
    run = sounder.imitate(env, [played(UNEVEN, seed) for seed in range(5)], steps=300, workers=1, **QUICK)
    assert run.agent._interface.observations.capacities == [45]


def test_a_policy_with_lists_goes_on_under_another_algorithm(clone):
    env, start = functools.partial(Largest, lengths=(20,), masks="info"), sounder.Partial(clone)
    student = sounder.train(env, "dqn", steps=0, init=start, progress=False).agent
    assert (
        sounder.evaluate(student, env, episodes=10).returns
        == sounder.evaluate(clone, env, episodes=10).returns
    )
    with pytest.raises(ConfigError, match="not to other spaces"):
        sounder.train(Hub, "ppo", steps=0, init=start, progress=False)


def test_a_replay_buffer_that_grew_is_read_as_a_log(tmp_path):
    env = functools.partial(Largest, later=(2, 9), late=30, masks="info")
    first = sounder.train(env, sounder.DQN(warmup=10**6), steps=64, out=tmp_path / "run", workers=1, **QUICK)
    sounder.resume(first.path, env=env, steps=300, progress=False)
    log = Dataset(first.path)
    assert {len(jobs) for jobs in log.observations["jobs"]} == {2, 3, 9}
    for jobs, action, reward in zip(log.observations["jobs"], log.actions, log.rewards, strict=True):
        assert reward == (action == 1 + jobs[1:, 0].argmax())


def test_check_tells_the_lengths_of_lists():
    report = sounder.check(
        functools.partial(LargestForTwo, lengths=(0, 40), steps=1), seconds=0.3, show=False
    )
    assert report.lists == "observation['jobs'] had 0 to 40 items"
    assert (report.findings, report.masks) == ([], None)


def test_check_finds_an_item_outside_its_space():
    def doubled():
        def change(observation):
            return observation | {"jobs": observation["jobs"] * np.float32([1, 2])}

        return gymnasium.wrappers.TransformObservation(Largest(lengths=(30,)), change, None)

    (error,) = sounder.check(doubled, seconds=0.1, show=False).errors
    assert "observation['jobs'][:] reached 1." in error.evidence
    assert "at index 1" in error.evidence
