import gymnasium as gym
import numpy as np
import pytest
from toy_training import batches_of, joined, pinned, small, train

import sounder
from sounder import Atari, ConfigError
from sounder._envs.source import resolve

pytest.importorskip("ale_py")

SPACE_INVADERS = "SpaceInvadersNoFrameskip-v4"
FROZEN = pinned("a2c", lr=0, rollout=200, normalize_rewards=False, gamma=0)


@pytest.mark.parametrize(("game", "sticky"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0)])
def test_an_id_keeps_its_own_sticky_actions(game, sticky):
    assert resolve(game).make.keywords["repeat_action_probability"] == sticky


@pytest.mark.slow
def test_scores_are_of_whole_games_and_unclipped_while_learning_sees_lives_and_clipped_rewards():
    targets, batches = [], []
    run = train(
        Atari(SPACE_INVADERS, size=16, stack=1, episodic_life=True),
        FROZEN,
        1200,
        envs=1,
        on_update=lambda update: batches.append(update.batch),
        extra_loss=lambda context: targets.append(context.returns.numpy()),
    )
    rewards, lives_lost = joined(batches, "rewards")[:, 0], np.flatnonzero(joined(batches, "terminated"))
    assert batches[0].observations.dtype == np.uint8
    assert rewards.max() >= 5
    np.testing.assert_allclose(np.concatenate(targets), rewards.clip(-1, 1), atol=1e-5)
    game_ends = lives_lost[2::3]  # A game has three lives.
    assert run.metrics[-1]["episodes"] == len(game_ends) > 0
    assert run.metrics[-1]["return_mean"] == pytest.approx(
        rewards[: game_ends[-1] + 1].sum() / len(game_ends)
    )


def test_the_frame_limit_truncates():
    limit = {"max_num_frames_per_episode": 200}
    (batch,) = batches_of(Atari("ALE/Pong-v5", size=16), FROZEN, 200, envs=1, env_kwargs=limit)
    assert batch.truncated.sum() >= 4
    assert not batch.terminated.any()


@pytest.mark.slow
def test_a_saved_agent_brings_its_preprocessing(tmp_path):
    run = train(Atari("PongNoFrameskip-v4", size=42, stack=2), "a3c", 16, envs=2)
    agent = sounder.load(run.agent.save(tmp_path / "pong.safetensors"))
    assert agent.observation_space.shape == (2, 42, 42)
    with pytest.warns(UserWarning, match="max_steps"):
        result = sounder.evaluate(agent, "PongNoFrameskip-v4", episodes=2, max_steps=120)
    assert max(result.returns) < 0


def test_an_agent_clips_its_reward_feedback_as_training_did():
    agent = train(Atari(SPACE_INVADERS, size=16), "a2c", 8, envs=1, model=small(feedback=True)).agent
    frame = np.zeros(agent.observation_space.shape, np.uint8)
    agent.act(frame)
    assert agent.value(frame, reward=30) == agent.value(frame, reward=1) != agent.value(frame, reward=0)


def test_only_atari_games_take_atari_settings():
    with pytest.raises(ConfigError, match="not an Atari game"):
        train(Atari("CartPole-v1"))


@pytest.fixture
def own_id():
    def register(**kwargs):
        gym.register("Own-v0", "ale_py.env:AtariEnv", kwargs={"game": "pong", **kwargs})
        return "Own-v0"

    yield register
    gym.registry.pop("Own-v0", None)


def test_a_game_keeps_the_observations_that_it_was_asked_for(own_id):
    for source in (resolve(own_id(obs_type="ram")), resolve("ALE/Pong-v5", {"obs_type": "ram"})):
        assert source.make().observation_space.shape == (128,)
    with pytest.raises(ConfigError, match="Pass the plain id"):
        resolve(Atari("Own-v0"))


def test_another_difficulty_is_played_with_the_same_preprocessing(own_id):
    def frames(source):
        env = source.make(1)
        env.reset(seed=0)
        return [env.step(np.zeros(1, int))[0][0] for _ in range(20)][-1].astype(int)

    fixed = {"noop_max": 0, "repeat_action_probability": 0.0}
    stock = frames(resolve("ALE/Pong-v5", fixed))
    same, harder = (
        frames(resolve("ALE/Pong-v5", fixed | {"difficulty": 0})),
        frames(resolve(own_id(difficulty=1), fixed)),
    )
    assert np.abs(same - stock).mean() < 0.5
    assert (harder != same).any()  # The paddle is shorter.
