"""From a config to the plan of a run, in which every setting has a value and nothing is known to be impossible."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sounder._config import schema
from sounder._config.measure import Measure
from sounder._config.options import Options
from sounder._envs.fixed_size import always_asking
from sounder._envs.probing import PolicyView, Probe
from sounder._envs.source import Reading, Source
from sounder._learning.base import Algorithm
from sounder._models.architecture import has_own_module
from sounder._models.model import Model
from sounder._rollout.mapping import PolicyMapping, map_policies
from sounder._training import first_look, inheriting, planning, resuming, starts
from sounder._training.config import NO_ENV, Config
from sounder._training.fingerprint import Fingerprint
from sounder._training.policy_spec import PolicySpec
from sounder._training.saved_policies import SavedPolicies
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._data.dataset import Dataset


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a config comes to, given its environment and this machine. The user's code stays in the `config`."""

    config: Config
    checkpoint: SavedPolicies | None
    """The state that a resumed run goes on from."""
    source: Source
    eval_source: Source | None
    data: "Dataset | None"
    """The log or the demonstrations that the run learns from."""
    algorithm: Algorithm
    options: Options
    mapping: PolicyMapping
    policies: Sequence[PolicySpec]
    cores: int
    """A central learner splits its work for so many."""
    env_is_compiled: bool
    notes: Sequence[str]
    """These are shown at the start, whatever `progress` says."""
    fingerprints: Sequence[Fingerprint]
    """Those of the environments for training and for evaluation, if the run could come to have them changed."""

    @property
    def settings(self) -> dict[str, Any]:
        return vars(self.options) | {"self_play": self.mapping.self_play}

    @property
    def measure(self) -> Measure:
        return Measure.of(self.settings)


def make_plan(config: Config, source: Source, checkpoint: SavedPolicies | None = None) -> Plan:
    """Look at one environment from `source`, which stands in for the config's, and settle all that is open.

    A run that goes on from a `checkpoint` takes no weights from `init`.
    """
    fingerprints = _fingerprints(config)
    if start := checkpoint or config.init:
        inheriting.inherit_values(start.first, config.shared, resumed=bool(checkpoint))
    implied = inheriting.implied_settings(config, checkpoint)
    reading = _reading(config, checkpoint, vars(config.algorithm) | implied)
    source = replace(source, reading=reading, compiled=config.options.compiled)
    whole = checkpoint or (None if config.partial else config.init)
    if config.source is NO_ENV:
        saved = inheriting.architecture_of(whole.first).interface if whole else None
        data = first_look.read_log(config, saved)
        assert data is not None
        probe = first_look.look_at_log(source, data)
    else:
        probe = first_look.look_at(source, config)
        data = None if probe.is_game else first_look.read_log(config, probe.interfaces[0])

    if data is not None:
        probe = probe._replace(interfaces=[probe.interfaces[0].with_room_of(data._interface)])
    if probe.refusal:  # Workers do not try again to compile what the probe could not.
        source = replace(source, compiled=False)
    if probe.size > 1:
        source = always_asking(source, probe.asked, probe.size)
    notes = [probe.refusal] if probe.refusal else []
    if wrapper := probe.normalisers.get("observations"):
        if not whole:  # A whole agent keeps to its own way.
            implied["normalize_observations"] = True
        notes.append(
            f"{wrapper} is switched off, and the agent does its job. Give agent.act observations that have not "
            "been through it."
        )
    if "rewards" in probe.normalisers:
        implied["normalize_rewards"] = True
    if "trust_region" in implied and data is not None and data._steps.terminated.any():
        implied["trust_region"] *= inheriting.CARE_NEAR_AN_END
    algorithm = replace(config.algorithm, **implied)

    mapping = _map_policies(config, probe, start)
    teams = [[mapping.agents[place] for place in places] for places in mapping.policies.values()]
    if checkpoint:
        resuming.require_teams(checkpoint, teams)
    columns = {} if probe.is_game else first_look.columns_for(probe.interfaces[0], start, data)
    policies = [
        PolicySpec(
            config,
            algorithm,
            mapping,
            name,
            _view(config, probe, places, columns),
            own,
            resumed=bool(checkpoint),
        )
        for (name, places), own in zip(mapping.policies.items(), starts.for_teams(start, teams), strict=True)
    ]
    task = planning.task_of(policies, mapping, first_look.is_erratic(data))._replace(compiled=probe.compiled)
    algorithm, options = planning.resolve(
        config, algorithm, task, source.size, probe.step_seconds, probe.compiled
    )
    other = config.eval_source
    return Plan(
        config=config,
        checkpoint=checkpoint,
        source=source,
        eval_source=other and replace(other, compiled=options.compiled, frozen_too=bool(wrapper)),
        data=data,
        algorithm=algorithm,
        options=options,
        mapping=mapping,
        policies=policies,
        cores=planning.learner_cores(algorithm, config.options),
        env_is_compiled=probe.compiled,
        notes=notes,
        fingerprints=fingerprints,
    )


