"""The settings of a resumed run: those it had, under those given now."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sounder._algorithms import registry
from sounder._algorithms.auto import Auto
from sounder._config import schedules, schema
from sounder._config.options import STOPS, Options
from sounder._config.self_play import SelfPlay, read_self_play
from sounder._config.track import split_trackers
from sounder._learning.base import Algorithm, overridden
from sounder._runs.config import TABLES
from sounder._runs.folder import RunFolder
from sounder._training.saved_policies import SavedPolicies, read_saved
from sounder.errors import ConfigError

BEFORE_A_SETTING = {
    **dict.fromkeys(("limit_horizon", "grow_horizon", "center_rewards", "rare_rewards", "layer_norm"), False),
    **{"saturation_penalty": 0.0, "first_epsilon": 1.0, "random_warmup": True, "critic_warmup": 0},
    **{"pessimism": 1.0, "trust_region": 0.0, "relative_gamma": False, "sparsity": 0.0, "bold_start": False},
}
"""What runs did before they had these settings, whose defaults depend on the run or have since changed."""


def options_in(config: Mapping[str, Any]) -> dict[str, Any]:
    others = (*TABLES, "env", "data", "eval_env", "eval_env_kwargs")
    return {name: value for name, value in config.items() if name not in others}


def log_in(config: Mapping[str, Any], given: Any) -> Any:
    """Return the given log, or else the config's. A file of the same kind as that is read by the same arguments."""
    log = config.get("data") if given is None else given
    if not (config["data_kwargs"] and isinstance(log, str | os.PathLike)):
        return log
    from sounder._data.dataset import read_again

    is_alike = Path(log).suffix.lower() == Path(config.get("data", log)).suffix.lower()
    return read_again(log, config["data_kwargs"]) if is_alike else log


def require_code(config: Mapping[str, Any], given: Mapping[str, Any], shared: Mapping[str, Any]) -> None:
    """Ask, all at once, for the user's code that the run had and the caller has not named again."""
    code = config["code"]
    if "data" in code and given["data"] is None:
        raise ConfigError(
            "This run learnt from a log, which its folder does not hold. Pass it again: data=, or --data."
        )
    missing = _missing(code, given)
    if absent := [name for name in str(code.get("shared", "")).split(", ") if name and name not in shared]:
        missing.append(f"shared ({', '.join(absent)})")
    if given["env"] is None and not (
        missing or "env" in config or "teacher" in code or "data" in config | code
    ):
        missing.append("env")
    _ask_again(missing)


def _missing(code: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    return [f"{name} ({code[name]})" for name, value in given.items() if name in code and value is None]


def _ask_again(missing: list[str]) -> None:
    if missing:
        raise ConfigError(
            "This run used your own code, which is never imported from a run folder. "
            f"Pass it again: {'; '.join(missing)}."
        )


def _require_algorithm(name: str | None, algorithm: Algorithm) -> None:
    if (given := registry.name_of(algorithm)) != name:
        raise ConfigError(f"This run is {name}, not {given}. To change, train with init=.")


def find_checkpoint(folder: RunFolder, resume: bool, algorithm: Algorithm) -> SavedPolicies | None:
    """Return the state to go on from, if the folder holds a run."""
    if not folder.holds_run():
        return None
    if not resume:
        raise ConfigError(
            f"{folder.path} already holds a run. Choose another folder, or continue it with sounder.resume, "
            "`sounder resume` or resume='auto'."
        )
    if not (folder.checkpoint_steps() or folder.metrics()):  # It was killed before it had anything to lose.
        return None
    saved = read_saved(folder.path, "latest")
    if folder.config_file.exists():
        _require_algorithm(folder.config()["algo"].get("name"), algorithm)
    return saved


def require_teams(saved: SavedPolicies, teams: list[list[Any]]) -> None:
    """Refuse to go on unless each policy plays the agents that it did."""
    if [list(map(str, team)) for team in saved.teams] != [list(map(str, team)) for team in teams]:
        before = saved.teams if saved.is_game else "a single agent"
        raise ConfigError(f"This run's policies play {before}, and not {teams}. To change, train with init=.")


def self_play(config: Mapping[str, Any], given: Any) -> SelfPlay | None:
    """Return the settings of self-play. True keeps those that the run had."""
    if config["self_play"] and given in (None, True):
        return SelfPlay(**{"hidden": False} | config["self_play"])
    return read_self_play(given)


def settings(
    folder: RunFolder, config: Mapping[str, Any], algo: Any, overrides: Mapping[str, Any]
) -> tuple[Algorithm, dict[str, Any]]:
    """Return the algorithm, and the other settings as arguments of `train`."""
    fields = dict(config["algo"])
    name = fields.pop("name", None)
    algorithm = registry.resolve(name if algo is None else algo)
    _require_algorithm(name, algorithm)
    schema.require_known("setting", overrides, schema.names(Options) + schema.names(algorithm))
    changed = {key: value for key, value in overrides.items() if value is not None}
    if not isinstance(algorithm, Auto):  # It leaves its settings open, for each candidate to resolve.
        fields = {key: value for key, value in BEFORE_A_SETTING.items() if key in vars(algorithm)} | fields
    own = {key: changed.pop(key) for key in changed.keys() & schema.names(algorithm)}
    fields = overridden(fields, schema.chosen(algorithm) | own)
    given = {name: fields.get(name) for name in schedules.settings_in(algorithm)}
    _ask_again(_missing(config["code"], given))
    options = options_in(config)
    if changed.keys() & set(STOPS):  # To extend a run, set aside the limit that ended it.
        last = (folder.metrics() or [{}])[-1]
        reached = {
            "steps": last.get("steps"),
            "seconds": last.get("seconds"),
            "target": last.get("return_mean"),
        }
        before = Options(**options)
        for stop, value in reached.items():
            if stop in options and value is not None and value >= getattr(before, stop):
                del options[stop]
    if "workers" in changed and "envs" not in changed:
        options["envs"] = max(options.get("envs", 1), Options(workers=changed["workers"]).workers or 1)
    schema.require_known("setting", options, schema.names(Options))
    names, trackers = split_trackers(changed.get("track"))
    if names is None:  # The user's own trackers join those that the run had.
        changed["track"] = [*(Options(track=options.get("track")).track or ()), *trackers] or None
    return type(algorithm)(**fields), options | changed
