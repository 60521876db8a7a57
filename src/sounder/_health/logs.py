"""Symptoms of a log from which nothing can be learnt."""

from sounder._health.history import History, Words


def one_action_only(run: History) -> Words:
    if not (run.facts.log and run.facts.log.one_action):
        return None
    return (
        "Every step of the log has the same action.",
        "It cannot show that another would be better or worse, so the agent can only repeat that one.",
        "Check that the right column is named as the action. If it is, log some steps with other actions.",
    )


def rewards_never_vary(run: History) -> Words:
    log = run.facts.log
    if not log or log.only_reward is None or (log.only_reward and log.some_terminate):
        return None
    return (
        f"Every reward in the log is {log.only_reward:g}"
        + (", and no episode terminates." if log.only_reward else "."),
        "No action is better than another, so the agent can at best clone the log.",
        "Check that the right column is named as the reward. If it pays for staying alive, mark the failures as "
        "terminations.",
    )
