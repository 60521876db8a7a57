"""Symptoms of a fault in the environment, the model or the machine."""

import itertools
import statistics

from sounder._config.measure import Measure
from sounder._health.history import History, Words, either
from sounder.errors import _nearest

EARLY_ROWS = 5
"""Environments are compared only at first: a trained policy may well take them all the same way."""
_STRAGGLER_PACE, _STRAGGLER_SECONDS = 4.0, 2.0
_USUAL_TIME_LIMIT = 1_000
_LONGEST_EPISODE = 30_000  # Atari games are cut at 27,000 steps.


def _had_time_to_find_reward(run: History) -> bool:
    """Many steps may all be early in their first episodes, if there are many environments."""
    envs = run.facts.options["envs"]
    if run.facts.algorithm.get("hindsight") and run.spent < 1:  # It learns long before it first succeeds.
        return False
    if run.latest["episodes"] < envs and run.steps < _USUAL_TIME_LIMIT * envs:
        return False
    return run.steps >= 200_000 or (run.steps >= 10_000 and run.spent >= 0.5)


def _try_hindsight(run: History) -> str:
    wanted = run.facts.goals and not run.facts.algorithm.get("hindsight")
    return " This environment has goals, so try sac, td3 or dqn with hindsight=True." if wanted else ""


def no_reward(run: History) -> Words:
    if run.latest.get("reward_scale") != 0 or not _had_time_to_find_reward(run):
        return None
    return (
        f"Every reward in {run.steps:,} steps was 0.",
        "Either the environment never returns its reward, or random actions never reach it.",
        "Run `sounder check` on it. If the reward is that rare, add one for progress." + _try_hindsight(run),
    )


def constant_reward(run: History) -> Words:
    if not (run.untrained and _had_time_to_find_reward(run)) or run.latest.get("return_std"):
        return None
    rewards = set(run.column("reward_mean"))
    if len(rewards) != 1 or 0 in rewards or any(run.column("reward_std")) or any(run.column("return_std")):
        return None
    # With many environments, a window holds only episodes that ended together, and so had one length.
    if len(set(run.column("return_mean"))) > 1 or len(set(run.first_returns)) > 1:
        return None
    if 0 < run.latest["episodes"] < 10 or (run.facts.pixels and not run.latest["episodes"]):
        return None
    return (
        f"The reward has always been {rewards.pop():g}, and no episode has scored differently from another.",
        "Nothing that the agent has tried makes a difference, so there is nothing to learn from.",
        "Add a reward for progress, or raise the time limit so that random actions can reach the goal."
        + _try_hindsight(run),
    )


def episodes_never_end(run: History) -> Words:
    episodes, envs = run.latest["episodes"], run.facts.options["envs"]
    since = list(itertools.takewhile(lambda row: row["episodes"] == episodes, reversed(run.rows)))[-1]
    steps = (run.steps - (since["steps"] if episodes else 0)) // envs
    limit = _LONGEST_EPISODE if episodes or not run.untrained else 5_000
    if not (episodes or run.facts.pixels) and run.spent >= 1:
        limit = 1_200  # Most time limits are 1,000 or less.
    if steps < limit:
        return None
    return (
        f"No episode has ended in the last {steps:,} steps of each environment.",
        "Without a time limit there is no return to report, and a stuck agent stays stuck.",
        "Wrap it in gymnasium.wrappers.TimeLimit, or register it with max_episode_steps.",
    )


def time_limit_observed(run: History) -> Words:
    if (clock := run.latest.get("clock_input")) is None:
        return None
    return (
        f"Episodes end as truncated, but input {clock} of the network shows the clock: it has one value at every "
        "time limit, and at no other step.",
        "Truncated means that the task goes on, so the agent also counts on rewards after the end, which the "
        "critic can only guess.",
        "If the episode is the whole task, return terminated=True at its end. If the task does go on, take the "
        "clock out of the observation.",
    )


def identical_environments(run: History) -> Words:
    shares = [row.get("duplicate_envs", 0) for row in run.rows[:EARLY_ROWS]]
    if len(shares) < EARLY_ROWS or min(shares) < 0.5:
        return None
    return (
        f"{min(shares):.0%} of the environments produced exactly the same observations as another.",
        "They ignore the seed that reset gives them, or all replay the same data from the same place.",
        "Call super().reset(seed=seed) and draw from self.np_random; `sounder check` tests this.",
    )


def observation_scale(run: History) -> Words:
    scale = run.latest.get("observation_scale")
    if not scale or 1e-3 <= scale <= 100 or run.facts.algorithm["normalize_observations"]:
        return None
    if run.facts.own_code and not (run.stalled and run.spent >= 0.25):  # It may scale them itself.
        return None
    return (
        f"The largest input of the network is typically {scale:.3g} in size.",
        "Networks learn slowly or not at all from inputs that are far from 1.",
        "Set normalize_observations=True, or scale them in the environment.",
    )


