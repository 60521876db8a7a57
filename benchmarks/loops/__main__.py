"""Measure a user's own training loop, eager and compiled.

Both sides run the same file from examples, on three seeds. For the eager side a plain function stands in for
sounder.compile, with the fastest setup that we found: one thread, fused Adam, inference_mode for acting, and no checks
in distributions. A time leaves out importing PyTorch and the first compilation of kernels. It includes loading them,
tracing, and the checks against PyTorch.

The A3C acts on one observation at a time, so the environment and Python's own work take most of its compiled time.
All the cases take 10 minutes.
"""

import sys

from benchmarks.loops.cases import CASES
from benchmarks.speed.command import main

if __name__ == "__main__":
    sys.exit(main("loops", __doc__, CASES))
