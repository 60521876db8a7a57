"""Things that environments often do, and that Numba lacks. Importing this teaches it them."""

import operator
from typing import Any

import numpy as np
from numba import extending, types

_NUMBER = types.Number | types.Boolean


@extending.overload(float, strict=False)
def _float(flag: Any) -> Any:
    return (lambda flag: 1.0 if flag else 0.0) if isinstance(flag, types.Boolean) else None


@extending.overload(np.clip, strict=False)
def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    """Teach Numba to clip a number, or to clip between bounds of another dtype."""
    has_min, has_max = (isinstance(bound, _NUMBER | types.Array) for bound in (a_min, a_max))
    if has_min and has_max and isinstance(a, _NUMBER | types.Array):
        return lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)
    if has_min and isinstance(a, _NUMBER) and isinstance(a_max, types.NoneType):
        return lambda a, a_min, a_max: np.maximum(a, a_min)
    if has_max and isinstance(a, _NUMBER) and isinstance(a_min, types.NoneType):
        return lambda a, a_min, a_max: np.minimum(a, a_max)
    return None


@extending.intrinsic
def _alike(typing: Any, items: Any) -> Any:
    kind = types.UniTuple(typing.unify_types(*map(types.unliteral, items)), len(items))
    return kind(items), lambda context, builder, _, arguments: context.cast(
        builder, arguments[0], items, kind
    )


@extending.overload(operator.setitem, strict=False)
def _fill_from_mixed(array: Any, index: Any, items: Any) -> Any:
    """Teach Numba to fill an array from a tuple of mixed types, as in `out[:] = self.x, self.count`."""

    def fill(array: Any, index: Any, items: Any) -> None:
        array[index] = _alike(items)

    mixed = isinstance(items, types.Tuple) and all(isinstance(item, _NUMBER) for item in items)
    return fill if isinstance(array, types.Array) and mixed and len(items) else None


def stable_sorted(items: Any, key: Any = None, reverse: bool = False) -> Any:
    """Stand for `sorted`, since Numba's own changes the order of items whose keys tie."""


@extending.overload(stable_sorted, strict=False)
def _stable_sorted(items: Any, key: Any = None, reverse: Any = False) -> Any:
    def by_key(items: Any, key: Any = None, reverse: Any = False) -> Any:
        listed, sign = list(items), -1 if reverse else 1
        order = sorted([(key(listed[n]), sign * n) for n in range(len(listed))], reverse=reverse)
        return [listed[sign * place] for _, place in order]

    if isinstance(key, types.Callable):
        return None if isinstance(items, types.Set) else by_key
    return lambda items, key=None, reverse=False: sorted(items, reverse=reverse)
