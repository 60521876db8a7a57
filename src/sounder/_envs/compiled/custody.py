"""Who has an environment's state: its instance, or its row.

While the row has it, the instance is of another class, which takes it back at the first touch. So a hook that keeps
instances reads and writes what it would in Python, and a run without one pays nothing.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from gymnasium import wrappers

from sounder._compiled_env import Compilable
from sounder._envs import dialects
from sounder._envs.compiled.machine_code import MachineCode
from sounder._envs.compiled.state import States


def _recalling(access: Callable[..., Any]) -> Callable[..., Any]:
    def method(env: Any, *arguments: Any) -> Any:
        object.__getattribute__(env, "_recall")()
        return access(env, *arguments)

    return method


@functools.cache
def _away(root: type) -> type:
    """Return a class for instances whose fields are out of date, with the memory layout of `root`."""
    accesses: dict[str, Any] = {"__getattribute__": getattr, "__setattr__": setattr, "__delattr__": delattr}
    members = {name: _recalling(access) for name, access in accesses.items()}
    return type(root)("CompiledEnv", (root,), {"__slots__": (), **members})


def _root_of(kind: Any) -> type:
    """Return the oldest ancestor with a class's layout. A subclass of the user's own might get registered."""
    while kind.__base__.__dictoffset__ and kind.__base__.__basicsize__ == kind.__basicsize__:
        kind = kind.__base__
    return kind


class Custody:
    """`at_home` has the environments whose instances are up to date. Hold the `lock` while rows run."""

    def __init__(self, kind: type, code: MachineCode, count: int) -> None:
        self.kind, self._code, self.states = kind, code, States(code.fields, code.words, count)
        self.at_home, self.lock = set(range(count)), threading.RLock()
        self._away = _away(_root_of(kind))
        self._layers: dict[int, list[Any]] = {}

    def send(self, n: int, env: Any) -> None:
        """Move the state of an environment that is at home into its row, or raise `Uncompilable`."""
        *_, bare = self._layers[n] = dialects.layers(env)
        self._code.require_alike(bare)
        self.states.push(n, bare)
        vars(bare)["_recall"] = functools.partial(self.recall, n)
        object.__setattr__(bare, "__class__", self._away)
        self.at_home.remove(n)

    def recall(self, n: int) -> Compilable:
        """Return the instance of an environment that has been sent, with its state in it."""
        with self.lock:
            bare = self._layers[n][-1]
            if n not in self.at_home:
                self.at_home.add(n)
                object.__setattr__(bare, "__class__", self.kind)
                del vars(bare)["_recall"]
                self.states.pull(n, bare)
                self.states.clear(n)
                self.set_clocks(n)
            return bare

    def set_clocks(self, n: int) -> None:
        """Tell the time limits around an instance how long its episode has lasted."""
        *around, bare = self._layers[n]
        for wrapper in around:
            if type(wrapper) is wrappers.TimeLimit:
                wrapper._elapsed_steps = bare._elapsed

    def recall_all(self) -> None:
        for n in self._layers:
            self.recall(n)

    def members(self, n: int) -> dict[str, Any]:
        """Return an instance's attributes as they were sent, without taking its state back."""
        members = object.__getattribute__(self._layers[n][-1], "__dict__")
        return {name: value for name, value in members.items() if name != "_recall"}
