"""Measure the speed of SAC and DQN."""

import sys

from benchmarks.replay.cases import CASES
from benchmarks.speed.command import main

if __name__ == "__main__":
    sys.exit(main("replay", __doc__, CASES))
