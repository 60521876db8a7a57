"""Measure the speed of compiled environments.

The method is that of benchmarks.speed, on the bundled tasks. Stepping is under random actions, with resets, and Sounder
writes each step into a batch. rejax runs its whole training as one JAX function, which is timed without its
compilation. Both sides of Inventory play the same episodes, and so take the same steps. Opening is timed in a process
that has loaded the kernels, which are compiled once for a machine. All the cases take 10 minutes.
"""

import sys

from benchmarks.compiled.cases import CASES
from benchmarks.speed.command import main

if __name__ == "__main__":
    sys.exit(main("compiled", __doc__, CASES))
