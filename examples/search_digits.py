"""Search for a small, accurate network for scikit-learn's handwritten digits.

From the command line, with a folder that a killed search resumes from:

    sounder search examples/search_digits.py:score --budget 200 --workers 2 --skip-repeats --out runs/digits
"""

import argparse
import warnings
from typing import Any

from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import sounder

SPACE = {
    "first": [8, 16, 32, 64, 128],
    "second": [None, 8, 16, 32, 64],
    "third": [None, 8, 16, 32],
    "activation": ["relu", "tanh", "logistic"],
    "learning_rate": [3e-4, 1e-3, 3e-3, 1e-2, 3e-2],
    "weight_decay": [1e-5, 1e-3, 1e-1],
    "batch_size": [32, 64, 128],
}

pixels, labels = load_digits(return_X_y=True)
# The search sees validation scores only, so that the test score stays honest.
x, x_test, y, y_test = train_test_split(pixels / 16, labels, test_size=0.2, random_state=0)
x_train, x_validation, y_train, y_validation = train_test_split(x, y, test_size=0.3, random_state=0)


def fit(choice: dict[str, Any]) -> MLPClassifier:
    network = MLPClassifier(
        [width for width in (choice["first"], choice["second"], choice["third"]) if width],
        activation=choice["activation"],
        learning_rate_init=choice["learning_rate"],
        alpha=choice["weight_decay"],
        batch_size=choice["batch_size"],
        max_iter=15,
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return network.fit(x_train, y_train)


def weights(network: MLPClassifier) -> int:
    return sum(layer.size for layer in network.coefs_)


def score(choice: dict[str, Any]) -> float:
    """Validation accuracy, less a percentage point for every 5,000 weights."""
    network = fit(choice)
    return network.score(x_validation, y_validation) - 0.01 * weights(network) / 5000


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Search for a network for handwritten digits.")
    parser.add_argument("--quick", action="store_true", help="a small budget, in one process")
    budget, workers = (16, 1) if parser.parse_args().quick else (200, 2)

    result = sounder.search(score, SPACE, budget=budget, workers=workers, skip_repeats=True, seed=0)

    best = fit(result.best)
    first, last = result.curve[0]["mean"], result.curve[-1]["mean"]
    print(f"Mean score: {first:.3f} in the first batch, {last:.3f} in the last")
    print(f"Best: {result.best}")
    print(f"It has {weights(best):,} weights and a test accuracy of {best.score(x_test, y_test):.1%}")
