"""The ways to name an environment, reduced to one picklable way of making it."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sounder._config import schema, user_code
from sounder._config.schema import setting
from sounder.errors import ConfigError, _import_extra, _unknown

Role = Literal["train", "eval", "probe", "direct"]


class EnvContext(NamedTuple):
    """`index` counts the environments of one role over all workers; a vector environment gets its first."""

    index: int  # type: ignore[assignment]
    seed: int
    role: Role


_context = EnvContext(0, 0, "direct")


def env_context() -> EnvContext:
    """The `index`, `seed` and `role` of the environment being made, for picking a port or a folder.

    The role is "train", "eval", "probe" for the one that is opened first to read the spaces and closed
    again, or "direct" when it is not Sounder that is making the environment.
    """
    return _context


@contextlib.contextmanager
def making(context: EnvContext) -> Iterator[None]:
    global _context
    previous, _context = _context, context
    try:
        yield
    finally:
        _context = previous


@dataclass(frozen=True)
class Vectorized:
    """An environment that is already batched: `make(n)` returns a vector environment of `n`."""

    make: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.make):
            raise ConfigError(
                f"Vectorized takes a function of the number of environments, not {self.make!r}."
            )


@dataclass(frozen=True)
class Atari(schema.Settings):
    """An Atari game with standard preprocessing. Returns are always true scores of whole games."""

    id: str
    size: int = setting(schema.integer(8), "side of the grey frames, in pixels", 84)
    stack: int = setting(schema.integer(), "frames in an observation", 4)
    clip_rewards: bool = setting(schema.flag, "learn from rewards clipped to -1..1", True)
    episodic_life: bool = setting(schema.flag, "learn as if a lost life ended the episode", False)


@dataclass(frozen=True)
class Source:
    """`make()` returns an environment or, if `vectorized`, `make(n)` returns a vector of them.

    `is_code` says that `name` is not enough to find it again without running the user's code.
    """

    make: Callable[..., Any]
    name: str
    is_code: bool = True
    vectorized: bool = False
    atari: Atari | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def atari_options(self) -> dict[str, Any]:
        return {k: v for k, v in dataclasses.asdict(self.atari).items() if k != "id"} if self.atari else {}


def _spec(env_id: str) -> Any:
    import gymnasium

    if env_id not in gymnasium.registry:
        if env_id.startswith("sounder/"):
            import sounder.tasks  # noqa: F401
        elif env_id.startswith("ALE/") or "NoFrameskip" in env_id:
            _import_extra("ale_py", "atari")
        else:
            with contextlib.suppress(ImportError):
                import ale_py  # noqa: F401
    if env_id not in gymnasium.registry:
        raise _unknown("environment", env_id, gymnasium.registry)
    return gymnasium.registry[env_id]


def _make_atari(count: int, **options: Any) -> Any:
    vector_env = _import_extra("ale_py.vector_env", "atari")
    return vector_env.AtariVectorEnv(num_envs=count, **options)


def _atari(atari: Atari, kwargs: Mapping[str, Any]) -> Source:
    spec = _spec(atari.id)
    if "ale_py" not in str(spec.entry_point):
        raise ConfigError(f"{atari.id!r} is not an Atari game.")
    inherited = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")
    options = {name: spec.kwargs[name] for name in inherited if name in spec.kwargs}
    options |= {"img_height": atari.size, "img_width": atari.size, "stack_num": atari.stack, "num_threads": 1}
    # Clipping and lives are applied later, so that the true score is still known.
    options |= {"reward_clipping": False, "episodic_life": False, "autoreset_mode": "SameStep"}
    make = functools.partial(_make_atari, **(options | dict(kwargs)))
    return Source(make, atari.id, is_code=False, vectorized=True, atari=atari, kwargs=kwargs)


def _registered(env_id: str, kwargs: Mapping[str, Any], atari_options: Mapping[str, Any]) -> Source:
    import gymnasium

    spec = _spec(env_id)
    if "ale_py" in str(spec.entry_point):
        return _atari(Atari(env_id, **atari_options), kwargs)
    if "mujoco" in str(spec.entry_point):
        _import_extra("mujoco", "mujoco")
    if isinstance(spec.entry_point, str):  # A worker has neither this registry nor this `__main__`.
        spec = dataclasses.replace(
            spec, entry_point=gymnasium.envs.registration.load_env_creator(spec.entry_point)
        )
    spec = dataclasses.replace(spec, order_enforce=False)  # Every environment is reset as soon as it is made.
    make = functools.partial(gymnasium.make, spec, **{"disable_env_checker": True, **kwargs})
    return Source(make, env_id, is_code=False, kwargs=kwargs)


def name_of(code: Any) -> str:
    """A label for the user's function, class or object."""
    return str(getattr(getattr(code, "func", code), "__name__", type(code).__name__))


def resolve(
    env: Any, kwargs: Mapping[str, Any] | None = None, atari_options: Mapping[str, Any] | None = None
) -> Source:
    """`atari_options` apply if `env` turns out to be the plain id of an Atari game."""
    if not isinstance(kwargs, Mapping | None):
        raise ConfigError(f"env_kwargs must be a dict, not {kwargs!r}.")
    kwargs = dict(kwargs or {})
    if isinstance(env, Source):
        return env
    if isinstance(env, str):
        place, _, name = env.strip().rpartition(":")
        if not place:
            return _registered(name, kwargs, atari_options or {})
        if name.isidentifier():
            found = user_code.import_object(env.strip())
        else:  # Gymnasium's form: a module that registers the id.
            user_code.import_module(place)
            found = name
        return dataclasses.replace(resolve(found, kwargs, atari_options), name=env.strip(), is_code=True)
    if isinstance(env, Atari):
        return _atari(env, kwargs)
    if isinstance(env, Vectorized):
        return Source(
            functools.partial(env.make, **kwargs), name_of(env.make), vectorized=True, kwargs=kwargs
        )
    if hasattr(env, "step") and not isinstance(env, type):
        if kwargs:
            raise ConfigError(
                "env_kwargs cannot change an environment that is already made. Pass its id or class."
            )
        return Source(functools.partial(_copy, env), name_of(getattr(env, "unwrapped", env)))
    if callable(env):
        return Source(functools.partial(env, **kwargs), name_of(env), kwargs=kwargs)
    raise ConfigError(
        f"env must be a Gymnasium id, an environment, or a function that makes one, not {env!r}."
    )


def _copy(env: Any) -> Any:
    try:
        return copy.deepcopy(env)
    except Exception as error:
        raise ConfigError(
            f"The environment cannot be copied ({error}). Pass its class, or a function that makes it."
        ) from error
