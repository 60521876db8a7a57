"""A checkpoint's contents: the agent, and all else that training needs to go on."""

import contextlib

from sounder._agent.policy import DAMAGE, Policy, saved_offset
from sounder._runs.checkpoints import Saved, grouped
from sounder._schemes.job import State
from sounder._training.metrics_log import MetricsLog
from sounder._training.plan import Plan
from sounder._training.policy_set import PolicySet
from sounder._training.saved_policies import SavedPolicies
from sounder.errors import CheckpointError, ConfigError

_MOMENTS = ("first", "second")


def capture(plan: Plan, policies: PolicySet, log: MetricsLog) -> SavedPolicies:
    policies.live()
    parts = [_capture(state, log) for state in policies.states]
    opponents = policies.opponents.to_saved() if policies.opponents else None
    return SavedPolicies([spec.agents for spec in plan.policies], parts, opponents)


def restore(
    saved: SavedPolicies, policies: PolicySet, log: MetricsLog, resources: contextlib.ExitStack
) -> None:
    try:
        log.restore(saved.first.state["run"])
        for part, state in zip(saved.parts, policies.states, strict=True):
            _restore(part, state)
        policies.open([part.state["run"].get("algorithm") for part in saved.parts], resources)
        for state in policies.states:
            if log.env_changes.since_checkpoint:
                state.algorithm.forget_experience()
        if policies.opponents and saved.opponents:
            policies.opponents.restore(saved.opponents)
    except ConfigError:
        raise
    except DAMAGE as error:
        raise CheckpointError(f"The checkpoint's training state is damaged: {error!r}.") from error


def earlier_policies(saved: SavedPolicies, policies: PolicySet) -> list[Policy]:
    """Return copies of the live policies, with the weights and the scaling of one of this run's checkpoints."""
    copies = [policy.copy() for policy in policies.live()]
    for part, policy in zip(saved.parts, copies, strict=True):
        policy.weights[:] = policy.network.graph.layout.flatten(part.group("weights"))
        policy.value_offset = saved_offset(part)
        policy.scaling.restore(part.group("scaling"))
    return copies


def _capture(state: State, log: MetricsLog) -> Saved:
    description, arrays = state.policy.to_saved()
    layout = state.policy.network.graph.layout
    for name in _MOMENTS:
        arrays |= grouped(f"optimizer/{name}", layout.views(state.optimizer[name]))
    for name, vector in state.algorithm.vectors.items():
        arrays |= grouped(name, layout.views(vector))
    run = {
        "steps": state.steps,
        "updates": state.updates,
        "optimizer_steps": int(state.optimizer["counts"].sum()),
        "variables": {name: float(value) for name, value in state.algorithm.scalars.items()},
    }
    if (own := state.algorithm.to_saved()) is not None:
        run["algorithm"] = own
    return Saved(description | {"run": run | log.to_saved()}, arrays)


def _restore(saved: Saved, state: State) -> None:
    layout, run = state.policy.network.graph.layout, saved.state["run"]
    for name in _MOMENTS:
        state.optimizer[name][:] = layout.flatten(saved.group(f"optimizer/{name}"))
    for name, vector in state.algorithm.vectors.items():
        vector[:] = layout.flatten(saved.group(name))
    state.steps, state.updates = int(run["steps"]), int(run["updates"])
    state.optimizer["counts"][0] = run["optimizer_steps"]
    state.algorithm.scalars |= run["variables"]
    if largest := run["variables"].get("largest_reward"):  # Format 2 had one size for rewards of both signs.
        state.algorithm.scalars.setdefault("largest_penalty", largest)
