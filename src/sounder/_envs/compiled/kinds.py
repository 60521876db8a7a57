"""Which type each number has in Python, where Numba's own types do not tell.

Numba gives `grid[i] + 1` 64 bits, while NumPy keeps the grid's `uint8`, and so does every field, argument and sum
that the result reaches. A `Flow` follows types through the whole program, by trying each operation on samples.
"""

import builtins
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from numba import types

from sounder._envs.compiled.addresses import Address
from sounder._envs.compiled.numba_internals import as_dtype, statements
from sounder._envs.compiled.rng_type import RngType

Kinds = frozenset[type]
"""The classes that a number, or the numbers in an array or a tuple, may have: `int`, `np.uint8` and so on."""

_PYTHON = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
_ARITHMETIC = {abs: abs, pow: operator.pow, divmod: operator.mod, sum: lambda x, start=0: x + start}
_PROMOTING = {np.clip: lambda a, low, high=None: np.clip(a, low, high), np.where: np.where}
_CONVERTING = {int, float, bool, len, range, any, all, isinstance}
_NEW_DTYPE = (
    "sum",
    "prod",
    "cum",
    "arg",
    "count",
    "nonzero",
    "astype",
    "view",
    "search",
    "zeros",
    "ones",
    "full",
)
"""How the names of NumPy's functions begin whose result does not take its dtype from an argument."""


def kinds_of(value: Any) -> Kinds:
    """Return the kinds of the numbers in a value."""
    if isinstance(value, tuple | list):
        return frozenset().union(*map(kinds_of, value))
    if isinstance(value, np.ndarray | np.generic):
        return frozenset({value.dtype.type} if value.dtype.kind in _PYTHON else ())
    return frozenset([kind for kind in (bool, int, float) if isinstance(value, kind)][:1])


def dtype_of(kind: Any) -> np.dtype | None:
    """Return the dtype of a Numba type, if that is a number or an array of numbers."""
    kind = types.unliteral(kind.dtype if isinstance(kind, types.Array) else kind)
    return as_dtype(kind) if isinstance(kind, types.Number | types.Boolean) else None


def operator_of(expression: Any) -> Any:
    """Return the operator of an expression, which for `+=` is that of `+`; or None if it has none."""
    if expression.op == "inplace_binop":
        return expression.immutable_fn
    return expression.fn if expression.op in ("binop", "unary") else None


def results(function: Callable[..., Any], *operands: Kinds) -> Kinds:
    """Return the kinds that a function gives for operands of these kinds."""
    return frozenset().union(*(_result(function, *each) for each in itertools.product(*operands)))


@functools.cache
def _result(function: Callable[..., Any], *kinds: type) -> Kinds:
    try:
        with np.errstate(all="ignore"):
            if function is operator.invert and kinds == (bool,):  # Trying it warns.
                return frozenset({int})
            return kinds_of(function(*(kind(1) for kind in kinds)))
    except (TypeError, ValueError):
        return frozenset()


def members_of(kind: Any) -> list[Any]:
    """Return the types of the numbers and arrays that a Numba type holds."""
    if dtype_of(kind) is not None:
        return [kind]
    if isinstance(kind, types.BaseTuple):
        return [member for part in kind for member in members_of(part)]
    inner = (getattr(kind, name, None) for name in ("first_type", "yield_type", "dtype", "type"))
    return next((members_of(each) for each in inner if isinstance(each, types.Type)), [])


def _as_numpy(kind: Any) -> Kinds:
    return frozenset(dtype.type for each in members_of(kind) if (dtype := dtype_of(each)) is not None)


def as_python(kind: Any) -> Kinds:
    """Return what a function outside NumPy gives: Python's numbers, and arrays of their own dtype."""
    return frozenset(
        dtype.type if isinstance(each, types.Array) else _PYTHON[dtype.kind]
        for each in members_of(kind)
        if (dtype := dtype_of(each)) is not None
    )


def _could_be(kind: Any, found: Kinds) -> Kinds:
    """Return those kinds that a variable of a Numba type can stand for. Numba only ever widens."""
    dtype = dtype_of(kind)
    if dtype is None:
        return found
    if isinstance(kind, types.Array):
        found = frozenset(np.dtype(each).type for each in found)
    allowed = {"b": "b", "i": "biu", "u": "biu"}.get(dtype.kind, "biufc")
    return frozenset(each for each in found if np.dtype(each).kind in allowed)


