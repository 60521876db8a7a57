"""Operations that copy elements, or change their type. These rules need the real arguments as well as their codes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sounder._compiler.formulas import truncate
from sounder._compiler.operations.elementwise import copy, where
from sounder._compiler.torch_internals import pytree, tensors_in
from sounder._compiler.tracing.codes import Codebook, Codes, is_number
from sounder._compiler.tracing.rules.pointwise import truth
from sounder._compiler.tracing.rules.table import RULES, rule
from sounder._compiler.tracing.unsupported import Unsupported

_MOVES = {
    *("cat", "clone", "stack", "repeat", "flip", "roll", "tril", "triu", "diag_embed", "block_diag"),
    *("constant_pad_nd", "reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "im2col"),
    *("upsample_nearest1d", "upsample_nearest2d", "_upsample_nearest_exact2d"),
    *("index", "_unsafe_index", "index_select", "gather", "take", "masked_select"),
}
"""They only rearrange their first argument, or pad it, so PyTorch can do them to codes if their indices are fixed."""
_BITWISE = {f"bitwise_{kind}": f"logical_{kind}" for kind in ("and", "or", "xor", "not")}
_EXACT = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)


def rule_for(
    operation: Any, arguments: tuple[Any, ...], varies: Callable[[Tensor], bool]
) -> Callable[..., Any] | None:
    """One of this file's, or else the table's. `varies` says whether a tensor depends on an input."""
    name, first, others = operation.overloadpacket.__name__, arguments[0], tensors_in(arguments[1:])
    if name in _MOVES and not any(map(varies, others)):
        return lambda book, x, *_, **named: _move(book, operation, x, arguments[1:], named)
    if name == "_to_copy":
        return lambda book, x, dtype=None, **_: converted(book, x, first.dtype, dtype or first.dtype)
    if name == "index_put":
        return lambda book, *coded: _put(book, arguments[1], *coded)
    if name in _BITWISE:
        return RULES[_BITWISE[name]] if all(x.dtype == torch.bool for x in (first, *others)) else None
    if name in ("index", "masked_select") and any(x.dtype == torch.bool for x in others):
        raise Unsupported("picks elements by a mask, so that a shape depends on the data")
    if name == "add" and all(x.dtype == torch.bool for x in (first, *others)) and others:
        return RULES["logical_or"]
    return RULES.get(name)


def converted(book: Codebook, codes: Codes, source: torch.dtype, target: torch.dtype) -> Codes:
    if source in (target, torch.bool) or not codes.size:
        return codes
    if target not in _EXACT:
        raise Unsupported(f"rounds to {target}")
    if target == torch.bool:
        return book.each(truth, codes)
    return book.each(truncate, codes) if source.is_floating_point > target.is_floating_point else codes


@rule("fill")
def _fill(book: Codebook, x: Codes, filling: Any) -> Codes:
    return book.each(copy, filling)


def _move(book: Codebook, operation: Any, moved: Any, rest: tuple[Any, ...], named: dict[str, Any]) -> Codes:
    """The operation moves each element's place in a list of codes. Place 0 holds the number that it pads with."""
    rest, filling = (
        (rest[:1], rest[1:]) if operation is torch.ops.aten.constant_pad_nd.default else (rest, ())
    )
    listed = [book.of_numbers(filling or [0])]

    def places(codes: Codes) -> Tensor:
        first = sum(map(len, listed))
        listed.append(codes.ravel())
        return torch.arange(first, first + codes.size, dtype=torch.float64).reshape(codes.shape)

    found = operation(pytree.tree_map(places, moved), *rest, **named)
    return np.asarray(np.concatenate(listed)[found.long().numpy()])


def _put(
    book: Codebook,
    indices: list[Tensor | None],
    x: Codes,
    coded: list[Codes | None],
    new: Codes,
    accumulate: bool = False,
) -> Codes:
    """At fixed places, or one number wherever a mask says."""
    given = [(axis, index) for axis, index in enumerate(coded) if index is not None]
    if not accumulate and all(is_number(index).all() for _, index in given):
        return torch.ops.aten.index_put(torch.as_tensor(x), indices, torch.as_tensor(new)).numpy()
    (axis, mask), *others = given
    if accumulate or others or tensors_in(indices)[0].dtype != torch.bool or new.size > 1:
        raise Unsupported("assigns to places that depend on the data")
    return book.each(where, mask.reshape(*mask.shape, *[1] * (x.ndim - axis - mask.ndim)), new, x)
