"""Measure Sounder's speed beside its peers'."""

import sys

from benchmarks.speed.cases import CASES
from benchmarks.speed.command import main

if __name__ == "__main__":
    sys.exit(main("speed", __doc__, CASES))
