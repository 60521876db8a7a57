"""What compiling the user's code needs of Numba's insides, beyond `_kernels/numba_internals.py`."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core import ir as statements
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.errors import TypingError
from numba.core.imputils import impl_ret_borrowed as borrowed
from numba.core.ir_utils import build_definitions
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering, NopythonRewrites
from numba.core.typing.templates import AttributeTemplate
from numba.core.untyped_passes import IRProcessing
from numba.cpython import hashing  # noqa: F401  # It defines symbols that cached code with a set refers to.
from numba.np.numpy_support import as_dtype

__all__ = [
    "AttributeTemplate",
    "FunctionPass",
    "IRProcessing",
    "Lower",
    "NativeLowering",
    "NopythonRewrites",
    "TypingError",
    "as_dtype",
    "borrowed",
    "build_definitions",
    "cgutils",
    "compute_cfg_from_blocks",
    "register_pass",
    "statements",
]

_INT64 = ir.IntType(64)


def leave_try_block(builder: Any) -> bool:
    """Let exceptions in the rest of this block leave the function. Return whether the block is inside a `try`."""
    return vars(builder).pop("_in_try_block", None) is not None


@contextlib.contextmanager
def each_element(context: Any, builder: Any, kind: Any, value: Any) -> Iterator[Any]:
    """Emit a loop over an array, and yield the pointer to its element."""
    array = context.make_array(kind)(context, builder, value)
    with cgutils.loop_nest(builder, cgutils.unpack_tuple(builder, array.shape), _INT64) as indices:
        yield cgutils.get_item_pointer(context, builder, kind, array, indices)


def empty_array(context: Any, builder: Any, kind: Any, shape: list[Any]) -> Any:
    """Emit a new array."""
    from numba.np.arrayobj import _empty_nd_impl  # Too slow to import for a warm cache.

    return _empty_nd_impl(context, builder, kind, shape)


def can_be_saved(dispatcher: Any) -> bool:
    """Return whether its code holds no address in this process, as it does for a large global array."""
    return not any(overload.library.has_dynamic_globals for overload in dispatcher.overloads.values())


def array_at(
    context: Any, builder: Any, kind: Any, data: Any, shape: list[Any], owner: Any = None, strides: Any = None
) -> Any:
    """Emit an array, from the addresses of its numbers and of the `MemInfo` that owns them, if any does.

    Without `strides` it is contiguous.
    """
    from numba.np.arrayobj import populate_array  # Too slow to import for a warm cache.

    array = context.make_array(kind)(context, builder)
    size = _INT64(as_dtype(kind.dtype).itemsize)
    if not strides:
        strides = [size]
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
    """Return the addresses of a generator's state and of the functions that draw from it."""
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
