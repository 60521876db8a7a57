"""Sentences, stacks of frames, large numbers and infos."""

import dataclasses
import zlib

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete
from toy_envs import Endless, Match
from toy_training import joined, pinned, small, train

import sounder
from sounder import ConfigError, EnvError
from sounder._envs import probing
from sounder._specs import structure
from sounder._specs.actions import ActionLayout
from sounder._specs.observations import ObservationLayout
from sounder._specs.text import hashed_words


def showing(space, *observations, actions=None):
    """`Match` on two given observations."""

    def make():
        env = Match(Discrete(2), actions or Discrete(2))
        env.observation_space, env.observations = space, observations
        return env

    return make


@pytest.fixture
def as_first_released(monkeypatch):
    """Trains an agent whose saved interface has only the fields that the first release wrote."""

    def trained(*arguments, **options):
        def oldest(interface, *_):
            return interface.from_saved(dict(list(dataclasses.asdict(interface).items())[:3]))

        with monkeypatch.context() as patch:
            patch.setattr(probing, "for_a_new_agent", oldest)
            return train(*arguments, **options)

    return trained


class Mission(spaces.Space):
    """As in MiniGrid."""

    def __init__(self):
        super().__init__(dtype=str)


@pytest.mark.parametrize("space", [spaces.Text(30), Mission()], ids=["Text", "Mission"])
def test_the_order_of_words_is_learnt(space, tmp_path):
    env = showing(Dict(order=space), {"order": "put red on blue"}, {"order": "put blue on red"})
    agent = sounder.load(train(env, steps=512).agent.save(tmp_path / "agent"))
    assert env().worst_score(agent) == 1
    sentences = {"order": ("put red on blue", "put blue on red")}
    assert tuple(agent.act_batch(sentences)[0]) == env().answers
    with pytest.raises(ConfigError, match=r"observation\['order'\] is 5, not text"):
        agent.act({"order": 5})


def test_words_are_hashed_as_the_manual_says():
    terms = [b"Go", b"left", b"!", b" Go", b"Go left", b"left !", b"! "]
    assert set(np.flatnonzero(hashed_words("Go  left!"))) == {zlib.crc32(term) % 256 for term in terms}


def test_a_space_is_refused_by_its_key():
    with pytest.raises(ConfigError, match=r"at observation\['past'\]\. In a wrapper, use.*FilterObservation"):
        train(showing(Dict(past=spaces.OneOf([Discrete(2)])), None, None))
    with pytest.raises(ConfigError, match=r"at action\['say'\]\. In a wrapper, choose"):
        train(showing(Discrete(2), 0, 1, actions=Dict(say=spaces.Text(3))))


@pytest.mark.parametrize(
    ("shape", "to_planes"),
    [
        ((4, 7, 6, 3), lambda frames: [frame[..., c] for frame in frames for c in range(3)]),
        ((4, 7, 6, 1), lambda frames: frames[..., 0]),
        ((4, 3, 7, 6), lambda frames: np.concatenate(frames)),
        ((7, 6, 3, 2), lambda frames: [frames[..., c, n] for n in range(2) for c in range(3)]),
    ],
)
def test_a_stack_of_frames_is_stored_as_planes_and_read_back(shape, to_planes):
    layout, frames = (
        ObservationLayout(Box(0, 255, shape, np.uint8), 4),
        Box(0, 255, shape, np.uint8, 0).sample(),
    )
    features, pixels = np.zeros(0, np.float32), np.zeros(layout.pixels, np.uint8)
    layout.write(frames, features, pixels)
    (leaf,) = layout.images
    assert not leaf.channels_last
    np.testing.assert_array_equal(pixels.reshape(leaf.image), to_planes(frames))
    np.testing.assert_array_equal(layout.read(features, pixels), frames)


STACK = Box(0, 255, (2, 6, 6, 3), np.uint8)


def test_a_stack_is_learnt_by_convolutions():
    env = Match(STACK, Discrete(2))
    agent = train(env, pinned("a2c", lr=3e-3, rollout=2), 320).agent
    assert env.worst_score(agent) == 1
    assert [tensor.shape[1] for tensor in agent.state_dict().values() if tensor.ndim == 4][:1] == [6]


def test_the_users_encoder_gets_a_stack_as_it_is():
    seen = []

    class Encoder(torch.nn.Linear):
        def forward(self, frames):
            seen.append(frames.flatten(1).tolist()[0])
            return super().forward(frames.flatten(1) / 255)

    env = Match(STACK, Discrete(2))
    algo, model = pinned("a2c", normalize_observations=False), small(encoder=lambda space: Encoder(216, 4))
    train(env, algo, 16, envs=2, model=model).agent.act(env.observations[0])
    assert seen[-1] == env.observations[0].ravel().tolist()


