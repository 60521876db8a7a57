"""Runs other searchers on the benchmark's problems, in an environment that has Optuna and Nevergrad."""

import time
from importlib import metadata
from typing import Any

import numpy as np

from benchmarks.search.problems import PROBLEMS, Problem

CPU_SECONDS = 60
"""What a peer gets for a seed. Process CPU time, so that a busy machine takes nothing from it."""


class Random:
    package = "numpy"

    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem, self._generator = problem, np.random.default_rng(seed)

    def ask(self) -> np.ndarray:
        if self._problem.options is None:
            return self._generator.permutation(self._problem.length)
        return self._generator.integers(self._problem.options, size=self._problem.length)

    def tell(self, score: float) -> None:
        pass


class TPE:
    """Multivariate, which here is both faster and better. A tour is the order of 20 real numbers."""

    package = "optuna"

    def __init__(self, problem: Problem, seed: int) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._names, self._options = [str(place) for place in range(problem.length)], problem.options

    def ask(self) -> np.ndarray:
        trial = self._trial = self._study.ask()
        if self._options is None:
            return np.argsort([trial.suggest_float(name, 0, 1) for name in self._names])
        return np.array([trial.suggest_categorical(name, range(self._options)) for name in self._names])

    def tell(self, score: float) -> None:
        self._study.tell(self._trial, score)


class Nevergrad:
    """NGOpt, told when the score is noisy, with the better of its two encodings of a choice in each case."""

    package = "nevergrad"

    def __init__(self, problem: Problem, seed: int) -> None:
        import nevergrad as ng

        # Its metamodel calls float() on an array of one element, which NumPy 2.4 no longer allows.
        ng.optimization.metamodel.float = lambda value: float(np.asarray(value).item())
        self._ordering = problem.options is None
        if problem.options is None:
            space = ng.p.Array(shape=(problem.length,))
        elif problem.noisy:
            space = ng.p.Choice(range(problem.options), repetitions=problem.length)
        else:
            space = ng.p.TransitionChoice(range(problem.options), repetitions=problem.length, ordered=False)
        space.function.deterministic = not problem.noisy
        space.random_state.seed(seed)
        np.random.seed(seed)
        self._optimizer = ng.optimizers.NGOpt(space, budget=problem.budget)

    def ask(self) -> np.ndarray:
        self._candidate = self._optimizer.ask()
        return self._decode(self._candidate)

    def tell(self, score: float) -> None:
        self._optimizer.tell(self._candidate, -score)

    def recommend(self) -> np.ndarray:
        return self._decode(self._optimizer.recommend())

    def _decode(self, candidate: Any) -> np.ndarray:
        return np.argsort(candidate.value) if self._ordering else np.array(candidate.value)


PEERS: dict[str, Any] = {"random": Random, "tpe": TPE, "nevergrad": Nevergrad}


def run(peer: str, name: str, seed: int, cpu_seconds: float = CPU_SECONDS) -> dict[str, Any]:
    """The true score of each answer that a peer can give, and what it took."""
    problem = PROBLEMS[name](seed)
    searcher = PEERS[peer](problem, seed)
    choices: list[np.ndarray] = []
    scores: list[float] = []
    start = time.process_time()
    while len(scores) < problem.budget and time.process_time() - start < cpu_seconds:
        choices.append(searcher.ask())
        scores.append(problem.score(choices[-1]))
        searcher.tell(scores[-1])
    seconds = time.process_time() - start
    answers = {"best": choices[int(np.argmax(scores))]}
    if problem.noisy:
        # The best noisy score is mostly luck, so a peer also gets answers that average, as `mode` does.
        best_tenth = np.array(choices)[np.argsort(scores)[-len(scores) // 10 :]]
        answers["consensus"] = np.array([np.bincount(column).argmax() for column in best_tenth.T])
        if hasattr(searcher, "recommend"):
            answers["recommended"] = searcher.recommend()
    return {
        "seed": seed,
        "version": metadata.version(searcher.package),
        "evaluations": len(scores),
        "cpu_seconds": round(seconds, 3),
        "answers": {kind: problem.truth(choice) for kind, choice in answers.items()},
    }
