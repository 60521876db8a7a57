"""The SimPy example against its rules, and the overhead of a decision: python -m benchmarks.simulation [overhead].

The example routes jobs to four servers of speeds 4, 2, 1 and 0.5, at a load of 0.8. Default PPO trains for a million
steps with `duration="dt"`, and every router gets the same 200 unseen shifts of 300 jobs. Shortest queue breaks ties for
the fastest server. Shortest expected delay also knows the speeds and the job's size. A seed is clearly ahead of a rule
if the 95% interval of its gain is above zero.
"""

import argparse
import time

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import sounder
from benchmarks import harness
from examples import simpy_queue

_SEEDS, _EPISODES, _UNSEEN = (0, 1, 2), 200, 20_000
_DECISIONS, _REPEATS, _LENGTH = 50_000, 5, 100
_SPACES = Box(0, 1, (6,)), Discrete(4)


def learn(seed):
    """Return each player's minutes for a job, and the agent's gain over each rule with its interval."""
    run = sounder.train(simpy_queue.env, "ppo", duration="dt", seed=seed, workers=1, progress=False)
    players = {"ppo": run.agent, **simpy_queue.RULES}
    compared = sounder.compare(players, simpy_queue.env, episodes=_EPISODES, seed=_UNSEEN)
    return {
        "steps": run.steps,
        "minutes": {name: round(-compared.means[name], 4) for name in players},
        "gain": {name: [round(x, 4) for x in compared.difference("ppo", name)] for name in simpy_queue.RULES},
    }


def _idle(decide, rng):
    observation = np.zeros(6, np.float32)
    for _ in range(_LENGTH):
        decide(observation, reward=1.0, info={"dt": 0.5})


class _Idle(gymnasium.Env):
    """The same nothing, as a class."""

    observation_space, action_space = _SPACES

    def reset(self, *, seed=None, options=None):
        self._observation, self._left = np.zeros(6, np.float32), _LENGTH
        return self._observation.copy(), {"dt": 0.5}

    def step(self, action):
        self._left -= 1
        return self._observation.copy(), 1.0, not self._left, False, {"dt": 0.5}


def _microseconds(env):
    started = time.process_time()
    for _ in range(_DECISIONS // _LENGTH):
        env.reset()
        for _ in range(_LENGTH):
            env.step(0)
    return round(1e6 * (time.process_time() - started) / _DECISIONS, 2)


def overhead():
    """Return the microseconds of processor time for a step that does nothing, with its share of the resets."""
    sides = {"simulation": sounder.Simulation(_idle, *_SPACES), "class": _Idle()}
    return {name: [_microseconds(env) for _ in range(_REPEATS)] for name, env in sides.items()}


def table() -> str:
    results = harness.load("simulation")
    seeds = [results[f"seed {seed}"] for seed in _SEEDS]
    rows = [["PPO", harness.spread([each["minutes"]["ppo"] for each in seeds], "{:.2f}"), None]]
    for name in simpy_queue.RULES:
        ahead = sum(low > 0 for _, low, _ in (each["gain"][name] for each in seeds))
        rows.append([name, f"{seeds[0]['minutes'][name]:.2f}", f"{ahead} of {len(seeds)}"])
    return harness.table(["router", "minutes a job", "seeds clearly ahead"], rows)


def overhead_sentence() -> str:
    timed = harness.load("simulation")["overhead"]
    ours, plain = (np.median(timed[name]) for name in ("simulation", "class"))
    return f"An empty step takes {ours:.1f} µs in a `Simulation`, and {plain:.1f} µs in a `gymnasium.Env`."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["overhead", "learning"], help="overhead or learning")
    cases = parser.parse_args().cases
    if "overhead" in cases:
        harness.save("simulation", "overhead", overhead())
        print(overhead_sentence())
    if "learning" in cases:
        for seed in _SEEDS:
            harness.save("simulation", f"seed {seed}", learn(seed))
        print(table())


if __name__ == "__main__":
    main()
