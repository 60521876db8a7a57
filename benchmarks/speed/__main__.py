"""Measure Sounder's speed beside its peers'.

The sides take turns in one invocation, on stock Gymnasium environments, with the same network and settings. Rates are
medians of three and leave out start-up and compilation. Times to a target are medians over seeds. Sounder's timed runs
are long enough to show that they learn. The limit is the rate of two processes that only step a SyncVectorEnv.
Sounder's own loop costs less than that class does, so it can come close.

Each peer has the fastest configuration that we found for two cores, and is installed on first use into a virtual
environment of its own. For Stable-Baselines3 that is one thread, DummyVecEnv, fused Adam and no distribution checks.

DPPO's workers meet at every minibatch. With a small network, moving two gradients between cores takes about as long as
the half minibatch that it saves, so a second worker speeds up only collection. On a busy host the gain can vanish.

The 64 actors have one environment each and rollouts of 32 steps. Their four nodes are network namespaces on the same
two cores, which Ray's processes keep busy, so a step takes longer there than it sleeps. The bytes are those on the wire
between the learner's node and the others, both ways, and most of them are the weights.

The default cases and the extra ones take 20 minutes each. The four nodes need root.
"""

import sys

from benchmarks.speed.cases import CASES
from benchmarks.speed.command import main

if __name__ == "__main__":
    sys.exit(main("speed", __doc__, CASES))
