"""The ways to name an environment, reduced to one picklable way of making it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal, NamedTuple

from sounder._config import schema, user_code
from sounder._config.schema import setting
from sounder._envs import copying, dialects, ids, recording
from sounder._envs.normalisers import Quantity
from sounder._workers.machine import require_memory
from sounder.errors import ConfigError

Role = Literal["train", "eval", "probe", "direct"]
_BYTES_PER_PIXEL = 24  # Its running statistics and its scaling, alone.


class EnvContext(NamedTuple):
    """`index` counts the environments of one role over all workers; a vector environment gets its first."""

    index: int  # type: ignore[assignment]
    seed: int
    role: Role


_context = EnvContext(0, 0, "direct")


def env_context() -> EnvContext:
    """Return the `index`, `seed` and `role` of the environment being made, for picking a port or a folder.

    The role is "train", "eval", "probe" for the one that is opened first to read the spaces and closed again, or
    "direct" when it is not Sounder that is making the environment.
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
    """An environment that is already batched: `make(n)` returns a vector of `n`, or always of one size."""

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


class Reading(NamedTuple):
    """What a new agent may make of observations; see `Interface`. A saved agent keeps to its own."""

    images: bool = True
    stacks: bool = True
    offsets: bool = True
    grids: bool = True
    """Whether small grids of codes are images, even where there is no other image."""


@dataclass(frozen=True)
class Source:
    """`make()` returns an environment or, if `vectorized`, `make(n)` returns a vector of them.

    `is_code` says that `name` is not enough to find it again without running the user's code. `given` is the
    registered spec, class, function or `Vectorized` that it stands for, and None for an instance.
    """

    make: Callable[..., Any]
    name: str
    is_code: bool = True
    vectorized: bool = False
    atari: Atari | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    given: Any = None
    release: Callable[[Any], None] = copying.close_quietly
    reading: Reading = Reading()
    compiled: bool | None = None
    """Whether a `CompiledEnv` must be compiled, or must not. With None it is if it can be."""
    size: int | None = None
    """How many environments every vector holds, if the simulator is known to fix that."""
    unnormalised: tuple[Quantity, ...] = ("observations", "rewards")
    """What is read with the environment's running normalisers switched off."""
    frozen_too: bool = False
    """Whether a frozen normaliser of observations is switched off as well, since that of training was."""

    @property
    def kwargs(self) -> dict[str, Any]:
        """The `env_kwargs`, in the form in which they are recorded."""
        return recording.recorded(dict(self.arguments))

    @property
    def atari_options(self) -> dict[str, Any]:
        return {k: v for k, v in dataclasses.asdict(self.atari).items() if k != "id"} if self.atari else {}


def name_of(code: Any) -> str:
    """Return a label for the user's function, class or object."""
    return str(getattr(getattr(code, "func", code), "__name__", type(code).__name__))


def resolve(
    env: Any, kwargs: Mapping[str, Any] | None = None, atari_options: Mapping[str, Any] | None = None
) -> Source:
    """`atari_options` apply if `env` turns out to be the plain id of an Atari game."""
    if not isinstance(kwargs, Mapping | None):
        raise ConfigError(f"env_kwargs must be a dict, not {kwargs!r}.")
    kwargs = recording.restored(dict(kwargs or {}))
    if isinstance(env, Source):
        return env
    if isinstance(env, str):
        place, _, name = env.strip().rpartition(":")
        if not place and (game := ids.game(name)):
            make = functools.partial(_with_own_arguments, game.make, kwargs)
            return Source(make, game.id, is_code=False, arguments=kwargs, given=game.id)
        if not place:
            return _registered(ids.find(name), kwargs, atari_options or {})
        found = _in_module(place, name)
        return dataclasses.replace(resolve(found, kwargs, atari_options), name=env.strip(), is_code=True)
    if isinstance(env, ModuleType) and (
        maker := getattr(env, "parallel_env", None) or getattr(env, "env", None)
    ):
        return dataclasses.replace(resolve(maker, kwargs), name=env.__name__.rpartition(".")[2])
    if ids.is_spec(env) and hasattr(env, "max_cycles"):  # PettingZoo's.
        return dataclasses.replace(resolve(env.make, kwargs), name=env.id)
    if ids.is_spec(env):
        return dataclasses.replace(_registered(env, kwargs, atari_options or {}), is_code=True)
    if isinstance(env, Atari):
        return _atari(env, ids.find(env.id), kwargs)
    if isinstance(env, Vectorized):
        make = functools.partial(_with_own_arguments, env.make, kwargs)
        return Source(make, name_of(env.make), vectorized=True, arguments=kwargs, given=env)
    if hasattr(env, "step") and not isinstance(env, type):
        if kwargs:
            raise ConfigError(
                "env_kwargs cannot change an environment that is already made. Pass its id or class."
            )
        name = name_of(getattr(env, "unwrapped", env))
        if dialects.is_vector(env):
            vector = copying.VectorInstance(env)
            return Source(
                vector, name, vectorized=True, release=vector.release, size=dialects.vector_size(env)
            )
        instance = copying.Instance(env)
        return Source(instance, name, release=instance.release)
    if callable(env):
        if _takes_decide(env) and "decide" not in kwargs:
            raise ConfigError(
                f"{name_of(env)} runs its own loop. Pass sounder.Simulation({name_of(env)}, observation_space, "
                "action_space)."
            )
        make = functools.partial(_with_own_arguments, env, kwargs)
        return Source(make, name_of(env), arguments=kwargs, given=env)
    raise ConfigError(
        f"env must be a Gymnasium id, an environment, or a function that makes one, not {env!r}."
    )