def test_an_array_need_not_be_an_image(tmp_path):
    env = Match(Box(0, 255, (6, 6), np.uint8))
    train(env, steps=256, model=small(images=False), out=tmp_path)
    sounder.resume(tmp_path, env=env, model=small(images=False), steps=1024, progress=False)
    agent = sounder.load(tmp_path)
    assert max(tensor.ndim for tensor in agent.state_dict().values()) == 2
    assert env.worst_score(agent) == sounder.evaluate(agent, env).mean == 1
    with pytest.raises(ConfigError, match="images=False says there are none"):
        sounder.Model(encoder="nature", images=False)


def test_an_older_agent_reads_and_acts_as_it_did(as_first_released, tmp_path):
    env = Match(STACK, Box(2.4e9, 2.5e9, (1,), np.float64))
    as_first_released(env, "a2c", 64, out=tmp_path)
    batches = []
    agent = sounder.resume(tmp_path, env=env, steps=128, on_update=lambda u: batches.append(u.batch)).agent
    assert all(tensor.ndim <= 2 for tensor in agent.state_dict().values())
    assert joined(batches, "actions").max() == agent.act(env.observations[0]) == 2.4e9
    assert any(np.array_equal(batches[0].observations[0, 0], frames) for frames in env.observations)
    scores = {env.score(case, np.array([2.4e9])) for case in (0, 1)}
    assert sorted(set(sounder.evaluate(agent, env).returns)) == pytest.approx(sorted(scores))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
@pytest.mark.parametrize("workers", [1, 2])
def test_small_changes_on_a_large_offset_are_learnt(dtype, workers, tmp_path):
    times = [np.array([1_700_000_000 + n, 5], dtype) for n in (0, 1)]
    env, batches = showing(Box(0, 2e9, (2,), dtype), *times), []
    run = train(env, steps=512, workers=workers, on_update=lambda update: batches.append(update.batch))
    agent = sounder.load(run.agent.save(tmp_path / "agent"))
    assert env().worst_score(agent) == sounder.evaluate(agent, env).mean == 1
    assert set(joined(batches, "observations")[..., 0].flat) == {1_700_000_000, 1_700_000_001}


@pytest.mark.parametrize(
    ("space", "observations"),
    [
        (Box(-np.inf, np.inf, (2,)), [[1e-12, 1], [2e-12, 1]]),
        (Box(-np.inf, np.inf, (1,), np.float64), [[-1e-30], [1e-30]]),
        (Box(1, 1 + 1e-9, (1,), np.float64), [[1], [1 + 1e-9]]),
    ],
)
def test_tiny_differences_are_learnt(space, observations):
    env = showing(space, *observations)
    assert env().worst_score(train(env, steps=512).agent) == 1


def test_without_normalisation_no_offset_is_taken_from_what_the_network_sees():
    env = showing(Box(0, 1e4, (1,), np.float64), [5000.0], [5001.0])
    assert not train(env, pinned("a2c", normalize_observations=False), 8).agent._interface.offsets


def test_fractions_under_a_uint8_space_are_not_dropped_in_silence():
    space, frame = Box(0, 255, (6, 6), np.uint8), np.full((6, 6), 0.5)
    with pytest.raises(EnvError, match="fractions from 0 to 1, but its space is uint8"):
        train(showing(space, frame, frame))
    with pytest.warns(UserWarning, match="fractions, which its uint8 space drops"):
        train(showing(space, frame + 99, frame + 99), "a2c", 8, envs=1)
    with pytest.raises(EnvError, match="outside Discrete"):
        train(showing(Discrete(3), 1.5, 1.5))


@pytest.mark.parametrize(
    ("low", "high", "dtype", "spanned"),
    [
        (2.4e9, 2.5e9, np.float64, [2.4e9, 2.5e9]),
        (-(2.0**40), 2.0**41, np.float32, [-(2.0**40), 2.0**41]),
        (2.4e9, 2.4e9 + 10, np.float64, [2.4e9, 2.4e9 + 10]),
        (2.0**70, 2.0**71, np.float64, [2.0**70, 2.0**71]),
        (2.4e9, np.inf, np.float64, [2.4e9, 2.4e9 + 2]),
        (0, 5e9, np.int64, [0, 5e9]),
        (0, 2**31 - 1, np.int32, [0, 2]),
        (-1e30, 1e30, np.float64, [-1, 1]),
        (1, np.finfo(np.float32).max, np.float32, [1, 3]),
    ],
)
def test_the_policy_spans_every_bound_that_is_meant(low, high, dtype, spanned):
    layout, actions = ActionLayout(Box(low, high, (1,), dtype)), np.float32([[-1], [1]])
    assert layout.batched(actions, layout.env_actions(actions)).ravel().tolist() == spanned


