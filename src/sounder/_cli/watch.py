"""`sounder watch RUN`."""

import argparse
import contextlib
from pathlib import Path

from sounder._cli import saved_agent
from sounder._config import schema
from sounder._envs.source import resolve
from sounder._rollout.mapping import player_of
from sounder._rollout.outcomes import MAX_STEPS
from sounder._tools.video.screens import Closed, Video, Viewer


def configure(parser: argparse.ArgumentParser) -> None:
    saved_agent.add_play(parser)
    parser.add_argument("--video", metavar="FILE", help="record an .mp4 or .gif, which needs no screen")
    parser.add_argument("--episodes", help="episodes to play (default: 5, or 1 for a video)")
    parser.add_argument("--fps", help="steps shown in a second (default: the environment's own pace)")


def run(arguments: argparse.Namespace) -> int:
    from sounder._tools.video.watch import watch  # It loads the kernels, which --help need not.

    read, whole = schema.read, schema.integer()
    episodes = read("episodes", whole, arguments.episodes or (1 if arguments.video else 5))
    seed = read("seed", schema.integer(0), arguments.seed)
    cap = read("max_steps", whole, arguments.max_steps or MAX_STEPS)
    fps = arguments.fps and read("fps", schema.number(0.1, 1000), arguments.fps)
    player = player_of(saved_agent.player(arguments))
    source = resolve(*saved_agent.env(arguments), getattr(player, "atari", None))
    screen = Video(Path(arguments.video).expanduser(), fps) if arguments.video else Viewer(source.name, fps)
    with contextlib.closing(screen), contextlib.suppress(Closed):
        options = {"episodes": episodes, "seed": seed, "deterministic": arguments.deterministic}
        print(watch(player, source, screen.show, max_steps=cap, **options))
    if arguments.video:
        print(f"Wrote {arguments.video}")
    return 0