class Flow:
    """The kinds of all the variables of one program. Add each function with `read`, and then `solve`."""

    def __init__(self, fields: dict[str, Kinds], methods: Iterable[tuple[str, Any]]) -> None:
        self._kinds: defaultdict[Hashable, Kinds] = defaultdict(frozenset)
        self._kinds.update({("self", name): kinds for name, kinds in fields.items()})
        self._names: defaultdict[Any, list[Hashable]] = defaultdict(list)
        for name, function in methods:
            self._names[function].append(name)
        self._rules: list[tuple[Hashable, Callable[[], Kinds]]] = []

    def __getitem__(self, node: Hashable) -> Kinds:
        return self._kinds[node]

    def add(self, node: Hashable, rule: Callable[[], Kinds]) -> None:
        """Say that a node has at least the kinds that the rule returns."""
        self._rules.append((node, rule))

    def read(self, code: Any, typemap: Any, returned: Any) -> "Variables":
        """Add a function, from Numba's typed statements."""
        function = code.func_id.func
        return Variables(self, code, typemap, returned, [function, *self._names[function]])

    def solve(self) -> None:
        growing = True
        while growing:
            growing = False
            for node, rule in self._rules:
                if not (found := rule()) <= self._kinds[node]:
                    self._kinds[node] |= found
                    growing = True


