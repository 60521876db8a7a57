"""Symptoms of an optimisation that has gone wrong."""

import math
import statistics

from sounder._config.measure import RATE, TERMINATIONS, TOTAL, Measure
from sounder._health.history import LAST_SHARE, MUCH_LONGER, History, Words, either
from sounder._health.lost_ground import lost_ground

_NARROW_GAUSSIAN = math.log(0.03 * math.sqrt(2 * math.pi * math.e))
"""The entropy of an action whose noise is 3% of half its range."""
_NOISE_OF_A_RATING = 35
_NEARLY_NOTHING = 0.1


def _normalise_rewards(run: History) -> str | bool:
    return not run.facts.algorithm["normalize_rewards"] and "set normalize_rewards=True"


def _add_memory(run: History) -> str | bool:
    return not run.facts.memory and ("give it memory" if run.facts.own_network else "try memory='lstm'")


def _is_over(run: History) -> bool:
    """Return whether the run has spent its budget, and that was enough to judge it by."""
    return run.spent >= 1 and run.steps >= 20_000


def _has_not_learnt(run: History) -> bool:
    """Return whether the run is no better than at first. Before its end that is a forecast, and needs more evidence."""
    enough = 3_000_000 if run.facts.pixels else 300_000
    if not (_is_over(run) or (run.spent >= 0.5 and run.steps >= enough)):
        return False
    if not (run.baseline and run.ending) or run.rising:
        return False
    barely_better = run.stalled and run.ending.overlaps(run.baseline) and not cut_short(run)
    return barely_better or run.no_better_than_at_first(run.ending)


def non_finite_gradients(run: History) -> Words:
    if not (skipped := run.latest.get("skipped_updates")):
        return None
    return (
        f"Gradients that held NaN or infinity were skipped, {skipped:,} so far. The weights are unharmed.",
        "A loss overflowed, or your module or extra_loss takes the log or root of zero, or divides by it.",
        "Look there first. " + either("then lower lr", _normalise_rewards(run)),
    )


def weights_not_changing(run: History) -> Words:
    failures = run.recent("line_search_failed", 10)
    if failures and min(failures) == 1 and run.stalled:
        return (
            "The line search has refused every recent step, so the policy is not changing.",
            "The curvature estimate is poor, or the advantages are all zero.",
            "Raise damping, or lower target_kl.",
        )
    changes = run.recent("weight_change", 4)
    if not changes or max(changes) > 1e-6 or run.latest.get("gradient_steps") == 0:  # Or still warming up.
        return None
    # A schedule ends near zero, and an agent that has converged may come to rest.
    if max(run.column("weight_change")) > 1e-6 and (
        run.spent > 0.9 or not (run.stalled or run.latest["lr"] == 0)
    ):
        return None
    return (
        f"The weights move by {max(changes):.1g} of their size between rows of metrics, with lr at "
        f"{run.latest['lr']:g}.",
        "The learning rate is next to zero, or no gradient reaches the parameters.",
        "Raise lr and max_grad_norm. In your own module, look for detach, no_grad and requires_grad=False.",
    )


def updates_too_large(run: History) -> Words:
    rows = run.rows[-10:]
    kls, clipped = ([row.get(name) or 0.0 for row in rows] for name in ("kl", "clip_fraction"))
    large = sum(kl > 0.2 or share > 0.5 for kl, share in zip(kls, clipped, strict=True))
    # One huge step can end all change, and an algorithm that takes one step on a batch has no KL to show.
    early = len(run.rows) <= 20 and "gradient_steps" not in run.latest  # Replay's rows are far longer.
    jump = max(row.get("weight_change") or 0.0 for row in rows) if early else 0.0
    if sum(kl > 1 for kl in kls) >= 8 or (run.stalled and (large >= 3 or max(kls) > 1)):
        evidence = (
            f"Updates reach a KL of {max(kls):.2g}, with up to {max(clipped):.0%} of the ratios clipped."
        )
    elif run.stalled and jump > 1:
        evidence = f"The weights moved by {jump:.1f} times their own size between two rows of metrics."
    else:
        return None
    settings = run.facts.algorithm
    is_ppo = "objective" in settings
    return (
        evidence,
        "Each update takes the policy far beyond what its batch can tell.",
        either(
            "divide lr by 10",
            is_ppo and settings["epochs"] > 1 and "lower epochs",
            is_ppo and not settings["target_kl"] and "set target_kl=0.02",
        ),
    )


