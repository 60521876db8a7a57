import signal
from pathlib import Path

import numpy as np
import pytest

import sounder
from sounder._envs.source import resolve
from sounder._tools.video.watch import watch

ffmpeg = pytest.importorskip("imageio_ffmpeg")

DRAWN = """
class Drawn(Match):
    metadata = {"render_fps": 10}

    def action_masks(self):
        return [True, self.time != 2]

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((7, 9, 3), (50 * self.time, 0, 200), np.uint8)
"""


@pytest.fixture
def trained(command):
    Path("envs.py").write_text(Path("envs.py").read_text() + DRAWN)
    assert (
        command("train a2c envs.py:Drawn --steps 300 --workers 1 --memory lstm --feedback --out run")[0] == 0
    )


def frames_in(file):
    reader = ffmpeg.read_frames(file)
    width, height = next(reader)["size"]
    return np.array([np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader])


@pytest.mark.parametrize("file", ["videos/out.mp4", "out.gif"])
def test_a_video_shows_each_step_of_the_episodes_that_eval_scores(command, trained, file):
    flags = "run --env envs.py:Drawn --episodes 2 --seed 3"
    code, out, _ = command(f"watch {flags} --video {file}")
    assert (code, out) == (0, f"{command(f'eval {flags}')[1]}Wrote {file}\n")
    frames = frames_in(file)
    assert min(frames.shape[1:3]) >= 320
    np.testing.assert_allclose(frames[:, 100, 100], [(50 * t, 0, 200) for t in range(5)] * 2, atol=6)


@pytest.mark.slow
def test_ctrl_c_keeps_the_video_so_far(trained, interrupt):
    def encoding():
        return any(file.stat().st_size for file in Path().glob(".*.mp4"))

    words = "watch run --env envs.py:Drawn --episodes 1M --video out.mp4"
    assert interrupt(words, encoding, signal.SIGINT) == (130, "")
    np.testing.assert_allclose(frames_in("out.mp4")[0, 100, 100], (0, 0, 200), atol=6)


def test_the_window_shows_frames_until_it_is_closed(command, trained, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    pygame, reds = pytest.importorskip("pygame"), []

    def flip():
        reds.append(pygame.display.get_surface().get_at((5, 5)).r)
        if len(reds) == 7:
            pygame.event.post(pygame.event.Event(pygame.QUIT))

    monkeypatch.setattr(pygame.display, "flip", flip)
    assert command("watch run --env envs.py:Drawn --fps 1000")[0] == 0
    assert reds == [0, 50, 100, 150, 200, 0, 50]


def test_mistakes_are_named_and_spare_an_older_video(command):
    command("train a2c envs.py:Match --steps 100 --workers 1 --out run")
    Path("old.mp4").write_text("precious")
    assert "draws no picture" in command("watch run --env envs.py:Match --video old.mp4")[2]
    assert ".mp4 or .gif" in command("watch run --env envs.py:Match --video out.avi")[2]
    assert "--env" in command("watch run --video old.mp4")[2]
    assert Path("old.mp4").read_text() == "precious"
    assert not list(Path().glob(".*"))


@pytest.mark.slow
def test_atari_is_shown_in_colour_and_in_step_with_the_game_played():
    pytest.importorskip("ale_py")
    game = sounder.Atari("ALE/Pong-v5", size=42)
    agent = sounder.train(game, sounder.A2C(rollout=2), steps=2, envs=1, workers=1, progress=False).agent
    source, frames, seen = resolve(game), [], []

    def make(count, **options):
        env = source.make(count, **options)
        if not options:
            step = env.step
            env.step = lambda actions: (result := step(actions), seen.append(result[0][0, -1].copy()))[0]
        return env

    spied = type(source)(**vars(source) | {"make": make})
    options = {"episodes": 1, "seed": 0, "deterministic": False, "max_steps": 120}
    watch(agent._policy, spied, lambda frame, fps: frames.append(frame), **options)
    assert np.shape(frames) == (120, 420, 320, 3)
    assert frames[-1][200, 160].tolist() == [144, 72, 17]  # Pong's brown.
    # The paddle that the agent moves, with sticky actions, is at the same height in both.
    shown = [np.argmax(frame[70:380, 282, 1].astype(int).reshape(-1, 10).sum(1)) for frame in frames[30:]]
    played = [np.argmax(frame[7:38, 37]) for frame in seen[30:]]
    assert len(set(played)) > 5
    assert np.abs(np.subtract(shown, played)).max() <= 3
