"""Measure the speed of compiled environments."""

import sys

from benchmarks.compiled.cases import CASES
from benchmarks.speed.command import main

if __name__ == "__main__":
    sys.exit(main("compiled", __doc__, CASES))
