"""Which settings are searched, and over what."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sounder._algorithms import registry
from sounder._algorithms.auto import Auto
from sounder._algorithms.bc import BC
from sounder._config import schema
from sounder._config.options import Options
from sounder._config.schedules import Linear
from sounder._learning.base import Algorithm
from sounder._models.model import Model
from sounder.errors import ConfigError

FORMS = "log:LOW:HIGH, uniform:LOW:HIGH, or choices such as 16,32,64 or 64,64/256,256"

_SHARED = {
    "lr": "log:1e-4:1e-2",
    "gamma": "0.9,0.95,0.98,0.99,0.995,0.999",
    "gae_lambda": "0.8,0.9,0.95,1.0",
    "entropy": "log:1e-5:3e-2",
    "epochs": "2,4,8,16",
    "minibatch": "64,128,256,512",
    "clip": "0.1,0.2,0.3",
    "target_interval": "log:250:20000",
    "exploration_steps": "log:5000:500000",
}
_SHORT, _LONG = {"rollout": "5,8,16,32,64"}, {"rollout": "32,64,128,256,512"}
_REPLAY = {"lr": "log:1e-4:3e-3", "minibatch": "64,128,256", "n_step": "1,3,5", "tau": "log:2e-3:5e-2"}
_OFFLINE = {"lr": "log:2e-4:5e-3", "minibatch": "128,256,512"}
_OWN = {
    "iql": _OFFLINE | {"expectile": "0.6,0.7,0.8,0.9", "beta": "log:0.5:10"},
    "td3+bc": _OFFLINE | {"policy_cloning": "log:0.4:4", "critic_cloning": "log:1e-4:0.1"},
    "bc": _OFFLINE,
    "sac": _REPLAY | {"temperature": "log:1e-3:1e-1"},
    "td3": _REPLAY | {"noise": "log:0.05:0.5"},
    "dqn": _REPLAY | {"final_epsilon": "log:0.005:0.2"},
    "alphazero": {"lr": "log:3e-4:1e-2", "minibatch": "128,256,512", "simulations": "8,16,32,64"},
    **dict.fromkeys(("a3c", "a2c", "nstep-q", "impala", "appo"), _SHORT),
    **dict.fromkeys(("ppo", "dppo"), _LONG),
    "trpo": _LONG | {"target_kl": "log:2e-3:1e-1"},
    "reinforce": {"rollout": "100,250,500,1000", "lr": "log:3e-4:3e-2"},
}


class Range(NamedTuple):
    low: float
    high: float
    log: bool


Dimension = Range | list[str]
"""Choices stay text, which is what both a flag and Optuna's journal can hold."""


def _readers(algorithm: Algorithm) -> dict[str, schema.Reader]:
    fields = (
        *dataclasses.fields(algorithm),
        *dataclasses.fields(Model),
        Options.__dataclass_fields__["envs"],
    )
    return {field.name: field.metadata["reader"] for field in fields if "reader" in field.metadata}


def _choices(name: str, given: Iterable[Any], reader: schema.Reader) -> list[str]:
    choices = [",".join(map(str, x)) if isinstance(x, list | tuple) else str(x).strip() for x in given]
    if not choices:
        raise ConfigError(f"There are no choices for {name}.")
    for choice in choices:
        schema.read(name, reader, choice)
    return choices


def _parse(name: str, text: Any, reader: schema.Reader) -> Dimension:
    """`text` is one of the `FORMS`, or a list of choices."""
    if isinstance(text, list | range):
        return _choices(name, text, reader)
    if not isinstance(text, str):
        raise ConfigError(
            f"To vary {name}, give a list of choices, or a range as 'log:LOW:HIGH' or 'uniform:LOW:HIGH', not {text!r}."
        )
    form, *ends = text.split(":")
    if form not in ("log", "uniform"):
        return _choices(name, text.split("/" if "/" in text else ","), reader)
    values = [schema.read(name, reader, end) for end in ends]
    numeric = len(values) == 2 and all(type(value) in (int, float) for value in values)
    if not numeric or not values[0] < values[1] < float("inf") or (form == "log" and values[0] <= 0):
        raise ConfigError(f"{name}={text} needs two rising numbers, above 0 for log. The forms are {FORMS}.")
    return Range(values[0], values[1], form == "log")