def observation_outlier(run: History) -> Words:
    inputs = run.recent("flattened_input", 5)
    if len(set(inputs)) != 1 or not run.stalled:
        return None
    return (
        f"Input {inputs[0]} of the network varies by less than a thousandth of its deviation over the run.",
        "A huge observation, such as a marker for a missing value, has set its scale, so the network cannot "
        "see it change.",
        "Clip that value in the environment or a wrapper, and start a new run.",
    )


def reward_scale(run: History) -> Words:
    scale = run.latest.get("reward_scale")
    if not scale or 1e-3 <= scale <= 2000 or run.facts.algorithm["normalize_rewards"] or len(run.rows) < 3:
        return None
    return (
        f"The discounted return is typically {scale:.3g} in size.",
        "The critic learns values that are far from 1 badly, and its loss is out of balance.",
        "Set normalize_rewards=True, or scale the rewards in the environment.",
    )


def inactive_layers(run: History) -> Words:
    if not (names := [name for name, active in run.facts.layers.items() if not active]):
        return None
    return (
        f"These layers of your module stay in evaluation mode: {', '.join(names)}.",
        "In training mode they would make the learner's policy differ from the actor's, so dropout drops "
        "nothing and batch norm gathers no statistics.",
        "Remove them or use LayerNorm. Give a running statistic a first value other than None.",
    )


def first_ratio_not_one(run: History) -> Words:
    errors = run.recent("first_ratio_error", 3)
    # A GPU rounds convolutions more coarsely than the CPUs that acted.
    if not errors or min(errors) < (1e-3 if run.facts.options["device"] == "cpu" else 2e-2):
        return None
    layers = run.facts.layers
    suspects = [name for name, active in layers.items() if active] or list(layers)
    return (
        f"Before any update, the learner's action probabilities differ from the actor's by {errors[0]:.2%}.",
        "The model is random, keeps state of its own, or mixes the rows of a batch"
        + (f": see {', '.join(suspects)}." if suspects else "."),
        "Make each row's output depend only on its own observation and state.",
    )


def measure_missing(run: History) -> Words:
    if not run.facts.options["best_by"]:
        return None
    measure = Measure.of(run.facts.options)
    expected = run.column("eval_return") if measure.needs_evaluation else run.spent >= 0.25
    if not expected or run.column(measure.column):
        return None
    columns = dict.fromkeys(name for row in run.rows for name, value in row.items() if value is not None)
    close = _nearest(measure.column, columns)
    return (
        f"best_by is {measure.column!r}, and no row of the metrics has a number in that column so far.",
        "Until one does, no checkpoint counts as the best.",
        f"Did you mean {close!r}?"
        if close
        else "Put it in the info of an episode's last step, or update.log it.",
    )


def stale_weights(run: History) -> Words:
    lags = run.recent("policy_lag", 8)
    # With many workers, each one's rollout spans that many updates by design.
    if not lags or sorted(lags)[1] < max(16, 4 * run.facts.options["workers"]):
        return None
    evidence = f"Workers act on weights that are {statistics.median(lags):,.0f} updates old."
    if not run.facts.central:
        return (
            evidence,
            "Some take far longer over a rollout than others.",
            "Lower rollout or workers, or use a2c.",
        )
    if "buffers" not in run.facts.algorithm:  # Replay is off-policy anyway.
        return None
    cures = either(run.facts.algorithm["buffers"] > 1 and "lower buffers", "raise envs_per_update")
    return evidence, "Rollouts queue up for the learner.", cures


def straggler(run: History) -> Words:
    if run.facts.options["workers"] == 1:
        return None
    paces, worker = [], None
    for row in reversed(run.rows):
        if row.get("slowest_pace") is None:  # A slow worker does not report in every row.
            continue
        if row["slowest_pace"] < _STRAGGLER_PACE or worker not in (None, row["slowest_worker"]):
            return None
        worker = row["slowest_worker"]
        paces.append(row["slowest_pace"])
        if len(paces) >= 5 and run.latest["seconds"] - row["seconds"] >= _STRAGGLER_SECONDS:
            waits = run.facts.in_step and not run.facts.algorithm.get("quorum")
            return (
                f"Worker {worker} takes {statistics.median(paces):,.0f} times as long as the others.",
                "Its environments are slower, or it shares its core with something else.",
                "Free that core, or use impala, appo, or dppo with a quorum, which do not wait for it."
                if waits
                else "Free that core or even out the environments: the agent sees little of this worker's.",
            )
    return None


def more_workers_than_cores(run: History) -> Words:
    workers, cores = run.facts.options["workers"], run.facts.cores
    if run.facts.options["backend"] != "local" or workers <= cores:
        return None
    return (
        f"There are {workers} workers, and this process may use {cores} {'core' if cores == 1 else 'cores'}.",
        "They take turns, which is slower unless the environment mostly waits.",
        f"Set workers={cores}, or leave it unset. envs decides the size of a batch.",
    )
