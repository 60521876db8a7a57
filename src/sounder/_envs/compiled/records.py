"""NamedTuples in memory, by which a kernel can take any number of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import extending, int64, types

_WORDS = 512


@extending.intrinsic
def put(typing: Any, record: Any, address: Any) -> Any:
    """Store a record at an address. It does not keep its arrays alive."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        assert context.get_abi_sizeof(arguments[0].type) <= 8 * _WORDS
        builder.store(arguments[0], builder.inttoptr(arguments[1], arguments[0].type.as_pointer()))

    return types.void(record, int64), generate


def reader(kind: Any) -> Any:
    """Return a compiled function from an address to the record of this Numba type that was `put` there."""

    @extending.intrinsic
    def read(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(builder.inttoptr(arguments[0], context.get_value_type(kind).as_pointer()))

        return kind(int64), generate

    return read


def stored(records: Sequence[Any], store: Callable[[Any, int], None]) -> np.ndarray:
    """Return a row for each record, which must outlive it. `store` is a kernel that calls `put`."""
    rows = np.zeros((len(records), _WORDS), np.int64)
    for record, row in zip(records, rows, strict=True):
        store(record, row.ctypes.data)
    return rows
