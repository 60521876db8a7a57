"""Giving each kernel its own copy of the functions that it calls.

Numba optimises a function again in every caller, and fast-math lets the copies round differently. Left alone,
all callers would run whichever copy was loaded first: another one in the process that compiles than in those that
read the cache, so that a machine's first run could not be repeated.
"""

from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Library(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == binding.Linkage.linkonce_odr:
                function.linkage = binding.Linkage.internal
        super()._optimize_final_module()


class SelfContained(Compiler):
    """A `pipeline_class` for `numba.njit`."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)
