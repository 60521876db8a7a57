"""Measure the speed of a user's own networks."""

import sys

from benchmarks.own.cases import CASES
from benchmarks.speed.command import main

if __name__ == "__main__":
    sys.exit(main("own", __doc__, CASES))
