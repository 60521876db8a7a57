"""What a spell of random play shows about an environment."""

import time
from collections.abc import Iterator

from sounder._health.findings import Finding
from sounder._specs.interface import MASK_KEY, NO_PICK
from sounder._tools.check.player import Inspected, Player
from sounder._tools.check.report import CheckReport

_MOST_STEPS, _ENOUGH_STEPS, _ENOUGH_EPISODES = 30_000, 2_000, 100
_MASK_LOOKALIKES = ("mask", "masks", "action_masks", "legal_actions", "legal_moves", "valid_actions")


def play(player: Player, seconds: float, report: CheckReport) -> None:
    """Fill in the report's measurements, and what is wrong with them."""
    deadline = time.monotonic() + seconds
    seen: set[float] = set()
    terminated_after: list[int] = []
    while report.steps < (_ENOUGH_STEPS if len(report.returns) >= _ENOUGH_EPISODES else _MOST_STEPS):
        step = player.step()
        seen.update(step.rewards)
        report.steps += 1
        if ending := step.ending:
            report.returns.append(ending.total)
            report.lengths.append(ending.length)
            if ending.terminated:
                terminated_after.append(ending.length)
        if time.monotonic() > deadline:
            break
    report.steps_per_second = report.steps / max(player.seconds, 1e-9)
    # Agents that are alike would only repeat each other's findings.
    report.errors += next(filter(None, (list(each.findings()) for each in player.extremes)), [])
    advice = [NO_PICK] if player.envs.interfaces[0].may_index_a_list else []
    report.lists = "; ".join(player.extremes[0].sizes() + advice) or None
    report.errors += player.audit.findings if player.audit else []
    report.warnings += _episodes(report, terminated_after)
    report.warnings += _rewards(report, seen)
    if isinstance(player.envs, Inspected):
        report.warnings += _returned_objects(player.envs, bool(report.masks))


def _episodes(report: CheckReport, terminated_after: list[int]) -> Iterator[Finding]:
    longest = max(report.lengths, default=0)
    at_limit = terminated_after.count(longest)
    # Short or masked episodes of one length are usually a fixed number of choices.
    if longest >= 10 and at_limit >= max(3, len(report.lengths) / 5) and not report.masks:
        yield Finding(
            "time_limit_as_termination",
            f"{at_limit} of {len(report.lengths)} episodes were terminated at exactly step {longest}, and "
            "none ran longer.",
            "If that is a time limit, the agent learns that the world ends there for no reason it can see.",
            "Return truncated=True instead, unless the time left is part of the observation.",
        )
    if not report.lengths and report.steps >= 5_000:
        yield Finding(
            "episodes_never_end",
            f"No episode ended in {report.steps:,} steps.",
            "Without a time limit there is no return to report, and a stuck agent stays stuck.",
            "Wrap it in gymnasium.wrappers.TimeLimit, or register it with max_episode_steps.",
        )


def _rewards(report: CheckReport, seen: set[float]) -> Iterator[Finding]:
    if len(seen) == 1 and len(set(report.returns)) <= 1 and report.steps >= _ENOUGH_STEPS:
        (reward,) = seen
        yield Finding(
            "constant_reward" if reward else "no_reward",
            f"Every reward in {report.steps:,} random steps was {reward:g}.",
            "Until something that it tries makes a difference, an agent has nothing to learn from.",
            "Add a reward for progress, or start nearer the goal.",
        )


def _returned_objects(envs: Inspected, masked: bool) -> Iterator[Finding]:
    if envs.reuses_buffer:
        yield Finding(
            "reused_buffer",
            "An observation changed after it was returned.",
            "The environment reuses its array. Sounder copies it, but wrappers and your own code may not.",
            "Return a copy.",
        )
    for key in _MASK_LOOKALIKES:
        if key in envs.info_keys and not masked:
            yield Finding(
                "mask_unused",
                f"info has {key!r}, which Sounder does not read.",
                "If it says which actions are legal, the agent will still take illegal ones.",
                f"Put a flag for each action in info[{MASK_KEY!r}].",
            )