def entropy_collapsed(run: History) -> Words:
    entropies, facts = run.recent("entropy", 5), run.facts
    if not (entropies and run.stalled):
        return None
    # Under masks the most that is possible is unknown, so the first row stands in for it.
    most = min(facts.uniform_entropy, run.column("entropy")[0]) if facts.masked else facts.uniform_entropy
    if max(entropies) >= 0.05 * most + facts.continuous_actions * _NARROW_GAUSSIAN:
        return None
    return (
        f"The policy's entropy is down to {entropies[0]:.2g}, and the return has not improved.",
        "It stopped exploring before it found anything good.",
        either(
            "lower lr",
            "temperature" in facts.algorithm and "raise target_entropy",
            "entropy" in facts.algorithm
            and ("raise entropy" if facts.algorithm["entropy"] else "set entropy=0.01"),
            facts.continuous_actions > 0 and "raise the model's log_std",
        ),
    )


def actions_at_bounds(run: History) -> Words:
    shares = run.recent("actions_at_bounds", 8)
    if not shares or min(shares) < 0.8 or not run.stalled:
        return None
    return (
        f"{statistics.mean(shares):.0%} of the actions are at a bound, and the return has not improved.",
        "The policy's mean or its noise is far outside the range, where all actions have the same effect.",
        either(
            "lower lr",
            bool(run.facts.algorithm.get("entropy")) and "lower entropy",
            "lower the model's log_std",
            "widen the bounds if they leave no room for good actions",
        ),
    )


def critic_explains_nothing(run: History) -> Words:
    if run.steps < 40_000 or (run.spent < 0.3 and run.steps < 1_000_000) or "value_loss" not in run.latest:
        return None
    # A policy that learns fast outruns its critic, and may then leave it nothing to predict.
    ignored = run.facts.algorithm.get("value_weight") == 0 and "gae_lambda" in run.facts.algorithm
    # Where luck decides the rewards, a sound critic explains little too, and a slow start looks like a stall.
    if not (ignored or _has_not_learnt(run)):
        return None
    # One good stretch clears it, because the returns of a solved task have no variance left to explain.
    explained = run.column("explained_variance")
    stretches = (explained[first : first + 9] for first in range(0, len(explained) - 8, 4))
    if len(explained) < 20 or any(statistics.median(stretch) > 0.2 for stretch in stretches):
        return None
    return (
        f"The critic's explained variance has stayed low (median {statistics.median(explained):.2f}).",
        "It is not being trained, or the rewards depend on noise or on what the agent cannot see.",
        either(
            ignored and "raise value_weight from 0",
            _normalise_rewards(run),
            "add what they depend on to the observation",
            _add_memory(run),
        ),
    )


