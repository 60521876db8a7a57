"""Arrays and functions at an address that something else owns. Making one costs nothing, and checks nothing."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from sounder._kernels.jit import MATRIX
from sounder._kernels.numba_internals import array_parts, call_address, make_array, unpack_tuple


def element(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    """Emit the address of the element at a flat offset."""
    return builder.gep(array_parts(context, builder, kind, array).data, [offset])


@intrinsic
def matrix(typing: Any, flat: Any, offset: Any, rows: Any, columns: Any) -> Any:
    """`flat[offset:][: rows * columns].reshape(rows, columns)`, for a contiguous array of any shape."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = element(context, builder, signature.args[0], *arguments[:2])
        return make_array(context, builder, MATRIX, data, arguments[2:])

    return MATRIX(flat, types.int64, types.int64, types.int64), generate


def vector_of(dtype: Any) -> Any:
    @intrinsic
    def vector(typing: Any, address: Any, size: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data = builder.inttoptr(arguments[0], context.get_data_type(dtype).as_pointer())
            return make_array(context, builder, dtype[::1], data, arguments[1:])

        return dtype[::1](types.int64, types.int64), generate

    return vector


floats_at, doubles_at, integers_at, bytes_at = map(
    vector_of, (types.float32, types.float64, types.int64, types.uint8)
)
"""`(address, size)` gives the vector of that size at that address."""


@intrinsic
def address(typing: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = array_parts(context, builder, array, arguments[0]).data
        return builder.ptrtoint(data, context.get_data_type(types.int64))

    return types.int64(array), generate


def caller(signature: Any, raises: bool = False) -> Any:
    """`(address, *arguments)` calls the compiled function of that signature which is at the address."""

    @intrinsic
    def call(typing: Any, address: Any, *given: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            rest = unpack_tuple(builder, arguments[1])
            return call_address(context, builder, arguments[0], signature, rest, raises)

        return signature.return_type(types.int64, types.StarArgTuple(signature.args)), generate

    return call
