"""Evaluation with a camera: the episodes of `evaluate`, with each frame handed to a screen."""

import contextlib
import copy
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from sounder._compiled_env import Position
from sounder._envs.source import Source
from sounder._envs.turns import is_game
from sounder._rollout.evaluation import Evaluator, Player
from sounder._rollout.outcomes import Evaluation
from sounder.errors import ConfigError

Show = Callable[[np.ndarray, float], None]
"""Takes a `[height, width, 3]` uint8 frame, and the frames a second of real time."""

_USUAL_FPS, _ATARI_FPS = 30, 60
_ATARI_SCREEN = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
_SHORTEST_SIDE = 320


def _picture(frame: Any, source: Source) -> np.ndarray:
    """Return whatever an environment drew, as RGB that is large enough to see."""
    frame = np.asarray(frame[0] if source.vectorized and isinstance(frame, tuple | list) else frame)
    if frame.ndim == 2:
        frame = frame[..., None]
    if frame.ndim != 3 or frame.shape[2] not in (1, 3, 4) or frame.dtype.kind not in "biuf" or not frame.size:
        found = f"an array of shape {frame.shape}" if frame.ndim else f"{frame.item()!r:.60}"
        raise ConfigError(
            f"{source.name} draws no picture: render() gave {found}. With render_mode='rgb_array' it must "
            "return a [height, width, 3] array of uint8."
        )
    if frame.dtype.kind in "bf" and frame.max() <= 1:
        frame = frame * 255.0
    frame = np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)).clip(0, 255).astype(np.uint8)
    zoom = max(1, min(-(-_SHORTEST_SIDE // min(frame.shape[:2])), 4 * _SHORTEST_SIDE // max(frame.shape[:2])))
    return frame.repeat(zoom, 0).repeat(zoom, 1) if zoom > 1 else frame


class _OnCamera:
    """A `step` that is filmed. The copies that a search plays on have the plain one."""

    def __init__(self, filmed: Callable[[Any], Any], plain: Callable[[Any], Any]) -> None:
        self._filmed, self._plain = filmed, plain

    def __call__(self, action: Any) -> Any:
        return self._filmed(action)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._plain, memo)


def _filmed(source: Source, show: Show, *count: int) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*render_mode")  # `_picture` says it better.
            env = source.make(*count, render_mode="rgb_array")
    except TypeError:  # It takes no render_mode. Any other mistake comes up again.
        env = source.make(*count)
        with contextlib.suppress(AttributeError):
            getattr(env, "unwrapped", env).render_mode = "rgb_array"
    fps = getattr(env, "metadata", {}).get("render_fps") or _USUAL_FPS
    step, starting = env.step, True

    def film() -> None:
        try:
            frame = env.render() if hasattr(env, "render") else None
        except NotImplementedError:
            frame = None
        show(_picture(frame, source), fps)

    def filmed_step(action: Any) -> Any:
        nonlocal starting
        if action is None:  # An agent of a turn-based game is leaving.
            step(action)
            starting = not env.agents
            return None
        if starting:
            film()
        result = step(action)
        if isinstance(result, Position):
            starting = not result.due
        else:
            starting = not env.agents if is_game(env) else any(np.any(flag) for flag in result[2:-1])
        film()
        return result

    env.step = _OnCamera(filmed_step, step)
    return env


def _filmed_atari(source: Source, show: Show, count: int) -> Any:
    """ale-py's vector environment cannot render, so a twin in colour gets the same seed and actions."""
    env, twin = source.make(count), source.make(count, **_ATARI_SCREEN)
    step, reset, fps = env.step, env.reset, _ATARI_FPS / source.kwargs.get("frameskip", 4)

    def reset_both(**arguments: Any) -> Any:
        twin.reset(**arguments)
        return reset(**arguments)

    def step_both(actions: np.ndarray) -> Any:
        frames, _, terminated, truncated, _ = twin.step(actions)
        if not (terminated[0] or truncated[0]):  # Otherwise the frame is the next game's.
            show(_picture(frames[0, 0], source), fps)
        return step(actions)

    env.step, env.reset = step_both, reset_both
    return env


def watch(
    player: Player,
    source: Source,
    show: Show,
    *,
    episodes: int,
    seed: int,
    deterministic: bool | None,
    max_steps: int,
) -> Evaluation:
    # Many environments draw with pygame, which would greet on stdout and look for a sound card.
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    make = functools.partial(_filmed_atari if source.atari else _filmed, source, show)
    filmed = dataclasses.replace(source, make=make, compiled=False)
    with contextlib.closing(Evaluator(filmed, episodes, seed, at_once=1)) as evaluator:
        # Varying a match takes trial games, which would be shown too.
        return evaluator.run(player, deterministic, max_steps, opening=0)
