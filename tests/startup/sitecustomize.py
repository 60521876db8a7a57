"""Every process of the tests runs this first. They are many and short, and mostly import large packages.

At Python's own thresholds, looking for garbage among those packages' objects takes a quarter of such a process.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