def return_collapsed(run: History) -> Words:
    lately = [row for row in run.rows[-max(8, len(run.rows) // 8) :] if row["return_mean"] is not None]
    enough = max(20, run.facts.options["envs"])  # The first episodes to end are only the shortest.
    settled = [row for row in run.rows if row["episodes"] >= enough and row["return_mean"] is not None]
    if not settled or (run.untrained and not run.baseline) or run.has_broken_a_limit:
        return None
    best = max(settled, key=lambda row: row["return_mean"])
    peak, noise = best["return_mean"], best.get("return_std") or 0.0
    gain = peak - run.baseline.mean if run.baseline else abs(peak)
    luck = max(1.0, math.sqrt(20 / run.facts.options["target_window"]))  # A short window peaks by chance.
    if gain <= luck * max(noise, run.baseline.std if run.baseline else 0.0):
        return None
    if max(row["return_mean"] for row in lately) > peak - 0.75 * gain or run.return_misleads:
        return None
    return (
        f"The mean return fell from {peak:,.4g} at step {best['steps']:,} to "
        f"{lately[-1]['return_mean']:,.4g}.",
        "Updates that were too large undid what had been learnt, or the environment changed.",
        either("lower lr", isinstance(run.facts.algorithm["lr"], float) and "let it fall with a schedule")
        + " Load checkpoint='best' for the best saved agent.",
    )


def worse_than_init(run: History) -> Words:
    if not run.has_ended or run.untrained or run.facts.taught or not (loss := lost_ground(run)):
        return None
    if run.return_misleads or run.has_broken_a_limit or return_collapsed(run):
        return None
    first, last = loss
    return (
        f"The run began with a mean return of {first.mean:,.4g} over {first.number} episodes, and ended with "
        f"{last.mean:,.4g} over {last.number}.",
        "Its updates undid some of what the agent of init could do, unless it only explores more than at first.",
        "Compare the two agents with `sounder eval`. If the first is better, keep it. To do better, "
        + either(
            "lower lr",
            "trust_region" in run.facts.algorithm
            and ("lower trust_region" if run.facts.algorithm["trust_region"] else "set trust_region=0.02"),
            "train for longer",
        ).lower(),
    )


def discount_misleads(run: History) -> Words:
    if (
        (gamma := run.facts.algorithm["gamma"]) == 1
        or not (trend := run.discounted_gain)
        or run.return_misleads
        or run.has_broken_a_limit
    ):
        return None
    before, after = trend
    is_relative = run.facts.algorithm.get("relative_gamma")
    units_in_a_step = 1.0 if is_relative else run.latest.get("mean_duration") or 1.0
    horizon = max(10 * (run.latest["length_mean"] or 0) * units_in_a_step, 10 / (1 - gamma))
    return (
        f"The discounted return rose from {before.discounted:,.3g} to {after.discounted:,.3g}, while the real "
        f"return went from {before.real:,.3g} to {after.real:,.3g}.",
        f"With gamma={gamma:g}, the agent gains by taking rewards early and putting costs off, or by giving up "
        "a late payoff.",
        f"Raise gamma to {1 - 10.0 ** -round(math.log10(horizon)):.10g}"
        + (", with relative_gamma=True." if is_relative else "."),
    )


def time_limit_in_steps(run: History) -> Words:
    if not (Measure.of(run.facts.options).timed and run.latest.get(TERMINATIONS)):
        return None
    time = TOTAL + run.facts.options["duration"]
    rows = [row for row in run.rows if row.get(time) and row.get(RATE) is not None]
    if not rows or 2 * run.latest[TERMINATIONS] > run.latest["episodes"]:
        return None
    slow, quick = (max(rows, key=lambda row: row[column]) for column in ("return_mean", RATE))
    shorter, longer = sorted(row["length_mean"] for row in (slow, quick))
    if slow[time] < MUCH_LONGER * quick[time] or longer > MUCH_LONGER * shorter:
        return None
    return (
        f"The best mean return, {slow['return_mean']:,.4g}, was earned in a time of {slow[time]:,.4g}. At step "
        f"{quick['steps']:,} the agent earned {quick['return_mean']:,.4g} in {quick[time]:,.4g}, which is more for "
        "each unit of time.",
        "Most episodes are cut after a number of steps, so a slow agent gets more time. Some terminate, so the best "
        "agent is still chosen by its return.",
        f"Truncate episodes by the clock, or set best_by={RATE!r}.",
    )


def steps_outlast_horizon(run: History) -> Words:
    settings, taken = run.facts.algorithm, run.latest.get("mean_duration")
    if not taken or settings.get("relative_gamma"):
        return None
    if not settings["gamma"] ** taken < _NEARLY_NOTHING < settings["gamma"]:
        return None
    return (
        f"A step takes {taken:,.4g} in the mean, over which gamma={settings['gamma']:g} leaves "
        f"{settings['gamma'] ** taken:.2g} of what follows.",
        "With duration, a gamma that you give is for one unit of time. So the agent looks no further than one step.",
        "Leave gamma out, or set relative_gamma=True to have it apply to a step of mean duration.",
    )


def no_better_than_random(run: History) -> Words:
    if run.facts.own_network or not (run.baseline and run.ending and _has_not_learnt(run)):
        return None
    return (
        f"After {run.steps:,} steps the mean return is {run.ending.mean:,.4g}; the first {run.baseline.number} "
        f"episodes, played nearly at random, averaged {run.baseline.mean:,.4g}.",
        "The observation may not show what the reward depends on, or the task needs more steps.",
        "Mend any other finding first. "
        + either("then run `sounder check`", _add_memory(run), "raise steps"),
    )


def cut_short(run: History) -> Words:
    if not (_is_over(run) and (first := run.baseline) and (score := run.score)) or run.return_misleads:
        return None
    if run.no_better_than_at_first(run.ending) or not score.overlaps(first):
        return None
    before, last = (run.returns_between(1 - n * LAST_SHARE, 1 - (n - 1) * LAST_SHARE)[0] for n in (2, 1))
    if not last - before > abs(before - first.mean):
        return None
    return (
        f"The mean return began at {first.mean:,.4g}, was {before:,.4g} in the fourth fifth of the run, and "
        f"{last:,.4g} in the last. Many recent episodes are still like the first.",
        "The budget ran out just as the agent began to learn.",
        "Train for several times as long.",
    )


def rating_stalled(run: History) -> Words:
    if getattr(
        run.facts.options.get("self_play"), "hidden", False
    ):  # Good play may fold, and lose many games.
        return None
    ratings = run.recent("rating", 3)
    if (
        not (ratings and run.untrained and run.spent >= 0.5 and run.steps >= 50_000)
        or max(ratings) > _NOISE_OF_A_RATING
    ):
        return None
    return (
        f"After {run.steps:,} steps the rating is {ratings[0]:,.0f}, where the untrained agent's is 0.",
        "The game may be one of chance, or an agent may not see what its reward depends on.",
        "Mend any other finding first. Then run `sounder check`, and see that each side is paid its own result.",
    )
