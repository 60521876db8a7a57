"""An environment's machine code: from this process's memory, from the cache, or newly compiled."""

import hashlib
import traceback
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cloudpickle
import numba
import numpy as np

from sounder._compiled_env import CompiledEnv
from sounder._envs.compiled import numba_internals, state
from sounder._envs.compiled.entry import entry_of
from sounder._envs.compiled.numba_internals import EntryCompiler, UserCompiler
from sounder._envs.compiled.reach import OPTIONS, Reach
from sounder._envs.compiled.refusal import Uncompilable, explain
from sounder._envs.compiled.stepping import ENTRY
from sounder._imports import without_collection
from sounder._kernels import cache, jit
from sounder._kernels.numba_internals import address_of, install, machine_code

_dispatchers: dict[str, Any] = {}
"""By cache entry. They are kept for good, as Numba keeps their code."""


class MachineCode:
    """For an instance that has been reset, and for others like it. `address` is that of its `ENTRY`."""

    def __init__(self, env: CompiledEnv) -> None:
        self._reach = reach = Reach(env)
        self._constants = {name: getattr(env, name) for name in reach.constants}
        self._form = _form_of(env)
        self.fields, self.words = state.lay_out(env, reach.fields)
        for name in env.logged:
            if name not in self.fields or self.fields[name].kind not in state.NUMBERS.values():
                raise Uncompilable(
                    f"`logged` names `{name}`, which is not a field that holds a number. Copy it to one"
                )
        libraries = np.__version__, bool(find_spec("scipy"))  # Numba's linear algebra calls SciPy's.
        facts = repr((self.fields, self._form[1:], libraries)).encode()
        key = jit.cache_key([Path(__file__).parent], reach.digest + facts)
        if key not in _dispatchers:
            _dispatchers[key] = self._load(key, env)
        self.address = address_of(_dispatchers[key])

    def require_alike(self, env: CompiledEnv) -> None:
        if _form_of(env) != self._form:
            raise Uncompilable("its copies differ in their class or spaces")
        for name, first in self._constants.items():
            if (own := getattr(env, name, None)) is not first and _contents(own) != _contents(first):
                raise Uncompilable(f"its copies differ in `self.{name}`. Make that a number or an array")

    def frames(self) -> traceback.StackSummary:
        """Where in the user's code the last exception came from."""
        codes = [
            (self._reach.functions[number].__code__, line) for number, line in numba_internals.take_trail()
        ]
        return traceback.StackSummary.from_list(
            [(code.co_filename, code.co_firstlineno + line, code.co_name, None) for code, line in codes]
        )

    def _load(self, key: str, env: CompiledEnv) -> Any:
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

    def _compile(self, key: str, env: CompiledEnv) -> Any:
        entry = entry_of(key, env, self._reach, self.fields)
        entry.__qualname__ = f"entry_{key}"  # Its symbol must be unlike that of any other in the cache.
        dispatcher = numba.njit(pipeline_class=EntryCompiler, no_cpython_wrapper=True, **OPTIONS)(entry)
        UserCompiler.failures.clear()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", numba.NumbaWarning)
                dispatcher.compile(ENTRY)
        except Exception as error:
            function, cause = next(iter(UserCompiler.failures.items()), (entry, error))
            if function is entry:
                code = self._reach.methods["advance"].__code__
                raise Uncompilable.at(
                    code, None, "it must return a reward and a flag on every path"
                ) from error
            raise explain(function.__code__, cause) from error
        return dispatcher


def _form_of(env: CompiledEnv) -> tuple[Any, ...]:
    return type(env), env._out, env._action_dtype, env._action_shape, env._options, env.logged


def _contents(value: Any) -> Any:
    try:
        return hashlib.sha256(cloudpickle.dumps(value)).digest()
    except Exception:
        return id(value)
