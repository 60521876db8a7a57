"""The few operations that Numba cannot express, written as portable LLVM vector code."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sounder._kernels.jit import CPU_FEATURES, MATRIX
from sounder._kernels.numba_internals import (
    array_parts,
    call_named,
    for_range,
    make_array,
    stack_slot,
    unpack_tuple,
)
from sounder._kernels.views import element

_AVX512 = "+avx512f" in CPU_FEATURES
LANES = 16 if _AVX512 else 8 if "+avx" in CPU_FEATURES else 4
"""Columns in a narrow tile: one register. Arm's NEON has 32 registers of four floats."""
WIDE = 64 if _AVX512 else 16
"""Columns in a wide tile: four rows of it fill half the registers, with AVX-512, AVX and NEON alike."""
SPAN = 64
"""Floats whose zeros are found at once, as the bits of one integer."""

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_TRUE = ir.IntType(1)(1)


def _indices(values: Any) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(_INT32, len(values)), values)


def splat(builder: Any, scalar: Any, width: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, width), ir.Undefined)
    return builder.shuffle_vector(
        builder.insert_element(empty, scalar, _INT32(0)), empty, _indices([0] * width)
    )


def first_lanes(builder: Any, count: Any, width: int) -> Any:
    return builder.icmp_signed(
        "<", _indices(range(width)), splat(builder, builder.trunc(count, _INT32), width)
    )


def load(builder: Any, pointer: Any, width: int, mask: Any = None) -> Any:
    vector = ir.VectorType(_FLOAT, width)
    pointer = builder.bitcast(pointer, vector.as_pointer())
    if mask is None:
        return builder.load(pointer, align=4)
    return call_named(
        builder, f"llvm.masked.load.v{width}f32.p0", vector, pointer, _INT32(4), mask, vector(None)
    )


def store(builder: Any, value: Any, pointer: Any, mask: Any = None) -> None:
    pointer = builder.bitcast(pointer, value.type.as_pointer())
    if mask is None:
        builder.store(value, pointer, align=4)
    else:
        name = f"llvm.masked.store.v{value.type.count}f32.p0"
        call_named(builder, name, ir.VoidType(), value, pointer, _INT32(4), mask)


def _element_at(builder: Any, array: Any, row: Any, stride: Any, column: Any) -> Any:
    return builder.gep(array.data, [builder.add(builder.mul(row, stride), column)])


def _nonzero_bits(builder: Any, pointer: Any, count: Any) -> Any:
    values = load(builder, pointer, SPAN, first_lanes(builder, count, SPAN))
    return builder.bitcast(builder.fcmp_unordered("!=", values, values.type(None)), _INT64)


@contextlib.contextmanager
def _each_below(builder: Any, count: Any) -> Iterator[Any]:
    with for_range(builder, count) as loop:
        yield loop.index


@contextlib.contextmanager
def _each_set_bit(builder: Any, bits: Any) -> Iterator[Any]:
    left = stack_slot(builder, bits)
    with builder.if_then(builder.icmp_unsigned("!=", bits, _INT64(0))):
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        bits = builder.load(left)
        yield builder.cttz(bits, _TRUE)
        builder.store(rest := builder.and_(bits, builder.sub(bits, _INT64(1))), left)
        builder.cbranch(builder.icmp_unsigned("!=", rest, _INT64(0)), body, after)
        builder.position_at_end(after)


