"""Measure a user's own training loop, eager and compiled."""

import sys

from benchmarks.loops.cases import CASES
from benchmarks.speed.command import main

if __name__ == "__main__":
    sys.exit(main("loops", __doc__, CASES))
