"""Find a short round trip through 20 random cities."""

import argparse

import numpy as np

import sounder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a small budget")
budget = 3_000 if parser.parse_args().quick else 100_000

cities = np.random.default_rng(0).random((20, 2))


def lengths(orders: np.ndarray) -> np.ndarray:
    """The length of each of `[tour, city]` orders. A function this cheap is best given whole batches."""
    stops = cities[orders]
    return np.linalg.norm(stops - np.roll(stops, 1, axis=1), axis=-1).sum(axis=1)


result = sounder.search(lengths, sounder.Permutation(20), budget=budget, maximize=False, batched=True, seed=0)

for point in result.curve[:: len(result.curve) // 8]:
    print(f"{point['evaluations']:>7,} tours: mean {point['mean']:5.2f}, best {point['best']:5.2f}")
print(f"Shortest: {result.best_score:.3f}, by way of {result.best.tolist()}")
