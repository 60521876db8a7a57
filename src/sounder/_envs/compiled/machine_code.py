"""An environment's machine code: from this process's memory, from the cache, or newly compiled."""

import hashlib
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numba
import numpy as np

from sounder._compiled_env import Compilable, CompiledEnv
from sounder._envs.compiled import compiler, numba_internals, state
from sounder._envs.compiled.calls import ENTRY
from sounder._envs.compiled.compiler import EntryCompiler, UserCompiler
from sounder._envs.compiled.entry import entry_of
from sounder._envs.compiled.guards import Facts
from sounder._envs.compiled.kinds import Flow, Kinds, kinds_of
from sounder._envs.compiled.reach import OPTIONS, Reach
from sounder._envs.compiled.refusal import Doubt, Uncompilable, explain
from sounder._imports import without_collection
from sounder._kernels import cache, jit
from sounder._kernels.numba_internals import address_of, install, machine_code
from sounder._shared_values import SharedValue
from sounder._specs.interface import MASK_KEY

_dispatchers: dict[str, Any] = {}
"""By cache entry. They are kept for good, as Numba keeps their code."""


class Form(NamedTuple):
    """What environments must have in common to run the same code."""

    kind: type
    out: np.dtype
    action_dtype: Any
    action_shape: Any
    options: int
    picked: tuple[str, ...] | None
    """The path of the list from which a `Pick` chooses."""
    logged: tuple[str, ...]
    players: int
    simultaneous: bool


class MachineCode:
    """For an instance that has been reset, and for others like it. `address` is that of its `ENTRY`."""

    def __init__(self, env: Compilable) -> None:
        self._reach = reach = Reach(env)
        self._constants = {name: getattr(env, name) for name in reach.constants}
        self.form = _form_of(env)
        self.watched, self.arrays = reach.watched, reach.arrays
        self.fields, self.words = state.lay_out(env, reach.fields)
        for name in [name for name in env._compiled_methods() if name not in reach.methods]:
            raise Uncompilable(
                f"`{name}` is not a plain method of its class. Define it with `def`, undecorated"
            )
        if MASK_KEY in (env._out.names or ()):
            raise Uncompilable(f"its observation has an {MASK_KEY!r}. Give masks in `legal` instead")
        for name in env.logged:
            if name not in self.fields or self.fields[name].kind not in state.NUMBERS.values():
                raise Uncompilable(
                    f"`logged` names `{name}`, which is not a field that holds a number. Copy it to one"
                )
        for name in self.fields.keys() - reach.assigned:
            if not self.fields[name].read_only and _is_among(getattr(env, name), reach.arrays):
                raise Uncompilable(
                    f"`self.{name}` shares its memory with an array that is not a field. Use one name for it, or a copy"
                )
        self._kinds = {name: _first_kinds(env, name) for name in (*self.fields, *reach.constants)}
        libraries = np.__version__, bool(find_spec("scipy"))  # Numba's linear algebra calls SciPy's.
        facts = repr(
            (self.fields, self.form[1:], libraries, [sorted(map(str, x)) for x in self._kinds.values()])
        ).encode()
        key = jit.cache_key([Path(__file__).parent], reach.digest + facts)
        if key not in _dispatchers:
            _dispatchers[key] = self._load(key, env)
        self.address = address_of(_dispatchers[key])

    def require_alike(self, env: Compilable) -> None:
        if _form_of(env) != self.form:
            raise Uncompilable("its copies differ in their class or spaces")
        for name, first in self._constants.items():
            if (own := getattr(env, name, None)) is not first and _contents(own) != _contents(first):
                raise Uncompilable(f"its copies differ in `self.{name}`. Make that a number or an array")

    def places(self, names: Sequence[str]) -> np.ndarray:
        """Return, for each of these fields that hold a number, a row of its word and whether it is a float."""
        places = [(self.fields[name].word, self.fields[name].kind == numba.float64) for name in names]
        return np.array(places, np.int64).reshape(-1, 2)

    def explain(self, error: Exception) -> Uncompilable:
        """Return where the exception that compiled code has just raised came from, and why."""
        reason = str(error) if isinstance(error, Doubt) else f"compiled code raises {error!r}"
        if (site := compiler.take_site()) is None:
            return Uncompilable(reason)
        code = self._reach.functions[site[0]].__code__
        return Uncompilable.at(code, code.co_firstlineno + site[1], reason)

    def _load(self, key: str, env: Compilable) -> Any:
        if not self._reach.is_portable:
            with without_collection():
                return self._compile(key, env)
        name = f"environment-{key}"
        if (code := cache.read(name)) is None:
            what = f"{type(env).__name__} (once for each version of its code)"
            with cache.turn_to_write(name, what), without_collection():
                if (code := cache.read(name)) is None:
                    dispatcher = self._compile(key, env)
                    if numba_internals.can_be_saved(dispatcher):
                        cache.write(name, machine_code(dispatcher))
                    return dispatcher
        dispatcher = numba.njit(lambda: None)
        install(dispatcher, code)
        return dispatcher

    def _compile(self, key: str, env: Compilable) -> Any:
        entry = entry_of(key, env, self._reach, self.fields)
        reach = self._reach
        inherited = [(name, function) for (_, name), function in reach.inherited.items()]
        facts = Facts(key, Flow(self._kinds, [*reach.methods.items(), *reach.properties.items(), *inherited]))
        for each in (entry, *reach.functions):
            each.facts = facts  # type: ignore[attr-defined]
        entry.__qualname__ = f"entry_{key}"  # Its symbol must be unlike that of any other in the cache.
        dispatcher = numba.njit(pipeline_class=EntryCompiler, no_cpython_wrapper=True, **OPTIONS)(entry)
        UserCompiler.failures.clear()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", numba.NumbaWarning)
                dispatcher.compile(ENTRY)
        except Exception as error:
            function, cause = next(iter(UserCompiler.failures.items()), (entry, error))
            if function is not entry:
                raise explain(function.__code__, cause) from error
            if isinstance(env, CompiledEnv):
                reason = "it must take an action and `rng`, and must return a reward and a flag"
            else:
                reason = (
                    "it must take an action, `rewards` and `rng`, and must return a flag, and `turn` a number"
                )
            raise Uncompilable.at(self._reach.methods["advance"].__code__, None, reason) from error
        return dispatcher


def _form_of(env: Compilable) -> Form:
    acting = env._action_dtype, env._action_shape, env._options, env._picked_list
    return Form(type(env), env._out, *acting, env.logged, env._player_count, env._simultaneous)


def _first_kinds(env: Compilable, name: str) -> Kinds:
    value = getattr(env, name)
    return kinds_of(value.get() if isinstance(value, SharedValue) else value)


def _is_among(value: Any, arrays: list[np.ndarray]) -> bool:
    return isinstance(value, np.ndarray) and any(np.may_share_memory(value, each) for each in arrays)


def _contents(value: Any) -> Any:
    try:
        return hashlib.sha256(cloudpickle.dumps(value)).digest()
    except Exception:
        return id(value)