def _takes_decide(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_varnames[: code.co_argcount][:1] == ("decide",)


def for_evaluation(source: Source, env: Any, kwargs: Mapping[str, Any] | None) -> Source | None:
    """Return the source for `eval_env` and `eval_env_kwargs`. One of the same class as `source` gets its arguments."""
    if not isinstance(kwargs, Mapping | None):
        raise ConfigError(f"eval_env_kwargs must be a dict, not {kwargs!r}.")
    if env is None and kwargs is None:
        return None
    if env is None and source.given is None:
        raise ConfigError(
            "eval_env_kwargs cannot change an environment that is already made. Pass its class."
        )
    found = resolve(source.given if env is None else env, kwargs, source.atari_options)
    if kwargs is not None or not source.arguments or _maker(found.given) != _maker(source.given):
        return found
    # Another id of the class, such as a test set, keeps the arguments that it was registered with.
    own = found.given.kwargs if ids.is_spec(found.given) and found.given != source.given else {}
    inherited = {name: value for name, value in source.arguments.items() if name not in own}
    return resolve(env, inherited, source.atari_options)


def _maker(given: Any) -> Any:
    if ids.is_spec(given):
        return ids.entry_point(given)
    return given.make if isinstance(given, Vectorized) else given


def _with_own_arguments(make: Callable[..., Any], kwargs: dict[str, Any], /, *count: int, **more: Any) -> Any:
    return make(*count, **copying.own_copy(kwargs) | more)


def _in_module(place: str, name: str) -> Any:
    """Return a name in a module or, in Gymnasium's form, an id that the module registers."""
    module = user_code.import_module(place)
    if name.isidentifier() and (hasattr(module, name) or ids.registered(name) is None):
        return user_code.import_object(f"{place}:{name}")
    return ids.game(name) or ids.find(name, imported=place)


def _registered(spec: Any, kwargs: dict[str, Any], atari_options: Mapping[str, Any]) -> Source:
    import gymnasium

    if ids.is_atari(spec):
        from sounder._envs import atari

        if atari.can_preprocess(spec, kwargs):
            return _atari(Atari(spec.id, **atari_options), spec, kwargs)
    make = functools.partial(gymnasium.make, ids.portable(spec))
    make = functools.partial(_with_own_arguments, make, {"disable_env_checker": True, **kwargs})
    return Source(make, spec.id, is_code=False, arguments=kwargs, given=spec)


def _atari(settings: Atari, spec: Any, kwargs: dict[str, Any]) -> Source:
    if not ids.is_atari(spec):
        raise ConfigError(f"{settings.id!r} is not an Atari game.")
    from sounder._envs import atari

    if not atari.can_preprocess(spec, kwargs):
        raise ConfigError(
            f"sounder.Atari preprocesses the screen, but {spec.id!r} is asked for an obs_type, sound or wrappers "
            "of its own. Pass the plain id, to train on what it gives."
        )
    frames = f"A stack of {settings.stack:,} frames of {settings.size:,} × {settings.size:,}"
    require_memory(_BYTES_PER_PIXEL * settings.stack * settings.size**2, frames, "Lower size or stack.")
    make = atari.maker(spec, kwargs, settings.size, settings.stack)
    return Source(make, spec.id, is_code=False, vectorized=True, atari=settings, arguments=kwargs, given=spec)
