"""All that Sounder uses of Numba's insides. `pyproject.toml` bounds Numba to the versions this was run on."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, serialize
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

for_range, stack_slot, unpack_tuple = cgutils.for_range, cgutils.alloca_once_value, cgutils.unpack_tuple

_FULL_WIDTH = '"prefer-vector-width"="512"'
"""Otherwise loops fill half of each register on Intel's processors."""


def _relink(module: Any, old: str, new: str) -> None:
    for function in module.functions:
        if not function.is_declaration and function.linkage == binding.Linkage[old]:
            function.linkage = new


class _Library(JITCodeLibrary):
    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration:
                set.add(function.attributes, _FULL_WIDTH)  # Its own `add` refuses attributes with a value.
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        """A kernel is optimised once, as a whole. Numba's earlier passes are for reference counts, and it has none."""
        module.data_layout = self._codegen._data_layout


class _InnerLibrary(_Library):
    def _optimize_final_module(self) -> None:
        """This copy never runs, so it gets no machine code. Its callers link to another."""
        self._shared_module = self._final_module.clone()
        _relink(self._shared_module, "external", "linkonce_odr")
        for linkage in ("external", "linkonce_odr"):
            _relink(self._final_module, linkage, "available_externally")


class _KernelLibrary(_Library):
    def _optimize_final_module(self) -> None:
        _relink(self._final_module, "linkonce_odr", "internal")
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class InnerCompiler(Compiler):
    """A `pipeline_class` for the functions that kernels call."""

    library: type[_Library] = _InnerLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class KernelCompiler(InnerCompiler):
    """Gives a kernel its own copy of the functions that it calls, optimised once, where it is used.

    Left alone, Numba optimises a function by itself and again in every caller, and fast-math lets the copies
    round differently. All callers would run whichever copy was loaded first: another one in the process that
    compiles than in those that read the cache, so that a machine's first run could not be repeated.
    """

    library = _KernelLibrary


def machine_code(dispatcher: Any) -> bytes:
    """A compiled function as bytes. Numba's own cache is tied to a file's path and time, and to that file alone."""
    return serialize.dumps([overload._reduce() for overload in dispatcher.overloads.values()])


def install(dispatcher: Any, code: bytes) -> None:
    """Undo `machine_code`, without importing all that compiling needs: a third of a second in each process."""
    rtsys.initialize(dispatcher.targetctx)
    for reduced in pickle.loads(code):
        dispatcher.add_overload(CompileResult._rebuild(dispatcher.targetctx, *reduced))


@global_compiler_lock
def compile_routine(name: str, parameters: Sequence[Any], emit: Callable[..., None]) -> tuple[int, bytes]:
    """Return the address and machine code of the function whose body `emit(context, builder, *arguments)` writes."""
    context = cpu_target.target_context.subtarget(enable_nrt=False)
    library = _KernelLibrary(context.codegen(), name)
    library.enable_object_caching()
    module = library.create_ir_module(name)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
    builder = ir.IRBuilder(function.append_basic_block())
    with context.push_code_library(library):
        emit(context, builder, *function.args)
    builder.ret_void()
    library.add_ir_module(module)
    address = library.get_pointer_to_function(name)
    _, _, (code, _) = library.serialize_using_object_code()
    return address, pickle.dumps((name, code))


@global_compiler_lock
def load_routine(saved: bytes) -> int:
    """Undo `compile_routine`. Nothing links to a routine, so its object code is all that is needed."""
    name, code = pickle.loads(saved)
    engine = cpu_target.target_context.codegen()._engine
    engine._ee.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(name)


def entry_point(dispatcher: Any) -> Callable[..., Any]:
    """The function of one signature, without the check of its arguments' types."""
    (overload,) = dispatcher.overloads.values()
    return overload.entry_point


def address_of(dispatcher: Any) -> int:
    """Where the function of one signature is, for `call_address`."""
    (overload,) = dispatcher.overloads.values()
    return overload.library.get_pointer_to_function(overload.fndesc.mangled_name)


def call_address(
    context: Any, builder: Any, address: Any, signature: Any, arguments: Sequence[Any], raises: bool = False
) -> Any:
    """Emit a call of a function that is compiled already. If it `raises`, its exception is passed on."""
    result, parameters = signature.return_type, signature.args
    function = builder.inttoptr(address, context.call_conv.get_function_type(result, parameters).as_pointer())
    status, value = context.call_conv.call_function(builder, function, result, parameters, arguments)
    if raises:
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
    return value


def call_inner(
    context: Any, builder: Any, function: Any, kinds: Sequence[Any], arguments: Sequence[Any]
) -> None:
    """Emit a call of an `inner` function, which is compiled for these kinds of argument."""
    function.compile(tuple(kinds))
    callee = function.overloads[tuple(kinds)]
    context.add_linking_libs([callee.library])
    declared = context.declare_function(builder.module, callee.fndesc)
    context.call_conv.call_function(builder, declared, callee.signature.return_type, kinds, arguments)


def call_named(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call of one of LLVM's intrinsics, or of the C library."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def array_parts(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    """The `data` and `shape` of an array."""
    return context.make_array(kind)(context, builder, array)


def make_array(context: Any, builder: Any, kind: Any, data: Any, shape: Sequence[Any]) -> Any:
    """A contiguous array of one or two axes that does not own its memory."""
    size = ir.IntType(64)(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides = [*(builder.mul(length, size) for length in shape[1:]), size]
    view = context.make_array(kind)(context, builder)
    context.populate_array(view, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
    return view._getvalue()
