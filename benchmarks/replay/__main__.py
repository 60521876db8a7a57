"""Measure the speed of SAC and DQN.

Every side has the paper's SAC or plain DQN, with ReLU layers and no normalisation. Sounder, Stable-Baselines3 and SBX
take a rollout in each of 4 environments and then make their updates, whereas RLtools makes one after each step.
Stable-Baselines3's DQN copies its target network now and then, and Sounder's moves it at every update.
"""

import sys

from benchmarks.replay.cases import CASES
from benchmarks.speed.command import main

if __name__ == "__main__":
    sys.exit(main("replay", __doc__, CASES))