@intrinsic
def nonzero_bits(typing: Any, array: Any, offset: Any, count: Any) -> Any:
    """A bit for each of `count` floats, `SPAN` at most, from a flat offset. It is set unless they are zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _nonzero_bits(
            builder, element(context, builder, signature.args[0], *arguments[:2]), arguments[2]
        )

    return types.int64(array, types.int64, types.int64), generate


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], _TRUE)

    return types.int64(types.int64), generate


def tile(rows: int, width: int, *, masked: bool = False, sparse: bool = False) -> Any:
    """An intrinsic that computes one `rows` × `width` tile of a matrix product in registers.

    It is called as `(c, a, b, start, i, j, a_row, a_depth)` and sets the tile of `c` at `[i, j]` to
    `start + a @ b`. `a_row` and `a_depth` are the strides of `a`. `start` has the shape of `c`, or one row,
    or none for zero. A masked tile may overhang the right edge. A sparse one skips the zeros of its one row
    of `a`, which is contiguous and no longer than `SPAN`.
    """

    @intrinsic
    def multiply(
        typing: Any, c: Any, a: Any, b: Any, start: Any, i: Any, j: Any, a_row: Any, a_depth: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            c, a, b, start = (
                array_parts(context, builder, signature.args[n], arguments[n]) for n in range(4)
            )
            i, j, a_row, a_depth = arguments[4:]
            (depth, b_row), (_, columns) = unpack_tuple(builder, b.shape), unpack_tuple(builder, c.shape)
            start_rows = builder.extract_value(start.shape, 0)
            vector = ir.VectorType(_FLOAT, width)
            mask = first_lanes(builder, builder.sub(columns, j), width) if masked else None

            at = functools.partial(_element_at, builder)

            sums = {builder.add(i, _INT64(r)): stack_slot(builder, vector(None)) for r in range(rows)}
            with builder.if_then(builder.icmp_signed(">", start_rows, _INT64(0))):
                stride = builder.select(builder.icmp_signed(">", start_rows, _INT64(1)), columns, _INT64(0))
                for row, total in sums.items():
                    builder.store(load(builder, at(start, row, stride, j), width, mask), total)
            with (
                _each_set_bit(builder, _nonzero_bits(builder, at(a, i, a_row, _INT64(0)), depth))
                if sparse
                else _each_below(builder, depth)
            ) as k:
                right = load(builder, at(b, k, b_row, j), width, mask)
                for row, total in sums.items():
                    left = splat(builder, builder.load(at(a, row, a_row, builder.mul(k, a_depth))), width)
                    builder.store(_multiply_add(builder, left, right, builder.load(total)), total)
            for row, total in sums.items():
                store(builder, builder.load(total), at(c, row, columns, j), mask)

        return types.void(c, a, b, start, *[types.int64] * 4), generate

    return multiply


def dot_tile(rows: int, columns: int) -> Any:
    """An intrinsic that computes one `rows` × `columns` tile of a matrix product, with a register for each element.

    It is called as `(c, a, b, start, i, j)` and sets the tile of `c` at `[i, j]` to `start + a @ b.T`.
    """

    @intrinsic
    def multiply(typing: Any, c: Any, a: Any, b: Any, start: Any, i: Any, j: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            c, a, b, start = (
                array_parts(context, builder, signature.args[n], arguments[n]) for n in range(4)
            )
            (width, depth), vector = unpack_tuple(builder, b.shape), ir.VectorType(_FLOAT, LANES)
            ups = [builder.add(arguments[4], _INT64(k)) for k in range(rows)]
            acrosses = [builder.add(arguments[5], _INT64(k)) for k in range(columns)]
            sums = [[stack_slot(builder, vector(None)) for _ in acrosses] for _ in ups]

            at = functools.partial(_element_at, builder)

            def accumulate(k: Any, mask: Any) -> None:
                rights = [load(builder, at(b, j, depth, k), LANES, mask) for j in acrosses]
                for i, totals in zip(ups, sums, strict=True):
                    left = load(builder, at(a, i, depth, k), LANES, mask)
                    for right, total in zip(rights, totals, strict=True):
                        builder.store(_multiply_add(builder, left, right, builder.load(total)), total)

            registers = builder.udiv(depth, _INT64(LANES))
            with _each_below(builder, registers) as register:
                accumulate(builder.mul(register, _INT64(LANES)), None)
            whole = builder.mul(registers, _INT64(LANES))
            with builder.if_then(builder.icmp_signed("<", whole, depth)):
                accumulate(whole, first_lanes(builder, builder.sub(depth, whole), LANES))
            start_rows = builder.extract_value(start.shape, 0)
            stride = builder.select(builder.icmp_signed(">", start_rows, _INT64(1)), width, _INT64(0))
            present = builder.select(
                builder.icmp_signed(">", start_rows, _INT64(0)), _INT64(columns), _INT64(0)
            )
            added = _add_across(builder, [builder.load(total) for totals in sums for total in totals])
            for n, i in enumerate(ups):
                row = builder.shuffle_vector(added, added, _indices(range(n * columns, (n + 1) * columns)))
                first = load(
                    builder,
                    at(start, i, stride, acrosses[0]),
                    columns,
                    first_lanes(builder, present, columns),
                )
                store(builder, _add(builder, row, first), at(c, i, width, acrosses[0]))

        return types.void(c, a, b, start, types.int64, types.int64), generate

    return multiply


def _add(builder: Any, a: Any, b: Any) -> Any:
    """Numba lets LLVM regroup a sum that has no flag, and then a row's result would depend on its tile."""
    return builder.fadd(a, b, flags=["nsz"])


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_named(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def _add_across(builder: Any, vectors: list[Any]) -> Any:
    """Return a vector of the sums of these, whose number is a power of two. Two are halved at a time."""
    run = LANES
    while run > 1:
        if len(vectors) > 1:
            pairs, count = list(zip(vectors[::2], vectors[1::2], strict=True)), 2 * vectors[0].type.count
        else:
            pairs, count = [(vectors[0], vectors[0])], vectors[0].type.count
        halves = [_indices(k for k in range(count) if (k % run < run // 2) == low) for low in (True, False)]
        vectors = [_add(builder, *(builder.shuffle_vector(*pair, half) for half in halves)) for pair in pairs]
        run //= 2
    while len(vectors) > 1:  # There were more of them than lanes.
        both = _indices(range(2 * vectors[0].type.count))
        vectors = [
            builder.shuffle_vector(*pair, both) for pair in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def stack_matrix(rows: int, columns: int) -> Any:
    """An intrinsic that gives a matrix on the stack, which starts on a cache line."""

    @intrinsic
    def allocate(typing: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            with builder.goto_entry_block():
                data = builder.alloca(_FLOAT, rows * columns)
            data.align = 64
            return make_array(context, builder, MATRIX, data, [_INT64(rows), _INT64(columns)])

        return MATRIX(), generate

    return allocate


def _move(add: bool) -> Any:
    @intrinsic
    def move(typing: Any, target: Any, target_at: Any, source: Any, source_at: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            to, of = (element(context, builder, signature.args[n], *arguments[n : n + 2]) for n in (0, 2))
            count = arguments[4]
            masks = None, first_lanes(builder, count, LANES)
            # Before AVX-512, AMD's masked stores take many times as long as its plain ones.
            with builder.if_else(builder.icmp_signed(">=", count, _INT64(LANES))) as branches:
                for branch, mask in zip(branches, masks, strict=True):
                    with branch:
                        value = load(builder, of, LANES, mask)
                        value = builder.fadd(value, load(builder, to, LANES, mask)) if add else value
                        store(builder, value, to, mask)

        return types.void(target, types.int64, source, types.int64, types.int64), generate

    return move


copy_lanes, add_lanes = _move(add=False), _move(add=True)
"""`(target, target_at, source, source_at, count)` copy or add `min(count, LANES)` floats, at flat offsets."""


@intrinsic
def transpose_8x8(typing: Any, target: Any, target_at: Any, source: Any, source_at: Any) -> Any:
    """Transpose the 8 × 8 block at one flat offset of a matrix into another, in three rounds of shuffles."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def block_rows(n: int) -> list[Any]:
            array = array_parts(context, builder, signature.args[n], arguments[n])
            stride = builder.extract_value(array.shape, 1)
            offsets = [builder.add(arguments[n + 1], builder.mul(stride, _INT64(r))) for r in range(8)]
            return [builder.gep(array.data, [offset]) for offset in offsets]

        rows = [load(builder, pointer, 8) for pointer in block_rows(2)]
        halves = [_indices([half + k // 2 + 8 * (k % 2) for k in range(8)]) for half in (0, 4)]
        for _ in range(3):
            rows = [builder.shuffle_vector(rows[r], rows[r + 4], half) for r in range(4) for half in halves]
        for row, pointer in zip(rows, block_rows(0), strict=True):
            store(builder, row, pointer)

    return types.void(target, types.int64, source, types.int64), generate
