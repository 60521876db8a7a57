"""The buffer against a plain list of what the environments did."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from toy_training import pinned, small, train

import sounder
from sounder._data import batch as batch_module
from sounder._data.minibatches import Minibatches, Span
from sounder._data.replay import Replay
from sounder._data.replay_kernels import STEP
from sounder._learning.sources import ReplaySource

GAMMA = 0.9


class Numbered(gym.Env):
    """Every observation has a number of its own. Episodes end both ways, some after one step."""

    action_space = Discrete(3)

    def __init__(self, shape=(2,), dtype=np.float32, raises=False):
        self.observation_space, self.raises = Box(0, 255, shape, dtype), raises

    def observe(self):
        observation = self.np_random.integers(256, size=self.observation_space.shape)
        return observation.astype(self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {"action_mask": np.array([1, 1, 0], np.int8)}

    def step(self, action):
        luck = self.np_random.random()
        if self.raises and luck > 0.97:
            raise RuntimeError("lost the simulator")
        mask = np.array([1, luck < 0.6, luck > 0.3], np.int8)
        return self.observe(), self.np_random.normal(), luck < 0.1, 0.1 <= luck < 0.2, {"action_mask": mask}


def flat(observation):
    parts = [observation["b"], observation["a"]] if isinstance(observation, dict) else [observation]
    return tuple(np.concatenate([np.ravel(part) for part in parts]).tolist())


def logged(make, episodes):
    """Each episode is a list of (observation, action, reward, terminated, successor, its mask)."""

    class Logged(gym.Wrapper):
        def reset(self, **arguments):
            self.last, info = self.env.reset(**arguments)
            episodes.append(steps := [])
            self.steps = steps
            return self.last, info

        def step(self, action):
            result = observation, reward, terminated, _, info = self.env.step(action)
            self.steps.append(
                (flat(self.last), action, reward, terminated, flat(observation), info["action_mask"])
            )
            self.last = observation
            return result

    return lambda: Logged(make())


@pytest.fixture
def states(monkeypatch):
    opened, original = [], ReplaySource.__init__

    def recorded(self, *arguments):
        opened.append(self)
        original(self, *arguments)

    monkeypatch.setattr(ReplaySource, "__init__", recorded)
    monkeypatch.setattr(Replay, "free", lambda self: None)  # The tests read the buffer after its run.
    return opened


def collect(env, size, states, steps=1600, **options):
    algo = pinned("dqn", replay_size=size, warmup=10**6, normalize_rewards=False, rollout=5)
    train(env, algo, steps, envs=3, **options)
    return states[-1]


def drawn(state, span, count=600):
    network = state._run.policy.network
    minibatches = state._drawn = Minibatches(
        network.architecture.interface, network.architecture.features, network.state, {}, span, count
    )
    assert state._fill(state.replay, slice(count), np.random.default_rng(0), GAMMA, span.n_step)
    arrays = minibatches.arrays
    return arrays | {"seen": np.concatenate([arrays["features"], arrays["pixels"]], 2)}


def literal_return(episode, t, n_step):
    """The rewards, the discount of what follows, and the last step."""
    steps = episode[t : t + n_step]
    total = sum(GAMMA**k * step[2] for k, step in enumerate(steps))
    return total, 0 if steps[-1][3] else GAMMA ** len(steps), steps[-1]


def places_in(episodes):
    return {step[0]: (episode, t) for episode in episodes for t, step in enumerate(episode)}


def channels_last():
    stacked = FrameStackObservation(Numbered((6, 6), np.uint8), 4)
    return TransformObservation(stacked, lambda x: np.moveaxis(x, 0, 2), Box(0, 255, (6, 6, 4), np.uint8))


def beside_a_vector():
    stacked = FrameStackObservation(Numbered((6, 6), np.uint8), 4)
    space = Dict(a=stacked.observation_space, b=Box(0, 255, (6,)))
    return TransformObservation(stacked, lambda x: {"a": x, "b": x[-1, 0].astype("f")}, space)


def sometimes_shuffled():
    stacked, count = FrameStackObservation(Numbered((6,)), 3), iter(range(10**6))
    return TransformObservation(stacked, lambda x: x[::-1] if next(count) % 9 == 8 else x, None)


KINDS = {
    "vector": (lambda: Numbered((6,)), 6 * 4),
    "colours": (lambda: Numbered((3, 6, 6), np.uint8), 108),
    "stacked vectors": (lambda: FrameStackObservation(Numbered((6,)), 3, padding_type="zero"), 6 * 4),
    "stacked frames": (lambda: FrameStackObservation(Numbered((6, 6), np.uint8), 4), 36),
    "stacked colours": (lambda: FrameStackObservation(Numbered((3, 6, 6), np.uint8), 2), 108),
    "channels last": (channels_last, 36),
    "beside a vector": (beside_a_vector, 36 + 6 * 4),
    "not always a stack": (sometimes_shuffled, 6 * 4),
}


def assert_like_the_list(state, episodes, n_step):
    found, places = drawn(state, Span(n_step)), places_in(episodes)
    for n, observation in enumerate(found["seen"][0].tolist()):
        episode, t = places[tuple(observation)]
        total, discount, last = literal_return(episode, t, n_step)
        assert (found["actions"][0, n, 0], tuple(found["seen"][1, n].tolist())) == (episode[t][1], last[4])
        assert (found["rewards"][0, n, 0], found["discounts"][0, n, 0]) == pytest.approx(
            (total, discount), abs=1e-5
        )
        assert discount == 0 or found["masks"][1, n].tolist() == last[5].astype(bool).tolist()
    return found


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_buffer_that_wraps_many_times_gives_what_a_list_does_and_holds_each_frame_once(kind, states):
    episodes, (make, frame_bytes) = [], KINDS[kind]
    state = collect(logged(make, episodes), 97, states, seed=3)
    assert state.replay.written > 15 * len(state.replay) == 15 * 97
    assert sum(x[0].nbytes for name, x in state.replay.columns.items() if "piece" in name) == frame_bytes
    for n_step in (1, 4):
        assert_like_the_list(state, episodes, n_step)


@pytest.mark.parametrize("kind", ["vector", "stacked frames"])
def test_steps_that_are_borrowed_from_rollouts_with_gaps_give_what_a_list_does(kind, states, monkeypatch):
    episodes, make = [], KINDS[kind][0]
    state, lost = collect(logged(make, episodes), 5000, states, steps=60), []
    monkeypatch.setattr(batch_module, "_FINAL_BYTES", 1)  # Steps then share the room for a final observation.

    def lend(update):
        batch, number = update._hooks._trainer.batches[0], update.steps // 64
        if number % 5:
            state.borrow(batch, "ppo", number)
            lost.append(batch.lost_finals().sum())

    train(logged(make, episodes), "ppo", 1280, seed=5, on_update=lend)
    assert sum(lost) > 0
    assert np.count_nonzero(state.replay.columns["kind"] == STEP) == 60 + 16 * 64 - sum(lost)
    found, places = drawn(state, Span(1), 3000), places_in(episodes)
    for n, observation in enumerate(found["seen"][0].tolist()):
        episode, t = places[tuple(observation)]
        _, action, reward, terminated, successor, _ = episode[t]
        assert (found["actions"][0, n, 0], found["rewards"][0, n, 0]) == pytest.approx((action, reward))
        assert found["discounts"][0, n, 0] == pytest.approx(GAMMA * (not terminated))
        assert terminated or tuple(found["seen"][1, n].tolist()) == successor


def test_every_step_is_drawn_about_equally_often(states):
    episodes = []
    state = collect(logged(lambda: Numbered((6,)), episodes), 1000, states, steps=60)
    _, counts = np.unique(drawn(state, Span(2), 60_000)["seen"][0], axis=0, return_counts=True)
    assert len(counts) == np.count_nonzero(state.replay.columns["kind"] == STEP) == 60
    assert 850 < counts.min() <= counts.max() < 1150


@pytest.mark.parametrize("mode", AutoresetMode)
def test_so_it_does_from_a_vector_under_every_autoreset(mode, states):
    episodes = []
    make = logged(lambda: Numbered((6,)), episodes)
    env = sounder.Vectorized(lambda count: SyncVectorEnv([make] * count, autoreset_mode=mode))
    assert_like_the_list(collect(env, 200, states), episodes, 3)


def test_so_it_does_when_environments_fail(states):
    episodes = []
    state = collect(
        logged(lambda: Numbered((6,), raises=True), episodes), 300, states, on_env_error="restart"
    )
    assert_like_the_list(state, episodes, 3)


def test_sequences_follow_one_environment_and_learn_only_after_the_burn_in_or_a_start(states):
    episodes, span = [], Span(n_step=3, sequence=5, burn_in=2)
    state = collect(logged(lambda: Numbered((6,)), episodes), 150, states, model=small(memory="gru"))
    found, places = drawn(state, span, 200), places_in(episodes)
    valid, starts = found["valid"][..., 0], found["starts"][..., 0]
    assert not valid[-1].any()
    assert (valid[:2] <= np.logical_or.accumulate(starts[:2])).all()
    assert 0.6 < valid[2:-1].mean() < 0.9  # The rest are last observations, and the ends of the buffer.
    for time, n in np.argwhere(valid):
        episode, t = places[tuple(found["seen"][time, n].tolist())]
        total, discount, last = literal_return(episode, t, min(3, span.times - 1 - time))
        weights = found["discounts"][time, n]
        assert (starts[time, n], found["actions"][time, n, 0]) == (t == 0, episode[t][1])
        assert (found["rewards"][time, n, 0], weights.sum()) == pytest.approx((total, discount), abs=1e-5)
        assert discount == 0 or tuple(found["seen"][time + 1 + weights.argmax(), n].tolist()) == last[4]
    assert np.abs(found["states"][0, ~starts[0]]).max(1).min() > 0


def test_a_size_that_cannot_fit_is_refused_at_the_start_with_the_figure(tmp_path):
    with pytest.raises(
        sounder.ConfigError, match=r"10,000,000,000,000 observations would take 370,000.0 GB.*replay_size"
    ):
        train(Numbered, pinned("dqn", replay_size=10**13), out=tmp_path / "run")
    assert not (tmp_path / "run" / "config.toml").exists()


def contents(state):
    return state.replay.oldest, state.replay.written, state.replay.since(state.replay.oldest)


def resumed(folder, states, env=Numbered, **settings):
    sounder.resume(folder, env=env, progress=False, **settings)
    return states[-1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vector", "stacked frames"])
def test_a_resumed_run_has_the_buffer_whole_and_no_row_is_written_twice(kind, states, tmp_path, monkeypatch):
    monkeypatch.setattr("sounder._learning.sources._FILE_BYTES", 4000)
    env = KINDS[kind][0]
    before = collect(env, 200, states, steps=900, out=tmp_path, checkpoint_seconds=0, keep_checkpoints=2)
    after = resumed(tmp_path, states, env)
    np.testing.assert_equal(contents(after), contents(before))
    np.testing.assert_equal(drawn(after, Span(3)), drawn(before, Span(3)))
    edges = [tuple(map(int, path.stem.split("-"))) for path in sorted((tmp_path / "replay").iterdir())]
    assert [first for first, _ in edges[1:]] == [end for _, end in edges[:-1]]
    assert 200 <= edges[-1][1] - edges[0][0] < 400


@pytest.mark.slow
def test_a_buffer_goes_on_at_another_size_with_other_environments(states, tmp_path):
    episodes = []
    env = logged(lambda: Numbered((6,)), episodes)
    collect(env, 500, states, out=tmp_path)
    assert len(resumed(tmp_path, states, env, replay_size=300).replay) == 300
    state = resumed(tmp_path, states, env, replay_size=2000, steps=2000, envs=5)
    assert 500 + 400 < len(state.replay) < 1200
    assert_like_the_list(state, episodes, 3)


def test_an_earlier_checkpoint_has_its_own_buffer(states, tmp_path):
    earlier = contents(collect(Numbered, 300, states, steps=600, out=tmp_path))
    resumed(tmp_path, states, steps=1200)
    (sorted((tmp_path / "checkpoints").glob("0*"))[-1] / "state.json").write_text("{")
    with pytest.warns(UserWarning, match="Using the checkpoint at step 600"):
        np.testing.assert_equal(contents(resumed(tmp_path, states, steps=600)), earlier)


@pytest.mark.parametrize("lost", [slice(1, 2), slice(-1, None), slice(None)])
def test_a_run_goes_on_without_the_files_that_are_damaged(lost, states, tmp_path, monkeypatch):
    monkeypatch.setattr("sounder._learning.sources._FILE_BYTES", 4000)
    episodes = []
    env = logged(lambda: Numbered((6,)), episodes)
    collect(env, 5000, states, steps=600, out=tmp_path)
    for path in sorted((tmp_path / "replay").iterdir())[lost]:
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.warns(UserWarning, match="damaged") as heard:
        state = resumed(tmp_path, states, env, steps=900)
    assert "of its replay buffer's" in str(heard[-1].message)
    assert_like_the_list(state, episodes, 2)
