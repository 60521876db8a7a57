"""What compiling the user's code needs of Numba's insides, beyond `_kernels/numba_internals.py`."""

import ctypes
from typing import Any, ClassVar

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, compiler_machinery, lowering, typed_passes
from numba.core import ir as statements
from numba.core.errors import TypingError
from numba.core.imputils import impl_ret_borrowed as borrowed
from numba.core.typing.templates import AttributeTemplate
from numba.cpython import hashing  # noqa: F401  # It defines symbols that cached code with a set refers to.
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


def _require_broadcast(given: int, length: int) -> None:
    if given != length and given != 1:
        raise ValueError("operands could not be broadcast together")


def _takes_an_axis(kind: Any) -> bool:
    return kind not in (types.none, types.ellipsis)


class _UserLowering(lowering.Lower):
    """Adds what Numba's own leaves out: some checks of indices and shapes, the place of an exception, and `assign`."""

    def lower_inst(self, statement: Any) -> None:
        first, known = self.builder.block, len(self.function.blocks)
        try:
            self._lower_checked(statement)
        except Exception as error:  # Not all of them say where.
            raise TypingError(str(error) or type(error).__name__, loc=self.loc) from error
        if not isinstance(statement, statements.Return):
            for block in (first, *self.function.blocks[known:]):
                if isinstance(block.terminator, ir.Ret):
                    self._leave_trail(block)

    def _lower_checked(self, statement: Any) -> None:
        expression: Any = statement.value if isinstance(statement, statements.Assign) else None
        operation = getattr(expression, "op", None)
        if isinstance(statement, statements.SetItem):
            self._check_index_arrays(statement.target, statement.index)
        elif operation == "getitem":
            self._check_index_arrays(expression.value, expression.index)
        elif operation == "inplace_binop":
            self._check_operands([expression.rhs], expression.lhs)
        elif operation == "call":
            function = getattr(self.typeof(expression.func.name), "typing_key", None)
            if isinstance(function, np.ufunc) and len(expression.args) > function.nin:
                self._check_operands(expression.args[: function.nin], expression.args[function.nin])
        elif isinstance(statement, statements.SetAttr):
            (kind, target), (given, value) = map(self._variable, (statement.target, statement.value))
            if hasattr(kind, "assign"):  # It gets the value before any lossy cast.
                return kind.assign(self.context, self.builder, target, statement.attr, given, value)
        super().lower_inst(statement)

    def _variable(self, variable: Any) -> tuple[Any, Any]:
        return self.typeof(variable.name), self.loadvar(variable.name)

    def _shape(self, kind: Any, value: Any) -> list[Any]:
        """Empty for anything but an array."""
        if not isinstance(kind, types.Array):
            return []
        return cgutils.unpack_tuple(
            self.builder, self.context.make_array(kind)(self.context, self.builder, value).shape
        )

    def _require(self, check: Any, value: Any, length: Any, kind: Any = types.intp) -> None:
        self.context.compile_internal(self.builder, check, types.void(kind, types.intp), [value, length])

    def _check_operands(self, operands: list[Any], result: Any) -> None:
        """Given an array for the result, as in `a += b`, Numba reads past the end of a shorter operand."""
        lengths = self._shape(*self._variable(result))
        for operand in operands:
            for pair in zip(self._shape(*self._variable(operand))[::-1], lengths[::-1], strict=False):
                self._require(_require_broadcast, *pair)

    def _check_index_arrays(self, array: Any, index: Any) -> None:
        """With an array anywhere in an index, `boundscheck` does nothing."""
        index_kind = self.typeof(index.name)
        several = isinstance(index_kind, types.BaseTuple)
        kinds = list(index_kind) if several else [index_kind]
        if not any(isinstance(kind, types.Array) for kind in kinds):
            return
        lengths, value, axis = self._shape(*self._variable(array)), self.loadvar(index.name), 0
        parts = cgutils.unpack_tuple(self.builder, value) if several else [value]
        for kind, part in zip(kinds, parts, strict=True):
            if kind == types.ellipsis:
                axis += len(lengths) - sum(map(_takes_an_axis, kinds))
            elif isinstance(kind, types.Array) and kind.dtype == types.boolean:
                if kind.ndim > 1:
                    raise TypeError("flags of several axes")
                self._require(_require_length, self._shape(kind, part)[0], lengths[axis])
            elif isinstance(kind, types.Array | types.Integer):
                self._require(_require_inside, part, lengths[axis], types.unliteral(kind))
            axis += _takes_an_axis(kind)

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


def array_at(context: Any, builder: Any, kind: Any, data: Any, shape: list[Any], owner: Any = None) -> Any:
    """Emit a contiguous array, from the addresses of its numbers and of the `MemInfo` that owns them, if any does."""
    from numba.np.arrayobj import populate_array  # Too slow to import for a warm cache.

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
