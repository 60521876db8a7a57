"""Three agents learn to cover three landmarks without bumping into each other. Needs `pip install mpe2`."""

import argparse

from mpe2 import simple_spread_v4

import sounder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a small budget")
steps, episodes = (1_000, 3) if parser.parse_args().quick else (500_000, 100)

env = simple_spread_v4.parallel_env
# The agents have equal spaces, so they share one policy. Its critic sees the whole state.
run = sounder.train(env, sounder.PPO(central_critic=True), steps=steps)

print("At random:", sounder.evaluate("random", env, episodes=episodes))
for name, result in sounder.evaluate(run.agents, env, episodes=episodes).by_agent.items():
    print(f"{name}: {result}")
