"""Giving each kernel its own copy of the functions that it calls, optimised once, where it is used.

Left alone, Numba optimises a function by itself and again in every caller, and fast-math lets the copies round
differently. All callers would run whichever copy was loaded first: another one in the process that compiles than
in those that read the cache, so that a machine's first run could not be repeated.
"""

from typing import Any

from llvmlite import binding
from numba import types
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import intrinsic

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


def by_symbol(compiled: Any) -> Any:
    """A kernel of one signature, for another kernel to call where it is. A plain call would compile a copy."""
    (overload,) = compiled.overloads.values()
    result, parameters = overload.signature.return_type, overload.signature.args
    symbol = f"{compiled.__module__}.{compiled.__name__}"  # Numba's own name differs between compilations.
    binding.add_symbol(symbol, overload.library.get_pointer_to_function(overload.fndesc.mangled_name))

    @intrinsic
    def call(typing: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            kind = context.call_conv.get_function_type(result, parameters)
            function = cgutils.get_or_insert_function(builder.module, kind, symbol)
            values = cgutils.unpack_tuple(builder, packed[0])
            status, value = context.call_conv.call_function(builder, function, result, parameters, values)
            with cgutils.if_unlikely(builder, status.is_error):
                context.call_conv.return_status_propagate(builder, status)
            return value

        return result(types.StarArgTuple.from_types(parameters)), generate

    return call