def _view(config: Config, probe: Probe, places: Sequence[int], columns: dict[str, Any]) -> PolicyView:
    """Return what the policy of these agents sees, with the costs that the run reads and a table's columns."""
    view, measure = probe.for_policy(places), Measure.of(vars(config.options))
    interface = replace(view.interface, limits=dict(measure.limits), costs=measure.costs, columns=columns)
    return view._replace(interface=interface.timed_by(config.options.duration))


def _fingerprints(config: Config) -> list[Fingerprint]:
    if not (config.folder or config.on_update):
        return []
    training = Fingerprint(config.source)
    return [training, Fingerprint(config.eval_source) if config.eval_source else training]


def _reading(config: Config, checkpoint: SavedPolicies | None, settings: dict[str, Any]) -> Reading:
    """The user's module gets arrays in their own shape. An offset is safe only where a mean is subtracted anyway."""
    if checkpoint:
        saved = inheriting.architecture_of(checkpoint.first).interface
        return Reading(saved.images, saved.stacks, bool(saved.offsets))
    model = inheriting.model_after(config.init.first, config.model) if config.init else config.model
    own_code, normalised = has_own_module(model), settings["normalize_observations"]
    chosen = schema.chosen(model) if isinstance(model, Model) else {}
    return Reading(
        images=chosen.get("images", True),
        stacks=not own_code,
        offsets=not own_code if normalised is None else normalised,
        grids=own_code or "encoder" in chosen or "images" in chosen,
    )


def _map_policies(config: Config, probe: Probe, start: SavedPolicies | None) -> PolicyMapping:
    _require_suited(config, probe, start)
    self_play = config.self_play and config.self_play.settled(probe.hides)
    mapping = map_policies(probe.agents, probe.interfaces, config.policies or None, self_play)
    if config.init and start and (apart := starts.policies_kept_apart(start, mapping, config.policies)):
        return map_policies(probe.agents, probe.interfaces, apart, self_play)
    return mapping


def _require_suited(config: Config, probe: Probe, start: SavedPolicies | None) -> None:
    """Refuse settings that are only for games, or only for one agent, where they do not apply."""
    env, algorithm = config.source.name, config.algorithm
    if probe.is_game:
        if config.teacher is not None or config.data is not None or vars(algorithm).get("hindsight"):
            raise ConfigError(f"Imitation, data and hindsight are for one agent, and {env} has several.")
        return
    given = {
        "policies": config.policies,
        "self_play": config.self_play,
        "central_critic": algorithm.central_critic,
    }
    for name, value in given.items():
        if value:
            raise ConfigError(f"{name} is for a game, and {env} has one agent.")
    if start and start.is_game:
        raise ConfigError(f"The saved agents are a game's, and {env} has one agent. Pick one of them.")
