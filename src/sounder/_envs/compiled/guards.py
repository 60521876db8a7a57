"""Checks around the user's statements, so that compiled code either computes what Python does or raises `Doubt`.

Most checks depend on the `kinds` of their operands, which are known only when the whole program has been read. So
each reads a constant that the entry function defines, and LLVM removes those that turn out to be needless.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from sounder._envs.compiled import overlaps
from sounder._envs.compiled.idioms import stable_sorted
from sounder._envs.compiled.kinds import (
    Flow,
    Kinds,
    Variables,
    as_python,
    dtype_of,
    members_of,
    operator_of,
    results,
)
from sounder._envs.compiled.numba_internals import cgutils, each_element, statements
from sounder._envs.compiled.refusal import Doubt
from sounder._kernels.numba_internals import call_named

_INT64, _FLOAT, _DOUBLE = ir.IntType(64), ir.FloatType(), ir.DoubleType()
_WIDEST = np.iinfo(np.int64)
_LONGEST_RANGE = 2**31
_WITH_OVERFLOW = {operator.add: "sadd", operator.sub: "ssub", operator.mul: "smul"}
_COMPARISONS = {operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge}
_TO_INTEGER = {int, round, math.floor, math.ceil, math.trunc}
_ALWAYS_FINITE = {
    math.sin,
    math.cos,
    math.tanh,
    math.atan,
    math.atan2,
    math.fabs,
    math.copysign,
    math.radians,
}
_STABLE = "stable", "mergesort"

OVERFLOW = "an integer overflows 64 bits. Use floats, or keep it small with `%`"
NARROW = "a number overflows NumPy's narrow integer or boolean. Use int(...), or an array of int64"
OTHER_DTYPE = "an array has another dtype in Python than in compiled code. Give it one dtype throughout"
_NEGATIVE_POWER = "an integer is raised to a negative power. Make it a float, as in `2.0 ** -n`"
_NOT_FINITE = "a result is not finite, where Python may raise"
_TIES = 'values tie in a sort that is not stable. Pass kind="mergesort"'
_ROUNDING = "the result depends on how a float is rounded"
_BOOLEAN = "`~` and `is` treat Python's booleans and NumPy's differently. Use `not` and `==`"


class Facts:
    """The constants that guards read. `key` must be unlike that of any other program."""

    def __init__(self, key: str, flow: Flow) -> None:
        self.flow, self._key = flow, key
        self._rules: dict[str, Callable[[], int]] = {}

    def load(self, builder: Any, rule: Callable[[], int]) -> Any:
        """Emit the number that the rule will return once the flow is solved."""
        name = f"fact_{self._key}_{len(self._rules)}"
        self._rules[name] = rule
        return builder.load(ir.GlobalVariable(builder.module, _INT64, name))

    def define(self, module: Any) -> None:
        self.flow.solve()
        for name, rule in self._rules.items():
            fact = module.globals.get(name) or ir.GlobalVariable(module, _INT64, name)
            fact.initializer, fact.global_constant = _INT64(int(rule())), True


def _limits(kinds: Kinds, own: np.dtype | None = None) -> tuple[int, int]:
    """Return the range that all these kinds hold. Compiled code wraps in its `own` dtype just as NumPy does."""
    low, high = _WIDEST.min, _WIDEST.max
    for kind in kinds - {bool, own and own.type}:
        if kind is np.bool_:
            low, high = max(low, 0), min(high, 1)
        elif issubclass(kind, np.integer):
            low, high = max(low, np.iinfo(kind).min), min(high, np.iinfo(kind).max)
    return low, high


def _is_integer(kind: Any) -> bool:
    return isinstance(kind, types.Integer | types.Boolean)


class Guards:
    """Emits the checks of one function. `lowering` is Numba's, and its `replaced` overrides variables."""

    def __init__(self, lowering: Any, facts: Facts, variables: Variables) -> None:
        self._lowering, self._facts, self._kinds, self._type = lowering, facts, variables, variables.type
        self._context, self._builder = lowering.context, lowering.builder

    def before(self, statement: Any) -> None:
        """Emit the checks of a statement's operands."""
        if isinstance(statement, statements.SetItem | statements.StaticSetItem):
            self._before_store(statement)
        elif isinstance(statement, statements.SetAttr):
            self._before_field(statement)
        elif isinstance(statement, statements.Assign) and isinstance(statement.value, statements.Expr):
            value = statement.value
            if value.op in ("binop", "inplace_binop"):
                function = operator_of(value)
                if value.op == "inplace_binop" and isinstance(self._type(value.lhs), types.Array):
                    self._before_in_place(function, value.lhs, [value.lhs, value.rhs])
                self._before_binary(function, value.lhs, value.rhs, statement.target)
            elif value.op == "unary":
                self._before_unary(value.fn, value.value)
            elif value.op == "call" and not self._kinds.calls_own_code(value):
                self._before_call(*self._kinds.callee(value), statement.target)
            elif value.op in ("getiter", "exhaust_iter"):
                self._refuse_sets([value.value])

    def after(self, value: Any, kind: Any, target: Any, result: Any) -> Any:
        """Emit the checks of an expression's result, and return that as Python would round it."""
        function, arguments = self._kinds.callee(value) if value.op == "call" else (None, [])
        if function and self._kinds.calls_own_code(value):
            return result
        if (
            function in (np.ravel, "ravel")
            and getattr(given := self._type(arguments[0]), "layout", "") == "A"
        ):
            if given.mutable:
                return overlaps.ravelled(
                    self._context, self._builder, given, self._load(arguments[0]), kind, result
                )
        elif function in (np.argsort, "argsort"):
            self._after_argsort(arguments, kind, result)
        elif getattr(function, "__module__", None) == "math" and function not in _ALWAYS_FINITE:
            self._require_finite(kind, result)
        elif function is pow or operator_of(value) is operator.pow:
            exponent = arguments[1] if function else value.rhs
            if not _is_integer(self._type(exponent)):
                self._require_finite(kind, result)
        computed = isinstance(function, np.ufunc) or function in (abs, sum, pow, np.ptp)
        if (dtype := dtype_of(kind)) is None or not (computed or operator_of(value)):
            return result
        if dtype.kind in "iu":
            self._require_within(kind, result, lambda: _limits(self._kinds[target], dtype))
        elif dtype.kind == "f":
            if function:
                self._doubt(self._flag(lambda: np.float16 in self._kinds[target]), _ROUNDING)
            if dtype == np.float64:
                return self._rounded(kind, result, lambda: self._kinds[target] == {np.float32})
        return result

    def _doubt(self, condition: Any, reason: str) -> None:
        Doubt.emit(self._context, self._builder, condition, reason)

    def _flag(self, rule: Callable[[], bool]) -> Any:
        return self._builder.icmp_signed("!=", self._facts.load(self._builder, rule), _INT64(0))

    def _load(self, variable: Any, kind: Any = None) -> Any:
        value = self._lowering.loadvar(variable.name)
        return self._context.cast(self._builder, value, self._type(variable), kind) if kind else value

    @contextlib.contextmanager
    def _numbers(self, kind: Any, value: Any, wanted: Any) -> Iterator[Any]:
        """Yield a number, or in a loop each number of an array, cast to the `wanted` type."""
        if not isinstance(kind, types.Array):
            yield self._context.cast(self._builder, value, kind, wanted)
            return
        with each_element(self._context, self._builder, kind, value) as pointer:
            number = self._context.unpack_value(self._builder, kind.dtype, pointer)
            yield self._context.cast(self._builder, number, kind.dtype, wanted)

    def _require_within(self, kind: Any, value: Any, limits: Callable[[], tuple[int, int]]) -> None:
        builder = self._builder
        low, high = (self._facts.load(builder, rule) for rule in (lambda: limits()[0], lambda: limits()[1]))
        narrow = builder.icmp_signed("!=", low, _INT64(_WIDEST.min))
        with builder.if_then(narrow), self._numbers(kind, value, types.int64) as number:
            outside = builder.icmp_signed("<", number, low), builder.icmp_signed(">", number, high)
            self._doubt(builder.or_(*outside), NARROW)

    def _is_not_below(self, number: Any, bound: float) -> Any:
        size = call_named(self._builder, "llvm.fabs.f64", _DOUBLE, number)
        return self._builder.fcmp_unordered(">=", size, _DOUBLE(bound))

    def _require_finite(self, kind: Any, value: Any) -> None:
        if isinstance(kind, types.Float):
            number = self._context.cast(self._builder, value, kind, types.float64)
            self._doubt(self._is_not_below(number, math.inf), _NOT_FINITE)

    def _single(self, number: Any) -> Any:
        return self._builder.fpext(self._builder.fptrunc(number, _FLOAT), _DOUBLE)

    def _rounded(self, kind: Any, value: Any, is_single: Callable[[], bool]) -> Any:
        """Round 64-bit floats where NumPy stays in float32. An array is rounded in place."""
        builder, single = self._builder, self._flag(is_single)
        if not isinstance(kind, types.Array):
            return builder.select(single, self._single(value), value)
        with builder.if_then(single), each_element(self._context, builder, kind, value) as pointer:
            builder.store(self._single(builder.load(pointer)), pointer)
        return value

    def _before_unary(self, function: Any, operand: Any) -> None:
        kind = self._type(operand)
        if function is operator.invert and isinstance(kind, types.Boolean):
            self._doubt(self._flag(lambda: bool in self._kinds[operand]), _BOOLEAN)
        elif function in (operator.neg, abs) and isinstance(kind, types.Integer):
            self._doubt(
                self._builder.icmp_signed("==", self._load(operand, types.int64), _INT64(_WIDEST.min)),
                OVERFLOW,
            )

    def _before_binary(self, function: Any, left: Any, right: Any, target: Any) -> None:
        operands, kinds = (left, right), self._kinds
        if function in (operator.is_, operator.is_not):
            if all(isinstance(self._type(each), types.Boolean) for each in operands):
                self._doubt(self._flag(lambda: np.bool_ in kinds[left] | kinds[right]), _BOOLEAN)
            return
        if function is operator.contains:
            self._require_members(left, [right])
        if any(dtype_of(self._type(each)) is None for each in operands) or function is operator.contains:
            return

        def common() -> Kinds:
            return results(operator.add, kinds[left], kinds[right])

        for each in operands:  # NumPy gives one of Python's numbers the dtype of the other operand.
            kind = types.unliteral(self._type(each))
            if kind == types.float64:
                single = self._rounded(kind, self._load(each), lambda: common() == {np.float32})
                self._lowering.replaced[each.name] = single
            elif kind == types.int64 and function not in (*_COMPARISONS, operator.truediv):
                self._require_within(kind, self._load(each), lambda: _limits(common() - {np.bool_}))
        left_type, right_type, result = map(self._type, (left, right, target))
        if function in _COMPARISONS and all(
            isinstance(each, types.Float) for each in (left_type, right_type)
        ):
            builder, (a, b) = self._builder, (self._load(each, types.float64) for each in operands)
            with builder.if_then(self._flag(lambda: np.float32 in common() and len(common()) > 1)):
                close = builder.fcmp_ordered("==", self._single(a), self._single(b))
                self._doubt(builder.and_(close, builder.fcmp_ordered("!=", a, b)), _ROUNDING)
        if function is operator.pow and (dtype := dtype_of(result)) is not None and dtype.kind in "iu":
            with self._numbers(right_type, self._load(right), types.int64) as exponent:
                self._doubt(self._builder.icmp_signed("<", exponent, _INT64(0)), _NEGATIVE_POWER)
        if isinstance(result, types.Integer) and _is_integer(left_type) and _is_integer(right_type):
            with self._builder.if_then(self._flag(lambda: kinds[target] != {np.uint64} or result.signed)):
                self._require_no_overflow(function, left, right, target)

    def _require_no_overflow(self, function: Any, left: Any, right: Any, target: Any) -> None:
        builder, (a, b) = self._builder, (self._load(each, types.int64) for each in (left, right))
        for variable, number in ((left, a), (right, b)):
            if types.unliteral(self._type(variable)) == types.uint64:
                self._doubt(builder.icmp_signed("<", number, _INT64(0)), OVERFLOW)
        if function in _WITH_OVERFLOW:
            result = getattr(builder, f"{_WITH_OVERFLOW[function]}_with_overflow")(a, b)
            is_exact = self._flag(lambda: self._kinds[target] != {np.int64})  # NumPy's wraps round too.
            self._doubt(builder.and_(is_exact, builder.extract_value(result, 1)), OVERFLOW)
        elif function is operator.pow:
            power = call_named(
                builder, "llvm.pow.f64", _DOUBLE, *(builder.sitofp(x, _DOUBLE) for x in (a, b))
            )
            self._doubt(self._is_not_below(power, 2.0**63), OVERFLOW)
        elif function in (operator.lshift, operator.rshift):
            self._doubt(builder.icmp_unsigned(">=", b, _INT64(64)), OVERFLOW)
            if function is operator.lshift:
                self._doubt(builder.icmp_signed("!=", builder.ashr(builder.shl(a, b), b), a), OVERFLOW)

    def _before_call(self, function: Any, arguments: list[Any], target: Any) -> None:
        first = self._type(arguments[0]) if arguments else None
        if function in ("append", "add", "insert", "extend", "update", "count", "index", "remove", "discard"):
            self._require_members(arguments[0], arguments[-1:] if function == "insert" else arguments[1:2])
        if isinstance(first, types.Set) and isinstance(function, str):
            self._refuse_sets(arguments[:1] if function == "pop" else [])
        elif function not in (len, min, max, sum, set, bool, stable_sorted):
            self._refuse_sets(arguments)
        if function in (np.partition, np.argpartition):
            raise TypeError("order of a partition")
        if function == "sort" and any(isinstance(self._type(each), types.Callable) for each in arguments):
            raise TypeError("sort by a key")
        if isinstance(function, np.ufunc) and len(arguments) > function.nin:
            self._before_in_place(function, arguments[function.nin], arguments[: function.nin])
        elif function in (pow, np.power) and len(arguments) == 2:
            self._before_binary(operator.pow, arguments[0], arguments[1], target)
        elif function is abs:
            self._before_unary(abs, arguments[0])
        elif function is sum and isinstance(self._type(target), types.Integer):
            total = self._context.compile_internal(
                self._builder, _float_sum, types.float64(first), [self._load(arguments[0])]
            )
            self._doubt(self._is_not_below(total, 2.0**62), OVERFLOW)
        elif function is range:  # Python can be interrupted in a loop that has no end in practice.
            start, stop = [_DOUBLE(0), *(self._load(each, types.float64) for each in arguments[:2])][-2:]
            endless = self._is_not_below(self._builder.fsub(stop, start), _LONGEST_RANGE)
            self._doubt(endless, "a range is too long to be interrupted. Use `while`")
        elif function in _TO_INTEGER and isinstance(first, types.Float):
            number = self._load(arguments[0], types.float64)
            if len(arguments) == 1:
                self._doubt(self._is_not_below(number, 2.0**63), OVERFLOW)
            else:
                kind = types.boolean(types.float64, types.int64)
                digits = self._load(arguments[1], types.int64)
                tie = self._context.compile_internal(self._builder, _rounds_otherwise, kind, [number, digits])
                self._doubt(
                    self._builder.and_(tie, self._flag(lambda: float in self._kinds[arguments[0]])), _ROUNDING
                )
        elif function is isinstance and isinstance(first, types.Number | types.Boolean):
            is_unsure = self._flag(lambda: self._kinds[arguments[0]] != as_python(first))
            self._doubt(is_unsure, "`isinstance` tells numbers apart that compiled code does not")
        elif isinstance(function, type) and issubclass(function, np.integer) and first and dtype_of(first):
            with self._builder.if_then(self._flag(lambda: bool({int, float} & self._kinds[arguments[0]]))):
                self._require_within(first, self._load(arguments[0]), lambda: _limits(frozenset({function})))
        elif function == "fill" and isinstance(first, types.Array):
            self._require_storable(*arguments)

    def _refuse_sets(self, variables: list[Any]) -> None:
        if any(isinstance(self._type(each), types.Set) for each in variables):
            raise TypeError("order of a set")

    def _after_argsort(self, arguments: list[Any], kind: Any, order: Any) -> None:
        if not any(getattr(self._type(each), "literal_value", None) in _STABLE for each in arguments):
            signature = types.boolean(self._type(arguments[0]), kind)
            values = [self._load(arguments[0]), order]
            self._doubt(self._context.compile_internal(self._builder, _has_ties, signature, values), _TIES)

    def _require_own_dtype(self, array: Any) -> None:
        """An array that is written to must cut and wrap numbers as it does in Python."""
        own = dtype_of(self._type(array)) or np.dtype(float)
        others = lambda: map(np.dtype, self._kinds[array] - {own.type})  # noqa: E731
        self._doubt(self._flag(lambda: any({own.kind, each.kind} != {"f"} for each in others())), OTHER_DTYPE)

    def _before_in_place(self, function: Any, target: Any, operands: list[Any]) -> None:
        if (own := dtype_of(self._type(target))) is None:
            return
        self._require_own_dtype(target)

        def is_refused() -> bool:
            found = results(function, *(self._kinds[each] for each in operands))
            return bool(found) and not any(np.can_cast(each, own, "same_kind") for each in found)

        self._doubt(self._flag(is_refused), OTHER_DTYPE)
        self._keep_apart(target, operands)

    def _before_store(self, statement: Any) -> None:
        if isinstance(self._type(statement.target), types.Array):
            self._require_storable(statement.target, statement.value)
            index = [statement.index] if isinstance(statement, statements.SetItem) else []
            self._keep_apart(statement.target, [statement.value, *index], same_too=True)
        else:
            self._require_members(statement.target, [statement.value])

    def _require_members(self, container: Any, values: list[Any]) -> None:
        """A list, set or dict holds one type in compiled code, and would cast other numbers to that."""
        kind = self._type(container)
        if not isinstance(kind, types.List | types.Set | types.DictType):
            return
        held = members_of(getattr(kind, "value_type", kind))
        for value in values:
            for own, given in zip(held, members_of(self._type(value)), strict=False):
                if not np.can_cast(dtype_of(given), dtype_of(own) or float):  # type: ignore[arg-type]
                    self._doubt(
                        cgutils.true_bit, "a list is given a wider number than it began with. Begin with 0.0"
                    )

    def _require_storable(self, array: Any, value: Any) -> None:
        """NumPy raises for a single number that an array cannot hold."""
        own, kind = dtype_of(self._type(array)), self._type(value)
        self._require_own_dtype(array)
        if own is None or own.kind not in "iu":
            return
        parts = [(kind, self._load(value))]
        if isinstance(kind, types.BaseTuple):
            parts = list(zip(kind, cgutils.unpack_tuple(self._builder, self._load(value)), strict=True))
        for part, number in parts:
            if isinstance(part, types.Float):
                wide = self._context.cast(self._builder, number, part, types.float64)
                self._doubt(self._is_not_below(wide, 2.0**63), OVERFLOW)
            if isinstance(part, types.Integer | types.Float) and dtype_of(part) != own:
                self._require_within(part, number, lambda: _limits(frozenset({own.type})))

    def _before_field(self, statement: Any) -> None:
        """A field keeps its dtype in compiled code, so an array that it is given must fit that."""
        field = getattr(self._type(statement.target), "fields", {}).get(statement.attr)
        kind, given = field and field.kind, self._type(statement.value)
        if isinstance(kind, types.Array) and all(
            isinstance(getattr(each, "dtype", None), types.Integer) for each in (kind, given)
        ):
            if kind.dtype != given.dtype:
                limits = _limits(frozenset({np.dtype(kind.dtype.name).type}))
                self._require_within(given, self._load(statement.value), lambda: limits)
        elif kind == types.int64 and given == types.uint64:
            self._doubt(self._builder.icmp_signed("<", self._load(statement.value), _INT64(0)), OVERFLOW)

    def _keep_apart(self, target: Any, operands: list[Any], same_too: bool = False) -> None:
        """NumPy reads all its operands before it writes, so those that share memory with the target are copied."""
        written = self._type(target), self._load(target)
        for each in operands:
            if isinstance(kind := self._type(each), types.Array) and (same_too or each.name != target.name):
                if each.name == target.name:
                    self._doubt(cgutils.true_bit, "an array is indexed by itself, or stored in itself")
                    continue
                apart = overlaps.apart(self._context, self._builder, kind, self._load(each), *written)
                self._lowering.replaced[each.name] = apart
                self._lowering.owned.append((kind, apart))


def _float_sum(numbers: Any) -> float:
    total = 0.0
    for number in numbers:
        total += abs(1.0 * number)
    return total


def _rounds_otherwise(number: float, digits: int) -> bool:
    """Return whether scaling has made a tie of a number, which Python rounds by its exact decimal value."""
    scaled = number * 10.0**digits
    return scaled - np.floor(scaled) == 0.5 and number * 2**20 % 1 != 0


def _has_ties(values: np.ndarray, order: np.ndarray) -> bool:
    for n in range(1, len(order)):  # noqa: SIM110  # Numba has no generator expressions.
        if not values[order[n - 1]] < values[order[n]]:
            return True
    return False
