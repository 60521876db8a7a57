"""A checkpoint's contents: the agent, and all else that training needs to go on."""

from sounder._agent.policy import DAMAGE
from sounder._algorithms.state import Circumstances
from sounder._runs.checkpoints import Saved, grouped
from sounder._schemes.job import State
from sounder._training.monitor import Monitor
from sounder.errors import CheckpointError, ConfigError

_MOMENTS = ("first", "second")


def capture(state: State, monitor: Monitor) -> Saved:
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


def restore(saved: Saved, state: State, monitor: Monitor, circumstances: Circumstances) -> None:
    layout = state.policy.network.graph.layout
    try:
        run = saved.state["run"]
        for name in _MOMENTS:
            state.optimizer[name][:] = layout.flatten(saved.group(f"optimizer/{name}"))
        for name, vector in state.algorithm.vectors.items():
            vector[:] = layout.flatten(saved.group(name))
        state.steps, state.updates = int(run["steps"]), int(run["updates"])
        state.optimizer["counts"][0] = run["optimizer_steps"]
        state.algorithm.scalars |= run["variables"]
        monitor.restore(run)
        state.algorithm.open(circumstances, run.get("algorithm"))
    except ConfigError:
        raise
    except DAMAGE as error:
        raise CheckpointError(f"The checkpoint's training state is damaged: {error!r}.") from error
