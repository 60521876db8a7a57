"""Giving each kernel its own copy of the functions that it calls, optimised once, where it is used.

Left alone, Numba optimises a function by itself and again in every caller, and fast-math lets the copies round
differently. All callers would run whichever copy was loaded first: another one in the process that compiles than
in those that read the cache, so that a machine's first run could not be repeated.
"""

from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

_FULL_WIDTH = '"prefer-vector-width"="512"'
"""Otherwise loops fill half of each register on Intel's processors."""


class _Library(JITCodeLibrary):
    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration:
                set.add(function.attributes, _FULL_WIDTH)  # Its own `add` refuses attributes with a value.
        super().add_ir_module(module)


class _InnerLibrary(_Library):
    def _optimize_final_module(self) -> None:
        """This copy never runs."""


class _KernelLibrary(_Library):
    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == binding.Linkage.linkonce_odr:
                function.linkage = binding.Linkage.internal
        super()._optimize_final_module()


class InnerCompiler(Compiler):
    """A `pipeline_class` for `numba.njit`."""

    library: type[_Library] = _InnerLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class KernelCompiler(InnerCompiler):
    library = _KernelLibrary
