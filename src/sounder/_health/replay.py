"""Symptoms of learning from replay that has gone wrong."""

import math

from sounder._health.history import History, Words, either

_ROWS = 3
_COLLAPSED = 1e-4
"""A temperature has collapsed at this share of the first one."""
_HORIZONS_IN_AN_EPISODE, _ENDLESS_EPISODE = 2, 2000


def ended_in_warmup(run: History) -> Words:
    if not (run.has_ended and run.spent >= 1) or run.latest.get("gradient_steps") != 0:
        return None
    if not (warmup := run.facts.algorithm.get("warmup")):
        return None
    return (
        "The run ended before its first gradient step, so the agent has learnt nothing.",
        f"Learning begins once a policy has made {warmup:,} moves of its own.",
        "Train for longer, or lower warmup.",
    )


def values_diverge(run: History) -> Words:
    values, limits = run.recent("q_mean", _ROWS), run.recent("q_limit", _ROWS)
    if not (values and limits) or any(abs(q) < 2 * limit for q, limit in zip(values, limits, strict=True)):
        return None
    settings, bound = run.facts.algorithm, math.copysign(limits[0], values[0])
    return (
        f"The mean action value is {values[0]:,.3g}, and the rewards seen could not take it past {bound:,.3g}.",
        "Each target is built on the error of the last, so the values feed on themselves.",
        either(
            "lower lr or tau",
            "raise n_step",
            settings.get("normalize_critics") is False and "set normalize_critics=True",
            settings.get("double") is False and "set double=True",
            settings.get("updates_per_step", 0) > 1 and "lower updates_per_step",
            "expectile" in settings and "lower expectile",
            "policy_cloning" in settings and "raise policy_cloning",
        ),
    )


def temperature_collapsed(run: History) -> Words:
    temperatures = run.recent("temperature", _ROWS)
    if (
        not temperatures
        or max(temperatures) > _COLLAPSED * run.facts.algorithm["temperature"]
        or not run.stalled
    ):
        return None
    return (
        f"The temperature has fallen to {temperatures[0]:.1g}, and the return has not improved.",
        "The critics see next to no difference between actions, so nothing but their errors steers the policy.",
        either("raise target_entropy", "set tune_temperature=False", "reward progress if rewards are rare"),
    )


def horizon_in_doubt(run: History) -> Words:
    if not run.has_ended or (lasting := run.latest.get("lasting_input")) is None:
        return None
    horizon, length = run.latest["short_horizon"], run.latest["length_mean"] or _ENDLESS_EPISODE
    if length <= _HORIZONS_IN_AN_EPISODE * horizon:
        return None
    gamma = 1 - 10.0 ** -max(1, math.ceil(math.log10(length * run.latest.get("mean_duration", 1))))
    return (
        f"Input {round(lasting)} is settled during an episode and then lasts for hundreds of steps, as a stock or a "
        f"contract does. The agent has learnt to look only {horizon:,.0f} steps ahead.",
        "If that choice pays off any later, the agent undervalues it. The run's episodes did not show that it does.",
        f"If it can, train again with gamma={gamma:.10g} and compare, or use PPO.",
    )
