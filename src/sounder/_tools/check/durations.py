"""Whether the times that steps take can be discounted by, and whether that would matter."""

import contextlib
import time
from collections.abc import Collection
from typing import Any

import numpy as np

from sounder._health.findings import Finding
from sounder._tools.check.player import Ending, Player, Subject
from sounder._tools.check.report import CheckReport
from sounder.errors import EnvError

_MOST_STEPS, _SHARE_OF_THE_TIME = 2_000, 0.25
_USUAL_NAMES = ("dt", "duration", "delta_t", "time_delta")
_FEWEST_TO_JUDGE, _FEWEST_EPISODES = 20, 4


def likely_name(info_keys: Collection[Any]) -> str | None:
    return next((name for name in _USUAL_NAMES if name in info_keys), None)


def examine(subject: Subject, name: str, seed: int, seconds: float, report: CheckReport) -> None:
    """Describe the durations that the user has named. One that training would refuse is an error."""
    try:
        taken, endings = _measure(subject, name, seed, seconds, report)
    except EnvError as error:
        report.errors.append(
            Finding("bad_duration", str(error), "Training would stop here.", "Mend this first.")
        )
        return
    if len(taken) < _FEWEST_TO_JUDGE:
        return
    if not taken.any():
        report.warnings.append(
            Finding(
                "no_time_passes",
                f"{name!r} was 0 at each of {len(taken):,} steps.",
                "Nothing would be discounted, so values can grow without end.",
                "Give the time since the last decision, and read the clock before you note it as the last.",
            )
        )
    elif _is_a_clock(taken, report):
        report.warnings.append(
            Finding(
                "duration_is_a_clock",
                f"{name!r} kept rising within each episode, up to {taken.max():,.4g}.",
                "If it is the time of day, later steps are discounted far too much.",
                "Give the time since the last decision.",
            )
        )
    elif np.ptp(taken) and not subject.is_game and _are_cut_at_one_step(endings):
        report.warnings.append(
            Finding(
                "time_limit_in_steps",
                f"Every episode was truncated after {endings[0].length:,} steps, however long those took.",
                "If actions change the durations, the return may fall as the agent gets quicker. The best agent is "
                "then chosen by reward_rate, but target and compare go by the return.",
                "Truncate episodes by the clock, or follow the column reward_rate.",
            )
        )


def suggest(subject: Subject, name: str, seed: int, seconds: float, report: CheckReport) -> None:
    """Say so if a number in `info`, which the user has not named, is fit to be the duration and varies."""
    with contextlib.suppress(EnvError):
        taken, _ = _measure(subject, name, seed, seconds, report)
        if len(taken) and np.ptp(taken) and not _is_a_clock(taken, report):
            report.durations = f"{report.durations}. To discount by it, train with duration={name!r}"


def _measure(
    subject: Subject, name: str, seed: int, seconds: float, report: CheckReport
) -> tuple[np.ndarray, list[Ending]]:
    timed = subject._replace(interfaces=[each.timed_by(name) for each in subject.interfaces])
    taken: list[float] = []
    endings: list[Ending] = []
    deadline = time.monotonic() + _SHARE_OF_THE_TIME * seconds
    with contextlib.closing(Player(timed, seed)) as player:
        for _ in range(min(report.steps, _MOST_STEPS)):
            taken += (step := player.step()).durations
            if step.ending:
                endings.append(step.ending)
            if time.monotonic() > deadline:
                break
    if taken:
        report.durations = (
            f"{name!r} is from {min(taken):,.3g} to {max(taken):,.3g}, and {np.mean(taken):,.3g} in the mean"
        )
    return np.array(taken), endings


def _are_cut_at_one_step(endings: list[Ending]) -> bool:
    lengths = {ending.length for ending in endings}
    return len(endings) >= _FEWEST_EPISODES and len(lengths) == 1 and not any(x.terminated for x in endings)


def _is_a_clock(taken: np.ndarray, report: CheckReport) -> bool:
    """Return whether they fall no more often than episodes end, and mostly rise."""
    changes, ends = np.diff(taken), 1 + np.searchsorted(np.cumsum(report.lengths), len(taken))
    falls, rises = int(np.count_nonzero(changes < 0)), int(np.count_nonzero(changes > 0))
    return bool(rises > max(_FEWEST_TO_JUDGE, 5 * falls) and falls <= 2 * ends)
