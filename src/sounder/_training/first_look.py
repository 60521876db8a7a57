"""Opening a run's first environment, to learn its spaces and the cost of a step."""

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

from sounder import _shared_values
from sounder._config.measure import Measure
from sounder._envs.base import Placement
from sounder._envs.interference import require_independent_episodes
from sounder._envs.probing import Probe, probe
from sounder._envs.source import Source
from sounder._models.architecture import has_own_module
from sounder._schemes.registry import scheme_of
from sounder._seeding import derive
from sounder._specs import columns
from sounder._specs.interface import Interface
from sounder._training import inheriting
from sounder._training.config import Config
from sounder._training.saved_policies import SavedPolicies
from sounder._workers import open_pool
from sounder._workers.pool import Lost
from sounder.errors import EnvError, WorkerError

if TYPE_CHECKING:
    from sounder._data.dataset import Dataset


class _Prober:
    """A worker that takes the look. It holds only what that needs, since it may be pickled."""

    def __init__(self, source: Source, config: Config) -> None:
        options, algorithm = config.options, config.algorithm
        restart, watched = options.on_env_error == "restart", options.step_timeout is not None
        self._source = source
        self._placement = Placement(range(1), derive(options.seed, "probe"), "probe", None, restart, watched)
        self._wanted = {
            "timed": options.workers is None and not watched,
            "examples": has_own_module(config.model) or scheme_of(algorithm).replays,
            "with_state": algorithm.central_critic,
            "secrets": bool(config.self_play and config.self_play.hidden is None),
        }
        self._share = (options.envs or 1) // (options.workers or 1)
        is_evaluated = config.eval_source or options.eval_every or Measure.of(vars(options)).needs_evaluation
        has_own_process = options.envs == options.workers and (options.envs or 0) > 1
        self._takes_turns = not (has_own_process or (options.envs == 1 and not is_evaluated))
        self._values = _shared_values.snapshots(config.shared)

    def look(self) -> Probe:
        source = self._source
        with _shared_values.showing(self._values):
            try:
                seen = probe(source, self._placement, **self._wanted)
            except EnvError:
                # The simulator may allow only its own size.
                if source.vectorized and not source.atari and self._share > 1:
                    placement = dataclasses.replace(self._placement, indices=range(self._share))
                    with contextlib.suppress(EnvError):
                        return probe(source, placement, **self._wanted)
                raise
            if seen.is_simulation and self._takes_turns:
                require_independent_episodes(source, self._placement)
            return seen

    def close(self) -> None: ...


def read_log(config: Config, interface: Interface | None) -> "Dataset | None":
    """Return the run's log or demonstrations, if it has any, in the spaces of its environment or its saved agent.

    With neither, actions are those of `eval_env`, since a log need not reach their bounds or have every option.
    """
    if config.data is None:
        return None
    from sounder._data.dataset import as_dataset

    if interface:
        spaces = interface.observations.space, interface.actions.space
        return as_dataset(config.data, *spaces, demonstrations=config.teacher is not None)
    if config.eval_source:
        seen = look_at(config.eval_source, config).interfaces[0]
        observed = (
            seen.observations.space if seen.observations.lists else None
        )  # No log tells a list's space.
        return as_dataset(config.data, observed, seen.actions.space)
    return as_dataset(config.data)


def columns_for(interface: Interface, start: SavedPolicies | None, data: "Dataset | None") -> dict[str, Any]:
    """Return the columns of the saved agent's table, or else of the log's, that can name these spaces."""
    if data is not None and not interface.columns:
        from sounder._data.reading.loading import warn_of_guessed_order

        warn_of_guessed_order(data._loaded, interface, ["observation", "action"])
    named = data._interface.columns if data is not None else {}
    if start:
        named = named | inheriting.architecture_of(start.first).interface.columns
    spaces = {"observation": interface.observations.space, "action": interface.actions.space}
    return {role: own for role, own in named.items() if columns.can_name(spaces[role], own)}


def is_erratic(data: "Dataset | None") -> bool:
    """Return whether there is a log, and it is like random play."""
    if data is None:
        return False
    from sounder._data import persistence

    return persistence.is_erratic(data)


def look_at_log(source: Source, data: "Dataset") -> Probe:
    """Return what a log shows in place of an environment."""
    return Probe(
        name=source.name,
        reading=source.reading,
        agents=[None],
        interfaces=[data._interface],
        examples=[data._examples()],
        state_space=None,
        state={},
        step_seconds=0.0,
        compiled=False,
        refusal=None,
        normalisers={},
        asked=1,
        size=1,
    )


def look_at(source: Source, config: Config) -> Probe:
    """Open one environment: here, or in a process of its own if it is allowed only so long."""
    prober = _Prober(source, config)
    with open_pool("local", 1, timeout=config.options.step_timeout) as pool:
        for _ in range(config.options.max_restarts + 1):
            pool.start(0, lambda: prober)
            pool.submit(0, "look")
            while (event := pool.receive(1.0)) is None:
                pass
            if not isinstance(event, Lost):
                return event.value
            reason = event.reason
        raise WorkerError(f"The first environment of {source.name} {reason}")
