"""Findings, from a run's metrics.

Each public function of `setup`, `logs`, `replay` and `learning` is a symptom, and its name is the finding's code.
"""

import inspect
from collections.abc import Collection

from sounder._health import learning, limits, logs, replay, setup
from sounder._health.findings import Finding
from sounder._health.history import History

_SYMPTOMS = {
    name: symptom
    for part in (setup, logs, replay, learning)
    for name, symptom in vars(part).items()
    if inspect.isfunction(symptom) and symptom.__module__ == part.__name__ and not name.startswith("_")
}
CODES = (*_SYMPTOMS, *limits.CODES, "worker_silent")
OF_AN_ENDING = tuple(
    each.__name__ for each in (learning.worse_than_init, replay.ended_in_warmup, replay.horizon_in_doubt)
)
"""The codes that judge how a run ends. One that is resumed is judged anew."""
_WITHOUT_AN_ENVIRONMENT = (
    setup.observation_scale,
    setup.reward_scale,
    setup.inactive_layers,
    setup.measure_missing,
    logs.one_action_only,
    logs.rewards_never_vary,
    replay.values_diverge,
    learning.non_finite_gradients,
    learning.weights_not_changing,
)
"""The symptoms that need no episodes of the run's own."""


def examine(history: History, reported: Collection[str]) -> list[Finding]:
    """Return a finding for each symptom that the run shows, unless its code has been `reported`."""
    return [
        Finding(code, *words)
        for code, symptom in _SYMPTOMS.items()
        if code not in reported
        and (history.facts.log is None or symptom in _WITHOUT_AN_ENVIRONMENT)
        and (words := symptom(history))
    ]


def worker_silent(worker: int, seconds: float) -> Finding:
    return Finding(
        "worker_silent",
        f"Worker {worker} has not answered for {seconds:,.0f} s.",
        "Unless its environment is that slow, it is stuck, and the run will wait for it for ever.",
        "Set step_timeout, so that a stuck worker is replaced and says where it was.",
    )
