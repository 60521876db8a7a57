"""What the user asked for, and its record in `config.toml`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sounder._algorithms import registry
from sounder._algorithms.base import Algorithm
from sounder._config.measure import Measure
from sounder._config.options import Options
from sounder._config.schedules import functions_in
from sounder._config.self_play import SelfPlay
from sounder._envs.fixed_size import always_asking
from sounder._envs.probing import Probe
from sounder._envs.source import Source, name_of
from sounder._rollout.mapping import PolicyMapping
from sounder._runs.config import is_plain
from sounder._shared_values import SharedValue
from sounder._training.blueprint import Blueprint
from sounder.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Request:
    source: Source
    algorithm: Algorithm
    options: Options
    model: Any = None
    eval_source: Source | None = None
    eval_kwargs: Mapping[str, Any] | None = None
    """As they were given. With None, `eval_source` may have those of `source`."""
    shared: dict[str, SharedValue] = field(default_factory=dict)
    on_update: Callable[[Any], Any] | None = None
    extra_loss: Callable[[Any], Any] | None = None
    trackers: tuple[Any, ...] = ()
    """The user's own. Those with names are among the options."""
    teacher: Any = None
    policies: Any = None
    """As they were given. `cast` is what they come to, once a game has been seen."""
    cast: PolicyMapping | None = None
    self_play: SelfPlay | None = None
    progress: bool = True
    note: str | None = None
    """To be shown at the start, whatever `progress` says."""
    env_is_compiled: bool = False
    blueprints: tuple[Blueprint, Blueprint] | None = None
    """Of the environments for training and for evaluation, if the run could come to have them changed."""

    def __post_init__(self) -> None:
        for name in ("on_update", "extra_loss"):
            if (hook := getattr(self, name)) is not None and not callable(hook):
                raise ConfigError(f"{name} must be a function, not {hook!r}.")

    @property
    def measure(self) -> Measure:
        return Measure.of(self.settings)

    @property
    def settings(self) -> dict[str, Any]:
        return vars(self.options) | {"self_play": self.self_play}

    def compiling(self, compiled: bool | None) -> "Request":
        """With environments that must be compiled, or must not."""
        other = self.eval_source and replace(self.eval_source, compiled=compiled)
        return replace(self, source=replace(self.source, compiled=compiled), eval_source=other)

    def having_seen(self, seen: Probe, inherited: bool = False) -> "Request":
        """Return the request as the probe settles it. An `inherited` agent keeps its own way with observations."""
        source, algorithm, notes = self.source, self.algorithm, [self.note, seen.refusal]
        other = self.eval_source
        if seen.refusal:  # Workers do not try again to compile what the probe could not.
            source = replace(source, compiled=False)
        if seen.size > 1:
            source = always_asking(source, seen.asked, seen.size)
        if wrapper := seen.normalisers.get("observations"):
            algorithm = algorithm if inherited else replace(algorithm, normalize_observations=True)
            other = other and replace(other, frozen_too=True)
            notes.append(
                f"{wrapper} is switched off, and the agent does its job. Give agent.act observations that have not "
                "been through it."
            )
        if "rewards" in seen.normalisers:
            algorithm = replace(algorithm, normalize_rewards=True)
        note = "\n".join(filter(None, notes)) or None
        return replace(
            self,
            source=source,
            eval_source=other,
            algorithm=algorithm,
            note=note,
            env_is_compiled=seen.compiled,
        )

    def config(self, model: dict[str, Any], model_code: dict[str, str]) -> dict[str, Any]:
        """Every setting. The user's code is listed under `code`, by name only, to be asked for on resume."""
        source, algo = self.source, registry.name_of(self.algorithm)
        code: dict[str, Any] = dict(model_code)
        config: dict[str, Any] = {}
        for name, env in (("env", source), ("eval_env", self._other_eval_source())):
            if env is not None:
                (code if env.is_code else config)[name] = env.name
        code |= {name: name_of(hook) for name in ("on_update", "extra_loss") if (hook := getattr(self, name))}
        schedules = {name: name_of(function) for name, function in functions_in(self.algorithm).items()}
        code |= schedules
        settings = {name: value for name, value in vars(self.algorithm).items() if name not in schedules}
        arguments = {"env_kwargs": source.kwargs}
        if self.eval_source and self.eval_kwargs is not None:
            arguments["eval_env_kwargs"] = self.eval_source.kwargs
        code |= {name: ", ".join(kwargs) for name, kwargs in arguments.items() if not is_plain(kwargs)}
        arguments = {name: kwargs for name, kwargs in arguments.items() if name not in code}
        if self.shared:
            code["shared"] = ", ".join(self.shared)
        if self.teacher is not None:
            code["teacher"] = name_of(self.teacher)
        elif algo not in registry.ALGORITHMS:
            code["algo"] = algo
        if self.cast and self.cast.code:
            code["policies"] = self.cast.code
        game = {
            "policies": self.cast.names if self.cast else {},
            "self_play": vars(self.self_play) if self.self_play else {},
        }
        tables = game | {"model": model, "atari": source.atari_options, **arguments, "code": code}
        return config | vars(self.options) | {"algo": {"name": algo, **settings}} | tables

    def _other_eval_source(self) -> Source | None:
        """None if `eval_kwargs` are all that sets it apart."""
        found, source = self.eval_source, self.source
        if (
            found
            and self.eval_kwargs is not None
            and source.given is not None
            and found.given is source.given
        ):
            return None if found.atari == source.atari else found
        return found
