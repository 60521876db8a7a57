"""What compiling the user's code needs of Numba's insides, beyond `_kernels/numba_internals.py`."""

import ctypes
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, compiler_machinery, lowering, typed_passes
from numba.core import ir as statements
from numba.core.errors import TypingError
from numba.core.imputils import impl_ret_borrowed as borrowed
from numba.core.typing.templates import AttributeTemplate
from numba.np.numpy_support import as_dtype

from sounder._kernels.numba_internals import InnerCompiler, KernelCompiler

__all__ = ["AttributeTemplate", "as_dtype", "borrowed"]

_INT64 = ir.IntType(64)
_TRAIL_SYMBOL = "sounder_trail"
_trail = np.zeros(16, np.int64)
"""The statements that the last exception left by, outermost first. Each is a function's number and a line in it."""
binding.add_symbol(_TRAIL_SYMBOL, _trail.ctypes.data)
_LINE_BITS = 32


def take_trail() -> list[tuple[int, int]]:
    """For the last exception: each function's `number`, and the line counted from its first."""
    sites, _trail[:] = _trail.tolist(), 0
    return [divmod(site - 1, 1 << _LINE_BITS) for site in sites if site]


def _require_inside(index: Any, length: int) -> None:
    for each in np.asarray(index).flat:
        if not -length <= each < length:
            raise IndexError("index is out of bounds")


def _require_length(flags: int, length: int) -> None:
    if flags != length:
        raise IndexError("a boolean index is not as long as the array")


def _axes_taken(kind: Any) -> int:
    if isinstance(kind, types.Array) and kind.dtype == types.boolean:
        return kind.ndim
    return 0 if kind in (types.none, types.ellipsis) else 1


