"""From a config file and flags to the arguments of `sounder.train`."""

import argparse
import re
from pathlib import Path
from typing import Any

from sounder._algorithms import registry
from sounder._cli import flags, log_flags
from sounder._config import schedules, schema, user_code
from sounder._config.options import Options
from sounder._envs.source import Atari, resolve
from sounder._learning.base import Offline, overridden
from sounder._models.model import Model
from sounder._runs import config as config_file
from sounder._runs.files import unused_folder
from sounder._training.config import only_log
from sounder._training.resuming import log_in, options_in
from sounder._training.saved_policies import Partial
from sounder.errors import ConfigError, _unknown

_RECIPES = Path(__file__).parent.parent / "recipes"


def _recipes() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.toml"))


def add_env_and_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "env",
        metavar="ENV",
        help="a Gymnasium id, FILE.py:NAME or package.module:NAME; for iql, td3+bc and bc, a log",
    )
    parser.add_argument("--out", metavar="DIR", help="the folder to write (default: a new one under runs/)")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "algo", metavar="ALGO", help=f"{', '.join(registry.NAMED)}, or your own as FILE.py:NAME"
    )
    add_env_and_out(parser)
    parser.add_argument(
        "--config",
        metavar="FILE.toml",
        help=f"settings that flags override; or a recipe: {', '.join(_recipes())}",
    )
    parser.add_argument("--init", metavar="RUN", help="start from this run's or saved agent's weights")
    parser.add_argument("--partial", action="store_true", help="take only as much of --init as fits")
    log_flags.add_data(parser)
    flags.add_env_kwargs(parser)
    flags.add_eval_env(parser)
    flags.add_model(parser)
    flags.add_game(parser)
    flags.add_output(parser)
    flags.add_settings(parser, "run", [Options])
    flags.add_algorithm_settings(parser)
    flags.add_settings(parser, "model", [Model])
    flags.add_settings(parser, "Atari", [Atari], prefix="atari_")


def _read_config(name: str | None) -> dict[str, Any]:
    if name is None:
        return {table: {} for table in config_file.TABLES}
    path = Path(name).expanduser()
    if not path.exists() and not path.suffix:
        if name not in _recipes():
            raise _unknown("recipe", name, _recipes())
        path = _RECIPES / f"{name}.toml"
    return config_file.read(path)


def train_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    """All but `out`. `algo` is an Algorithm, and `env` is resolved."""
    if arguments.partial and not arguments.init:
        raise ConfigError("--partial needs --init, the agent to take from.")
    config = _read_config(arguments.config)
    named = user_code.import_object(arguments.algo) if ":" in arguments.algo else arguments.algo
    algorithm = registry.resolve(named)
    kind, fields = type(algorithm), dict(config["algo"])
    if (written_for := fields.pop("name", None)) not in (None, registry.name_of(algorithm)):
        raise ConfigError(
            f"{arguments.config} holds settings for {written_for}, not {registry.name_of(algorithm)}."
        )
    options, model = options_in(config), dict(config["model"])
    # A short file may leave out the tables' headings.
    schema.require_known(
        "setting", options, [n for part in (Options, kind, Model) for n in schema.names(part)]
    )
    for table, owner in ((fields, kind), (model, Model)):
        table |= {name: options.pop(name) for name in options.keys() & schema.names(owner)}
    fields = overridden(fields, flags.given(arguments, *registry.NAMED.values()))
    model |= flags.given(arguments, Model)
    options |= flags.given(arguments, Options)
    for part in ("model", "encoder"):
        if part in config["code"] and not (arguments.model or model.get("encoder")):
            raise ConfigError(
                f"{arguments.config} is for your own {part}. Name it again: --{part} FILE.py:NAME."
            )
    for name in config["code"].keys() & set(schedules.settings_in(kind)) - fields.keys():
        raise ConfigError(
            f"{arguments.config} has your own schedule for {name}. Name it again: --{name} FILE.py:NAME."
        )
    if "policies" in config["code"] and not arguments.players:
        raise ConfigError(
            f"{arguments.config} has your own players ({config['code']['policies']}). Name them again: --policy."
        )
    own = flags.model(arguments)
    if own is not None and "encoder" in config["code"]:
        model["encoder"], own = own, None
    chosen = one_model(own, model)
    sources = (
        _log_alone(arguments, algorithm, config)
        if isinstance(algorithm, Offline)
        else _env_and_log(arguments, config)
    )
    return (
        vars(Options(**options))
        | sources
        | {
            "algo": kind(**vars(algorithm) | fields),
            "model": chosen,
            "init": Partial(arguments.init) if arguments.partial else arguments.init,
            "policies": config["policies"] | flags.players(arguments) or None,
            "self_play": flags.self_play(arguments, config),
            "eval_env": arguments.eval_env or config.get("eval_env"),
            "eval_env_kwargs": flags.eval_env_kwargs(arguments, config),
            "progress": arguments.progress,
        }
    )


def _env_and_log(arguments: argparse.Namespace, config: dict[str, Any]) -> dict[str, Any]:
    if Path(arguments.env).is_file() and not arguments.env.endswith(".py"):
        raise ConfigError(
            f"{arguments.algo} learns in an environment, and {arguments.env} is a file. To learn from a log alone, "
            "use iql, td3+bc or bc."
        )
    atari = config["atari"] | flags.given(arguments, Atari, prefix="atari_")
    source = resolve(arguments.env, config["env_kwargs"] | flags.env_kwargs(arguments), atari)
    if atari and not source.atari:
        raise ConfigError(f"{', '.join(atari)} are Atari settings, and {arguments.env} is not an Atari game.")
    if "data" in config["code"] and not arguments.data:
        raise ConfigError(
            f"{arguments.config} is for a run that also learns from a log. Name it again: --data."
        )
    return {
        "env": source,
        "data": log_in(config, log_flags.dataset(arguments.data or config.get("data"), arguments)),
    }


def _log_alone(arguments: argparse.Namespace, algorithm: Offline, config: dict[str, Any]) -> dict[str, Any]:
    from sounder._data.dataset import as_dataset

    log = only_log(algorithm, log_flags.dataset(arguments.env, arguments), arguments.data)
    return {"env": as_dataset(log_in(config, log)), "env_kwargs": flags.env_kwargs(arguments)}


def one_model(own: Any, settings: dict[str, Any]) -> Any:
    """From `--model`, or from the settings of the built-in one."""
    if own is not None and settings:
        raise ConfigError(
            f"--model is a whole network, so {', '.join(settings)} cannot apply. For an encoder: --encoder."
        )
    return own or (Model(**settings) if settings else None)


def new_folder(arguments: argparse.Namespace, suffix: str = "") -> Path:
    """`--out`, or an unused name under runs/."""
    if arguments.out:
        return Path(arguments.out)
    words = (
        re.sub(r"[^\w.-]+", "-", name.rpartition(":")[2]).strip(".-")
        for name in (arguments.algo, arguments.env)
    )
    return unused_folder("-".join(words) + suffix)
