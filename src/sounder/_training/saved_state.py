"""A checkpoint's contents: the agent, and all else that training needs to go on."""

from collections.abc import Sequence

from sounder._agent.policy import DAMAGE, Policy
from sounder._algorithms.replay_state import ReplayState
from sounder._algorithms.state import Circumstances
from sounder._runs.checkpoints import Saved, grouped
from sounder._schemes.job import State
from sounder._training import saved_game
from sounder._training.lineup import Lineup
from sounder._training.monitor import Monitor
from sounder.errors import CheckpointError, ConfigError

_MOMENTS = ("first", "second")


def capture(lineup: Lineup, monitor: Monitor) -> Saved:
    lineup.policies()
    parts = [_capture(state, monitor) for state in lineup.states]
    if not lineup.cast:
        return parts[0]
    rivals = lineup.rivals.to_saved() if lineup.rivals else None
    return saved_game.join(list(zip(map(lineup.played_by, lineup.jobs), parts, strict=True)), rivals)


def restore(saved: Saved, lineup: Lineup, monitor: Monitor, circumstances: Sequence[Circumstances]) -> None:
    parts = _parts(saved, lineup)
    try:
        monitor.restore(parts[0].state["run"], saved.state.get("config", {}))
        for part, state, own in zip(parts, lineup.states, circumstances, strict=True):
            _restore(part, state, own)
            if monitor.changed and isinstance(state.algorithm, ReplayState):
                state.algorithm.forget_experience()
        if lineup.rivals and (rivals := saved_game.rivals_in(saved)):
            lineup.rivals.restore(rivals)
    except ConfigError:
        raise
    except DAMAGE as error:
        raise CheckpointError(f"The checkpoint's training state is damaged: {error!r}.") from error


def earlier_policies(saved: Saved, lineup: Lineup) -> list[Policy]:
    """Return copies of the live policies, with the weights and the scaling of one of this run's checkpoints."""
    policies = [policy.copy() for policy in lineup.policies()]
    for part, policy in zip(_parts(saved, lineup), policies, strict=True):
        policy.weights[:] = policy.network.graph.layout.flatten(part.group("weights"))
        for name, array in part.group("scaling").items():
            policy.scaling.block[name][:] = array
    return policies


def _parts(saved: Saved, lineup: Lineup) -> list[Saved]:
    return [part for _, part in saved_game.parts_of(saved)] if lineup.cast else [saved]


def _capture(state: State, monitor: Monitor) -> Saved:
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
    return Saved(description | {"run": run | monitor.to_saved()}, arrays)


def _restore(saved: Saved, state: State, circumstances: Circumstances) -> None:
    layout, run = state.policy.network.graph.layout, saved.state["run"]
    for name in _MOMENTS:
        state.optimizer[name][:] = layout.flatten(saved.group(f"optimizer/{name}"))
    for name, vector in state.algorithm.vectors.items():
        vector[:] = layout.flatten(saved.group(name))
    state.steps, state.updates = int(run["steps"]), int(run["updates"])
    state.optimizer["counts"][0] = run["optimizer_steps"]
    state.algorithm.scalars |= run["variables"]
    state.algorithm.open(circumstances, run.get("algorithm"))