class Variables:
    """One function's part of a `Flow`. Indexed by a variable, it gives its kinds, once the flow is solved."""

    def __init__(self, flow: Flow, code: Any, typemap: Any, returned: Any, names: list[Hashable]) -> None:
        self._flow, self._typemap, self._names = flow, typemap, names
        every = [statement for block in code.blocks.values() for statement in block.body]
        self._definitions: dict[str, Any] = {}
        for each in every:
            if isinstance(each, statements.Assign):
                self._definitions[each.target.name] = (
                    None if each.target.name in self._definitions else each.value
                )
        for statement in every:
            if isinstance(statement, statements.Assign):
                self._give(statement.target, self._rule(statement.value, self.type(statement.target)))
            elif isinstance(statement, statements.Return):
                for name in names:
                    flow.add((name, _label(returned)), self._union([statement.value]))
            elif isinstance(statement, statements.SetAttr):
                flow.add(("self", statement.attr), self._union([statement.value]))
            elif isinstance(statement, statements.SetItem | statements.StaticSetItem) and not isinstance(
                self.type(statement.target), types.Array
            ):
                self._give(statement.target, self._union([statement.value]))

    def __getitem__(self, variable: Any) -> Kinds:
        return self._flow[self, variable.name]

    def type(self, variable: Any) -> Any:
        """Return a variable's Numba type."""
        return self._typemap[variable.name]

    def callee(self, call: Any) -> tuple[Any, list[Any]]:
        """Return the function of a call, or else the method's name; and its arguments, with a method's owner first."""
        arguments = [*call.args, *(variable for _, variable in call.kws), *filter(None, [call.vararg])]
        kind, source = self.type(call.func), self.source(call.func)
        if isinstance(kind, types.BoundFunction) and getattr(source, "op", None) == "getattr":
            return source.attr, [source.value, *arguments]
        if isinstance(kind, types.NumberClass):
            return as_dtype(kind.instance_type).type, arguments
        if isinstance(kind, types.Dispatcher):
            return kind.dispatcher.py_func, arguments
        if isinstance(source, statements.Global) and source.value is getattr(builtins, source.name, None):
            return source.value, arguments
        return getattr(kind, "typing_key", kind), arguments

    def calls_own_code(self, call: Any) -> bool:
        """Return whether a call is of one of the user's functions, or of a method of `self` or `super()`."""
        function, arguments = self.callee(call)
        if isinstance(function, str):
            return any(hasattr(self.type(arguments[0]), name) for name in ("assign", "prefix"))
        return hasattr(function, "number")

    def source(self, variable: Any) -> Any:
        """Return what a variable is assigned, through other variables, or None if that is in several places."""
        seen = set()
        while isinstance(variable, statements.Var) and variable.name not in seen:
            seen.add(variable.name)
            variable = self._definitions.get(variable.name)
        return variable

    def _give(self, variable: Any, rule: Callable[[], Kinds]) -> None:
        self._flow.add((self, variable.name), lambda: _could_be(self.type(variable), rule()))

    def _union(self, variables: Iterable[Any], more: Kinds = frozenset()) -> Callable[[], Kinds]:
        variables = list(variables)
        return lambda: more.union(*(self[each] for each in variables))

    def _tried(self, function: Any, operands: list[Any], kind: Any) -> Callable[[], Kinds]:
        if not all(members_of(self.type(each)) for each in operands):
            return lambda: _as_numpy(kind)
        return lambda: results(function, *(self[each] for each in operands))

    def _rule(self, value: Any, kind: Any) -> Callable[[], Kinds]:
        if isinstance(value, statements.Const | statements.Global | statements.FreeVar):
            return functools.partial(kinds_of, value.value)
        if isinstance(value, statements.Arg):
            default = kinds_of(getattr(self._typemap[f"arg.{value.name}"], "value", None))
            nodes = list(itertools.product(self._names, (value.index, value.name), [_label(kind)]))
            return lambda: default.union(*(self._flow[node] for node in nodes))
        if isinstance(value, statements.Var):
            return self._union([value])
        operation = getattr(value, "op", None)
        if operation in ("binop", "inplace_binop", "unary"):
            return self._arithmetic(value, kind)
        if operation == "call":
            return self._call(value, kind)
        if operation == "getattr":
            return self._attribute(value, kind)
        if operation in ("getitem", "static_getitem"):
            return self._item(value.value, kind)
        return self._union(value.list_vars() if operation else ())

    def _arithmetic(self, value: Any, kind: Any) -> Callable[[], Kinds]:
        operands = [value.value] if value.op == "unary" else [value.lhs, value.rhs]
        if value.op == "inplace_binop" and isinstance(self.type(value.lhs), types.Array):
            return self._union([value.lhs])
        if dtype_of(kind) is None:
            return self._union(operands)
        if any(dtype_of(self.type(each)) is None for each in operands):
            return lambda: as_python(kind)
        return self._tried(operator_of(value), operands, kind)

    def _item(self, owner: Any, kind: Any) -> Callable[[], Kinds]:
        """An item of a mixed tuple does not have the kinds that only the other items account for."""
        if isinstance(
            self.type(owner), Address
        ):  # A part of `out` has its own dtype, whatever was put in another.
            return lambda: _as_numpy(kind)
        others = _as_numpy(self.type(owner)) - _as_numpy(kind)
        return lambda: self[owner] - others

    def _attribute(self, value: Any, kind: Any) -> Callable[[], Kinds]:
        owner, name = self.type(value.value), value.attr
        if isinstance(owner, types.Module):
            return functools.partial(kinds_of, getattr(owner.pymod, name, None))
        if hasattr(owner, "assign"):  # It is `self`, and this is a field, a constant or a property.
            return lambda: self._flow["self", name] | self._flow[name, _label(kind)]
        if isinstance(owner, types.BaseTuple) or name in ("T", "real", "imag"):
            return self._item(value.value, kind)
        return lambda: as_python(kind)

    def _call(self, call: Any, kind: Any) -> Callable[[], Kinds]:
        function, arguments = self.callee(call)
        is_method = isinstance(function, str)
        owner = self.type(arguments[0]) if is_method else None
        if self.calls_own_code(call):
            return self._call_of_own(call, function, kind)
        if isinstance(owner, RngType):
            drawn = _as_numpy(kind) if function == "integers" else as_python(kind)
            return self._union(arguments[1:2], _as_numpy(kind)) if function == "choice" else lambda: drawn
        if isinstance(owner, types.List | types.Set):
            self._give(arguments[0], self._union(arguments[1:]))
            return self._union(arguments[:1], as_python(kind))
        if isinstance(function, np.ufunc):
            out = arguments[function.nin :]
            return self._union(out) if out else self._tried(function, arguments, kind)
        if function in _ARITHMETIC or (function in _PROMOTING and len(arguments) == 3):
            given = [each for each in arguments if not isinstance(self.type(each), types.NoneType)]
            return self._tried((_ARITHMETIC | _PROMOTING)[function], given, kind)
        if function in _CONVERTING or function == "item" or (function is round and len(arguments) == 1):
            return lambda: as_python(kind) or frozenset({int})
        home = "numpy" if is_method else str(getattr(function, "__module__", "")).partition(".")[0]
        if isinstance(self.type(call.func), types.NumberClass):
            return lambda: _as_numpy(kind)
        if home == "numpy" and arguments:
            return self._call_of_numpy(function if is_method else function.__name__, arguments[0], kind)
        if home in ("builtins", "sounder") or isinstance(kind, types.BaseNamedTuple):
            return self._union(arguments, frozenset({int} if function is enumerate else ()))
        return lambda: as_python(kind)

    def _call_of_numpy(self, name: str, first: Any, kind: Any) -> Callable[[], Kinds]:
        """Most of NumPy's functions keep the dtype of their first argument, or else Numba has theirs right."""
        given, own = self.type(first), _as_numpy(kind)
        is_kept = own <= _as_numpy(given) and ("_like" in name or not name.startswith(_NEW_DTYPE))
        if isinstance(given, types.Array) and (is_kept or name == "ptp"):
            return self._union([first])
        if is_kept and dtype_of(given) is None and all(issubclass(each, np.integer) for each in own):
            return lambda: _joined(self[first])  # The items of a list or a tuple.
        return lambda: own

    def _call_of_own(self, call: Any, function: Any, kind: Any) -> Callable[[], Kinds]:
        places = [*enumerate(call.args, isinstance(function, str)), *call.kws]
        for place, variable in places:
            self._flow.add((function, place, _label(self.type(variable))), self._union([variable]))
        for place, part in enumerate(self.type(call.vararg) if call.vararg else (), len(call.args)):
            self._flow.add(
                (function, place + isinstance(function, str), _label(part)), self._item(call.vararg, part)
            )
        if getattr(function, "is_jitted", False):
            return lambda: as_python(kind)
        return lambda: self._flow[function, _label(kind)]


def _label(kind: Any) -> Kinds:
    """Return what tells a function's versions apart, which Numba compiles for different types."""
    return _as_numpy(kind)


def _joined(kinds: Kinds) -> Kinds:
    return frozenset([np.result_type(*map(np.dtype, kinds)).type] if kinds else ())