def test_an_agent_plays_where_the_keys_are_in_another_order():
    def ordered(*keys):
        parts = {"a": Discrete(2), "b": Discrete(3)}
        env = Match(*[Dict(parts)] * 2)
        env.observation_space = env.action_space = Dict([(key, parts[key]) for key in keys])
        return env

    agent = train(ordered("a", "b")).agent
    assert sounder.evaluate(agent, ordered("b", "a")) == sounder.evaluate(agent, ordered("a", "b"))


@pytest.mark.parametrize("vector", [False, True])
def test_numbers_in_an_info_are_logged_however_they_are_held(vector):
    info = {"one": np.array([2.0]), "pair": np.array([3, 4]), "tensor": torch.tensor(5.0), "in": {"ner": 6}}
    info |= {"frame": np.zeros((9, 9)), "name": "text", "none": None}

    class Informative(Endless):
        def step(self, action):
            return *super().step(action)[:4], info

    def one():
        return Informative(limit=3)

    row = train(sounder.Vectorized(lambda n: gym.vector.SyncVectorEnv([one] * n)) if vector else one).metrics[
        -1
    ]
    logged = {name[5:]: value for name, value in row.items() if name.startswith("info/")}
    assert logged == {"one": 2, "pair/0": 3, "pair/1": 4, "tensor": 5, "in/ner": 6}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((None, 1.0, False, True, {}), "the observation is None at a truncation"),
        ((np.array(["text"], object), 1.0, False, False, {}), "observation is .*not numbers"),
        ((np.zeros(1), 1.0, np.zeros(2), False, {}), "terminated is .*not one number"),
        (None, "step returned None"),
    ],
)
def test_what_cannot_be_read_is_named(result, message):
    class Odd(Endless):
        def step(self, action):
            return result

    with pytest.raises(EnvError, match=rf"step 1\): {message}"):
        train(Odd)


@pytest.mark.parametrize("vector", [False, True])
def test_an_error_of_sounders_own_is_not_blamed_on_the_environment(vector, monkeypatch):
    def broken(info):
        raise ZeroDivisionError

    def one():
        return gym.wrappers.RecordEpisodeStatistics(Endless(20))

    monkeypatch.setattr("sounder._envs.infos.numbers_in", broken)
    env = sounder.Vectorized(lambda n: gym.vector.SyncVectorEnv([one] * n)) if vector else one
    with pytest.raises(ZeroDivisionError):
        train(env, on_env_error="restart")


@pytest.mark.parametrize(
    ("space", "model", "convolved"),
    [
        (Box(0, 10, (7, 7, 3), np.uint8), None, False),
        (Box(0, 10, (7, 7, 3), np.uint8), sounder.Model(images=True), True),
        (Box(0, 10, (7, 7, 3), np.uint8), sounder.Model(encoder="small"), True),
        (Box(0, 1, (6, 7, 2), np.int8), None, True),
        (Box(0, 255, (12, 12, 3), np.uint8), None, True),
    ],
)
def test_a_small_grid_of_codes_is_a_vector_unless_it_is_said_to_be_an_image(
    space, model, convolved, tmp_path
):
    agent = train(Match(space), steps=0, model=model, out=tmp_path).agent
    assert (agent._policy.architecture.model.encoder == "small") == convolved
    assert f"images = {convolved}".lower() in (tmp_path / "config.toml").read_text()


def test_a_box_with_no_elements_is_saved_and_built_again():
    empty = Box(0, 1, (0, 2))
    assert structure.build(structure.describe(empty)) == empty


def test_a_hook_sees_the_fractions_that_the_network_sees_in_a_space_of_whole_numbers():
    def fractions():
        space = gym.spaces.Box(0, 255, (8, 8, 1), np.uint8)
        return gym.wrappers.TransformObservation(Endless(3), lambda _: np.full(space.shape, 0.5), space)

    seen = []
    train(fractions, steps=64, model=None, on_update=lambda update: seen.append(update.batch.observations))
    assert (np.array(seen) == 0.5).all()
