"""Measure this version beside the release."""

import sys

from benchmarks.release.cases import CASES
from benchmarks.speed.command import main

if __name__ == "__main__":
    sys.exit(main("release", __doc__, CASES))
