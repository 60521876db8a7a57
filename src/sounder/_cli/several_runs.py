"""What the commands that make several runs share."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from sounder._system import system


def add_jobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", metavar="N", help="runs at once (default: usable cores / --workers)")


@contextlib.contextmanager
def resumable(out: Path) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        again = system.command_line(["--out", str(out), "--resume", "auto"])
        print(f"Interrupted. To go on, run the same command with {again}", file=sys.stderr)
        raise
