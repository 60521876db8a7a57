"""Route jobs to servers of different speeds, in a SimPy model that runs its own loop and calls the agent.

Jobs of different sizes arrive at random, and each joins one server's queue for good. Every job costs 1 for each minute
that it spends in the shop. The agent is compared with two usual rules, on shifts that it has not seen. From the command
line:

    sounder train ppo examples/simpy_queue.py:env --duration dt
"""

import argparse

import numpy as np
import simpy
from gymnasium.spaces import Box, Discrete

import sounder

SPEEDS = (4.0, 2.0, 1.0, 0.5)
"""The work that each server does in a minute. A job has 1 in the mean."""
ARRIVALS_A_MINUTE, JOBS = 6.0, 300


def shift(decide, rng):
    """Play one shift, which is over when its last job has left."""
    clock = simpy.Environment()
    servers = [simpy.Resource(clock) for _ in SPEEDS]
    present = [0] * len(SPEEDS)
    waited = changed_at = 0.0

    def count(server, change):
        """Add up the minutes that jobs have spent in the shop, and then let one come or go."""
        nonlocal waited, changed_at
        waited += sum(present) * (clock.now - changed_at)
        changed_at = clock.now
        present[server] += change

    def job(server, size):
        count(server, +1)
        with servers[server].request() as turn:
            yield turn
            yield clock.timeout(size / SPEEDS[server])
        count(server, -1)

    def arrivals():
        nonlocal waited
        for left in range(JOBS, 0, -1):
            gap, size = rng.exponential(1 / ARRIVALS_A_MINUTE), rng.exponential()
            yield clock.timeout(gap)
            count(0, 0)
            cost, waited = waited, 0.0
            server = decide([*present, size, left / JOBS], reward=-cost / JOBS, info={"dt": gap})
            clock.process(job(server, size))

    clock.process(arrivals())
    clock.run()
    return -waited / JOBS  # So a shift's return is minus the minutes that a job spends, in the mean.


env = sounder.Simulation(shift, Box(0, np.inf, (len(SPEEDS) + 2,)), Discrete(len(SPEEDS)))


def shortest_queue(observation):
    """Join the server with the fewest jobs, and of those the fastest."""
    return np.argmin(observation[: len(SPEEDS)])


def shortest_delay(observation):
    """Join the server at which this job can expect to be done first."""
    return np.argmin((observation[: len(SPEEDS)] + observation[len(SPEEDS)]) / SPEEDS)


RULES = {"shortest queue": shortest_queue, "shortest expected delay": shortest_delay}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run")
    quick = parser.parse_args().quick

    run = sounder.train(env, "ppo", duration="dt", steps=2_000 if quick else None)
    print(sounder.compare({"ppo": run.agent, **RULES}, env, episodes=2 if quick else 200, seed=20_000))


if __name__ == "__main__":
    main()