class _UserLowering(lowering.Lower):
    """Adds what Numba's own leaves out: checks of index arrays, the place of an exception, and `assign`."""

    def lower_inst(self, statement: Any) -> None:
        first, known = self.builder.block, len(self.function.blocks)
        for array, index in self._indexings(statement):
            self._check_index_arrays(array, index)
        kind = self.typeof(statement.target.name) if isinstance(statement, statements.SetAttr) else None
        if kind is not None and hasattr(kind, "assign"):  # It gets the value before any lossy cast.
            target, value = (self.loadvar(each.name) for each in (statement.target, statement.value))
            given = self.typeof(statement.value.name)
            try:
                kind.assign(self.context, self.builder, target, statement.attr, given, value)
            except TypeError as error:
                raise TypingError(str(error), loc=self.loc) from None
        else:
            super().lower_inst(statement)
        if not isinstance(statement, statements.Return):
            for block in (first, *self.function.blocks[known:]):
                if isinstance(block.terminator, ir.Ret):
                    self._leave_trail(block)

    def _indexings(self, statement: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(statement, statements.SetItem):
            yield statement.target, statement.index
        elif isinstance(statement, statements.Assign) and getattr(statement.value, "op", None) == "getitem":
            yield statement.value.value, statement.value.index

    def _check_index_arrays(self, array: Any, index: Any) -> None:
        """With an array anywhere in an index, `boundscheck` does nothing."""
        context, builder = self.context, self.builder
        array_kind, index_kind = self.typeof(array.name), self.typeof(index.name)
        several = isinstance(index_kind, types.BaseTuple)
        kinds = list(index_kind) if several else [index_kind]
        if not isinstance(array_kind, types.Array) or not any(isinstance(x, types.Array) for x in kinds):
            return

        def shape(kind: Any, value: Any) -> list[Any]:
            return cgutils.unpack_tuple(builder, context.make_array(kind)(context, builder, value).shape)

        lengths, value = shape(array_kind, self.loadvar(array.name)), self.loadvar(index.name)
        axis = 0
        for kind, part in zip(
            kinds, cgutils.unpack_tuple(builder, value) if several else [value], strict=True
        ):
            if kind == types.ellipsis:
                axis += array_kind.ndim - sum(map(_axes_taken, kinds))
            elif isinstance(kind, types.Array) and kind.dtype == types.boolean:
                for pair in zip(shape(kind, part), lengths[axis:], strict=False):
                    context.compile_internal(
                        builder, _require_length, types.void(types.intp, types.intp), pair
                    )
            elif isinstance(kind, types.Array | types.Integer):
                signature = types.void(types.unliteral(kind), types.intp)
                context.compile_internal(builder, _require_inside, signature, [part, lengths[axis]])
            axis += _axes_taken(kind)

    def _leave_trail(self, block: Any) -> None:
        function, builder = self.func_ir.func_id.func, self.builder
        if (number := getattr(function, "number", None)) is None:
            return
        site = 1 + (number << _LINE_BITS) + max(0, self.loc.line - function.__code__.co_firstlineno)
        trail = self.module.globals.get(_TRAIL_SYMBOL) or ir.GlobalVariable(
            self.module, _INT64, _TRAIL_SYMBOL
        )
        with builder.goto_block(block):
            cgutils.raw_memmove(builder, builder.gep(trail, [_INT64(1)]), trail, _INT64(len(_trail) - 1), 8)
            builder.store(_INT64(site), trail)


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _UserLoweringPass(typed_passes.NativeLowering):
    _name = "sounder_user_lowering"
    lowering_class = _UserLowering


class UserCompiler(InnerCompiler):
    """A `pipeline_class` for the user's functions.

    `failures` has the error of each function that has not compiled since, innermost first. What reaches the
    outermost caller is all of them in one text.
    """

    failures: ClassVar[dict[Any, Exception]] = {}

    def define_pipelines(self) -> Any:
        (passes,) = super().define_pipelines()
        passes.passes = [
            (_UserLoweringPass if each is typed_passes.NativeLowering else each, description)
            for each, description in passes.passes
        ]
        passes.finalize()
        return [passes]

    def compile_extra(self, function: Any) -> Any:
        try:
            result = super().compile_extra(function)
            if any(isinstance(kind, types.RecursiveCall) for kind in self.state.typemap.values()):
                raise TypingError("recursion")
        except Exception as error:
            self.failures.setdefault(function, error)
            raise
        self.failures.pop(function, None)
        return result


class EntryCompiler(UserCompiler):
    library = KernelCompiler.library


def can_be_saved(dispatcher: Any) -> bool:
    """Not if its code holds an address in this process, as it does for a large global array."""
    return not any(overload.library.has_dynamic_globals for overload in dispatcher.overloads.values())


def load_runtime(dispatcher: Any) -> None:
    """Define the symbols that saved code may refer to, such as those for hashing."""
    dispatcher.targetctx.refresh()


def array_at(context: Any, builder: Any, kind: Any, data: Any, shape: list[Any], owner: Any = None) -> Any:
    """Emit a contiguous array, from the addresses of its numbers and of the `MemInfo` that owns them, if any does."""
    from numba.np.arrayobj import populate_array

    array = context.make_array(kind)(context, builder)
    strides = [size := _INT64(as_dtype(kind.dtype).itemsize)]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(length, strides[0]))
    owner = owner and builder.inttoptr(owner, array.meminfo.type)
    populate_array(array, builder.inttoptr(data, array.data.type), shape, strides[: kind.ndim], size, owner)
    return array._getvalue()


def release(meminfo: int) -> None:
    """Give up a reference to memory that compiled code allocated."""
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(binding.address_of_symbol("NRT_MemInfo_release"))(meminfo)


BIT_GENERATOR = types.NumPyRandomBitGeneratorType("bit_generator")


def bit_generator_words(generator: np.random.Generator) -> list[int]:
    """The addresses of a generator's state and of the functions that draw from it."""
    own = generator.bit_generator.ctypes
    functions = own.next_uint64, own.next_uint32, own.next_double
    return [own.state_address, *(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions)]


def make_bit_generator(context: Any, builder: Any, words: Any) -> Any:
    """Emit the `BIT_GENERATOR` whose `bit_generator_words` are at a pointer."""
    made = cgutils.create_struct_proxy(BIT_GENERATOR)(context, builder)
    for n, name in enumerate(("state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double")):
        setattr(made, name, builder.load(builder.gep(words, [_INT64(n)])))
    return made._getvalue()


def bounded_draws() -> tuple[Any, ...]:
    """NumPy's ways to draw an integer from 0 to a bound: under 32 bits, of just 32, of more, and for a shuffle."""
    from numba.np.random import generator_core, random_methods

    return (
        random_methods.buffered_bounded_lemire_uint32,
        generator_core.next_uint32,
        random_methods.bounded_lemire_uint64,
        random_methods.random_interval,
    )