def _forms(vary: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    if isinstance(vary, Mapping):
        return dict(vary)
    forms = {}
    for item in [vary] if isinstance(vary, str) else vary:
        name, equals, text = str(item).partition("=")
        if not equals:
            raise ConfigError(
                f"vary takes NAME=FORM, or a dict of those, not {item!r}. The forms are {FORMS}."
            )
        forms[name] = text
    return forms


def build(
    algorithm: Algorithm, vary: Mapping[str, Any] | Iterable[str], fix: Iterable[str], only: bool
) -> dict[str, Dimension]:
    """Return the algorithm's own space unless `only`, less the names in `fix`, plus the forms in `vary`."""
    if isinstance(algorithm, Auto):
        raise ConfigError("tune needs one algorithm. Train with auto first, and tune the one that wins.")
    readers = _readers(algorithm)
    usual = {} if only else _SHARED | _OWN.get(registry.name_of(algorithm), {})
    texts = {name: text for name, text in usual.items() if name in readers}
    if getattr(algorithm, "objective", None) == "kl":
        texts.pop("clip", None)
    if isinstance(algorithm, BC):  # Its discount bears on the critic alone.
        texts.pop("gamma", None)
    fix = [fix] if isinstance(fix, str) else fix
    fixed = [name.strip().replace("-", "_") for names in fix for name in names.split(",")]
    schema.require_known("setting", fixed, readers)
    texts = {name: text for name, text in texts.items() if name not in fixed}
    texts |= {name.replace("-", "_"): form for name, form in _forms(vary).items()}
    schema.require_known("setting", texts, readers)
    if not texts:
        raise ConfigError("Nothing is left to search. Add a setting to vary (--vary NAME=FORM).")
    return {name: _parse(name, text, readers[name]) for name, text in texts.items()}


def for_any_unit_of_time(algorithm: Algorithm, vary: Mapping[str, Any] | Iterable[str]) -> Algorithm:
    """Return the algorithm with the usual choices of gamma taken for a mean step, unless the user has named any."""
    if algorithm.gamma is not None or algorithm.relative_gamma is not None or "gamma" in _forms(vary):
        return algorithm
    return dataclasses.replace(algorithm, relative_gamma=True)


def suggest(trial: Any, space: Mapping[str, Dimension]) -> dict[str, Any]:
    values = {}
    for name, dimension in space.items():
        if isinstance(dimension, Range):
            draw = trial.suggest_int if isinstance(dimension.low, int) else trial.suggest_float
            value = draw(name, dimension.low, dimension.high, log=dimension.log)
            values[name] = value if isinstance(value, int) else float(f"{value:.3g}")
        else:
            values[name] = trial.suggest_categorical(name, dimension)
    return values


def apply(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `train` with these values, of which None means the default."""
    algorithm, model = settings["algo"], settings["model"]
    own = {name: value for name, value in values.items() if name in vars(algorithm)}
    changed = dataclasses.replace(algorithm, **own)
    if "lr" in own and isinstance(changed.lr, float) and not isinstance(algorithm.lr, float):
        # Like the default, the rate falls over the run, unless the start has a constant one.
        changed = dataclasses.replace(changed, lr=Linear(changed.lr))
    if shape := {name: value for name, value in values.items() if name in schema.names(Model)}:
        if callable(model):
            raise ConfigError(f"The model is a whole network, so {', '.join(shape)} cannot vary.")
        model = dataclasses.replace(model or Model(), **shape)
    envs = Options(envs=values.get("envs", settings["envs"])).envs
    return {**settings, "algo": changed, "model": model, "envs": envs}
