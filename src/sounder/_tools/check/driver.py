"""`check`: a few seconds of tests on an environment, before a long run."""

import contextlib
import dataclasses
import re
import traceback
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.utils import env_checker, passive_env_checker

from sounder._config import schema
from sounder._envs.base import Placement
from sounder._envs.copying import Instance
from sounder._envs.fixed_size import Handover
from sounder._envs.probing import probe
from sounder._envs.source import Source, resolve
from sounder._health.findings import Finding
from sounder._tools.check import compiled, copies, durations, play
from sounder._tools.check.player import Inspected, Player, Subject
from sounder._tools.check.report import CheckReport
from sounder._training.planning import suggested_workers
from sounder.errors import ConfigError, EnvError

_COMPARED_STEPS, _COMPILED_STEPS = 300, 2_000
_HARMLESS = re.compile("infinity|symmetric and normalized|unconventional shape|not having a spec")
"""Gymnasium's advice about things that Sounder handles."""


def check(
    env: Any,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    duration: str | None = None,
    seconds: float = 2.0,
    seed: int = 0,
    show: bool = True,
) -> CheckReport:
    """Test an environment, named in any way that `train` takes, and print the report unless `show` is False.

    `duration` is as in `train`, and `seconds` limits the random play. A fault in the environment is in the report's
    `errors`, and not raised.

    See docs/not-learning.md#check-an-environment.
    """
    seconds = schema.read("seconds", schema.positive, seconds)
    seed = schema.read("seed", schema.integer(0), seed)
    duration = None if duration is None else schema.read("duration", schema.text, duration)
    source = resolve(env, env_kwargs)
    report = CheckReport(source.name)
    try:
        with contextlib.closing(Handover(source)) as handover:
            _examine(handover.source, duration, seconds, seed, report)
    except (EnvError, ConfigError) as error:
        report.errors.append(
            Finding("env_error", f"{error}\n", "Training would stop here.", "Mend this first.")
        )
    if show:
        print(report)
    return report


def _examine(source: Source, duration: str | None, seconds: float, seed: int, report: CheckReport) -> None:
    seen = probe(source, Placement(range(1), seed, "probe"), timed=True)
    subject = Subject.of(dataclasses.replace(source, compiled=False), seen)
    interface = subject.interfaces[0]
    report.observation_space = _summary(
        [each.observations.space for each in subject.interfaces], seen.is_game
    )
    report.action_space = _summary([each.actions.space for each in subject.interfaces], seen.is_game)
    report.masks = interface.masks if interface.offers_masks else None
    report.parts = interface.parts.order() if interface.dependent_parts else None
    if seen.is_game:
        report.agents = [str(name) for name in seen.agents]
    if seen.compiled or seen.refusal:
        report.compiled = seen.compiled
    if seen.refusal:
        report.warnings.append(
            Finding(
                "not_compiled", seen.refusal, "It trains, but more slowly.", "Mend that, and check again."
            )
        )
    likely = None
    with contextlib.closing(Player(subject, seed, inspect=True)) as player:
        play.play(player, seconds, report)
        if isinstance(player.envs, Inspected):
            likely = durations.likely_name(player.envs.info_keys)
            report.warnings += _ask_gymnasium(player.envs.envs[0])
    if duration:
        durations.examine(subject, duration, seed, seconds, report)
    elif likely:
        durations.suggest(subject, likely, seed, seconds, report)
    assert report.steps_per_second
    step_seconds = seen.step_seconds if seen.compiled else 1 / report.steps_per_second
    report.workers = suggested_workers(interface, step_seconds, seen.compiled)
    if source.size or seen.size > 1:  # Its simulator may allow no second copy to compare with.
        report.workers = 1
        return
    if isinstance(source.make, Instance) and source.make.obstacle:
        report.workers = 1
        report.warnings.append(
            Finding(
                "not_copyable",
                f"This instance cannot be copied ({source.make.obstacle}).",
                "It can be evaluated, but trains only alone, with envs=1.",
                "Pass its class, or a function that makes it.",
            )
        )
        return
    steps = int(min(_COMPARED_STEPS, max(3, report.steps_per_second * seconds / 6)))
    if seen.compiled:
        more = int(min(_COMPILED_STEPS, max(3, report.steps_per_second * seconds / 2)))
        report.errors += compiled.differences(subject, more, seed)
    copies.compare(subject, steps, seed, report)
    copies.send_to_worker(subject, seed, report)


def _summary(spaces: list[Any], counted: bool) -> str:
    alike = Counter(map(str, spaces))
    return "; ".join(f"{count} × {text}" if counted else text for text, count in alike.items())


def _ask_gymnasium(env: Any) -> list[Finding]:
    complaints = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            bare = env.unwrapped if isinstance(env, gymnasium.Env) else env
            env_checker.check_env(bare, skip_render_check=True, skip_close_check=True)
        except Exception as error:
            # The checker ignores masks, so what the environment itself raises may be the checker's fault.
            place = traceback.extract_tb(error.__traceback__)[-1].filename
            if place in (env_checker.__file__, passive_env_checker.__file__):
                complaints.append(str(error))
    complaints += [re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message)) for warning in caught]
    return [
        Finding(
            "gymnasium_checker",
            f"Gymnasium's checker says: {complaint.rstrip('.')}.",
            "It departs from Gymnasium's API.",
            "Wrappers and other libraries may need this mended.",
        )
        for complaint in dict.fromkeys(complaints)
        if not _HARMLESS.search(complaint)
    ]
