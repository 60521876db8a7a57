"""A plan as `config.toml` and the trackers record it."""

from typing import Any

from sounder._agent.policy import describe_model
from sounder._algorithms import registry
from sounder._config.schedules import functions_in
from sounder._envs.source import Source, name_of
from sounder._runs.config import is_plain
from sounder._training.config import NO_ENV, Config
from sounder._training.plan import Plan


def config_table(plan: Plan) -> dict[str, Any]:
    """Return every setting. The user's code is listed under `code`, by name only, to be asked for on resume."""
    config, algo = plan.config, registry.name_of(plan.algorithm)
    model, code = describe_model(plan.policies[0].architecture)
    envs: dict[str, Any] = {}
    for name, env in (("env", config.source), ("eval_env", _other_eval_source(config))):
        if env is not None and env is not NO_ENV:
            (code if env.is_code else envs)[name] = env.name
    data_kwargs: dict[str, Any] = {}
    if (data := plan.data) is not None and config.teacher is None:
        path, reading = data._origin or (data.path, {})
        if path and is_plain(reading):
            envs["data"], data_kwargs = str(path.resolve()), reading
        else:  # It is asked for on resume, as the user's code is.
            code["data"] = f"{data.name}, {data._digest()}"
    arguments = {"env_kwargs": config.source.kwargs}
    if config.eval_source and config.eval_kwargs is not None:
        arguments["eval_env_kwargs"] = config.eval_source.kwargs
    listed = {
        "on_update": ", ".join(map(name_of, config.on_update)),
        "extra_loss": name_of(config.extra_loss) if config.extra_loss else "",
        "shared": ", ".join(config.shared),
        "teacher": "" if config.teacher is None else name_of(config.teacher),
        "algo": algo if config.teacher is None and algo not in registry.ALGORITHMS | registry.OFFLINE else "",
        "policies": plan.mapping.code,
    }
    schedules = {name: name_of(function) for name, function in functions_in(plan.algorithm).items()}
    code |= {name: text for name, text in listed.items() if text} | schedules
    code |= {name: ", ".join(kwargs) for name, kwargs in arguments.items() if not is_plain(kwargs)}
    tables = {
        "algo": {"name": algo}
        | {k: value for k, value in vars(plan.algorithm).items() if k not in schedules},
        "policies": plan.mapping.names,
        "self_play": vars(plan.mapping.self_play) if plan.mapping.self_play else {},
        "model": model,
        "atari": config.source.atari_options,
        **{name: kwargs for name, kwargs in arguments.items() if name not in code},
        "data_kwargs": data_kwargs,
        "code": code,
    }
    return envs | vars(plan.options) | tables


def _other_eval_source(config: Config) -> Source | None:
    """Return the source for evaluation, unless `eval_kwargs` are all that sets it apart."""
    other, source = config.eval_source, config.source
    if other is None or config.eval_kwargs is None or source.given is None:
        return other
    return None if other.given is source.given and other.atari == source.atari else other
