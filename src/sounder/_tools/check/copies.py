"""What only several copies of an environment show: whether seeds work, and whether copies are independent."""

import contextlib
import functools
from typing import Any

from sounder._health.findings import Finding
from sounder._seeding import seed_globals
from sounder._tools.check.player import Player, Subject, digest
from sounder._tools.check.report import CheckReport
from sounder._workers import open_pool
from sounder._workers.pool import Lost
from sounder.errors import EnvError, SounderError

_WORKER_TIMEOUT = 60.0
_USE_THE_SEED = "Call super().reset(seed=seed) in reset, and draw every random number from self.np_random."


def _trace(subject: Subject, steps: int, seed: int, global_seed: int, neighbour: bool = False) -> list[Any]:
    """Return the episodes' starts, then every step, of a new copy. The actions are the same each time."""
    with contextlib.ExitStack() as opened:
        seed_globals(global_seed)
        player = opened.enter_context(contextlib.closing(Player(subject, seed)))
        other = opened.enter_context(contextlib.closing(Player(subject, seed, 1))) if neighbour else None
        trace = []
        for t in range(steps):
            if other:
                other.step()
            seed_globals(global_seed + t + 1)  # Sharing these generators is not the sharing that is sought.
            step = player.step()
            trace.append((digest(step.observations), step.rewards, step.ending))
        return [player.starts, *trace]


def compare(subject: Subject, steps: int, seed: int, report: CheckReport) -> None:
    trace = functools.partial(_trace, subject, steps)
    first, other_globals = trace(seed, 0), 10**6
    repeats = trace(seed, other_globals) == first
    if not repeats and trace(seed, 0) != first:
        report.errors.append(
            Finding(
                "seed_ignored",
                "The same seed and the same actions gave different episodes.",
                "It has an unseeded generator, reads the clock, or keeps state in its class or module.",
                _USE_THE_SEED,
            )
        )
        return
    if not repeats:
        report.warnings.append(
            Finding(
                "global_randomness",
                "Its episodes depend on the global random generators, and not only on its seed.",
                "Sounder seeds those in each worker, so results change with the number of workers.",
                _USE_THE_SEED,
            )
        )
    elif trace(seed + 1000, 0) == first:
        evidence = f"Different seeds gave the same {steps} steps"
        if len(set(first[0])) > 1:
            cause = "It has a seed of its own, so all copies will play the same episodes."
            report.errors.append(
                Finding(
                    "seed_ignored", f"{evidence}, although episodes start differently.", cause, _USE_THE_SEED
                )
            )
        elif not subject.is_game:  # Many a game has no chance in it.
            cause = "That is right if nothing in it is random; otherwise it ignores the seed."
            report.warnings.append(Finding("deterministic", f"{evidence}.", cause, _USE_THE_SEED))
    try:
        shared = trace(seed, 0, neighbour=True) != first
        evidence = "One copy behaved differently while another was being stepped."
    except SounderError as error:
        shared, evidence = True, f"One copy works, but two at once do not. {error}\n"
    if shared:
        report.errors.append(
            Finding(
                "shared_state",
                evidence,
                "Copies share a class attribute, a global, a default argument, a file or a port.",
                "Make all state in __init__. sounder.env_context().index gives each copy its own number.",
            )
        )


class _Visitor:
    def __init__(self, subject: Subject, seed: int) -> None:
        self._player = Player(subject, seed)

    def step(self) -> None:
        self._player.step()

    def close(self) -> None:
        self._player.close()


def send_to_worker(subject: Subject, seed: int, report: CheckReport) -> None:
    try:
        with open_pool("local", 1, timeout=_WORKER_TIMEOUT) as pool:
            pool.start(0, functools.partial(_Visitor, subject, seed))
            pool.submit(0, "step")
            event = pool.receive(_WORKER_TIMEOUT)
        if event is None or isinstance(event, Lost):
            raise EnvError(f"The worker {event.reason if event else 'did not answer'}.")
    except SounderError as error:
        report.workers = 1
        report.errors.append(
            Finding(
                "not_sendable",
                f"It works here, but not in a worker process. {error}\n",
                "It holds something that cannot be pickled, or relies on the state of this process.",
                "Pass its class, or a function that makes everything it needs.",
            )
        )
