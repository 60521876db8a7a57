"""Measure the speed of a user's own networks.

The method is that of benchmarks.speed, and own/networks.py has the modules. The residual MLP is a separate actor and
critic, each with two blocks of width 64, LayerNorm and GELU. The transformer is one shared TransformerEncoderLayer over
CartPole's four numbers, of width 32, with two heads and a feed-forward width of 64. Sounder trains each until it
reaches 475, the first on three seeds and the second on one.

Stable-Baselines3 trains the same classes as its whole policy, with no extractor or distribution object around them. It
runs both eagerly and with acting and the gradient step's forward and backward passes under torch.compile. Its trials
are three windows of one run.

Pong has the example's settings, and 8,000 steps in a trial. Lowering is how much longer a run of one update takes with
the transformer than with the built-in network, in a process that has imported PyTorch and loaded the kernels.
"""

import sys

from benchmarks.own.cases import CASES
from benchmarks.speed.command import main

if __name__ == "__main__":
    sys.exit(main("own", __doc__, CASES))
