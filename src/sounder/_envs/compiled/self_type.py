"""What `self` is in compiled code: the address of a row of `state`, with the class's fields and methods."""

from collections.abc import Collection, Mapping
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import extending, types

from sounder._envs.compiled import overlaps
from sounder._envs.compiled.addresses import Address, addressed
from sounder._envs.compiled.numba_internals import AttributeTemplate, array_at, borrowed, cgutils
from sounder._envs.compiled.reach import INNER_OPTIONS, Reach
from sounder._envs.compiled.refusal import Doubt
from sounder._envs.compiled.rng_type import RNG
from sounder._envs.compiled.state import GENERATOR, Field, words_of

_INT64 = ir.IntType(64)


def _word(builder: Any, row: Any, word: int, kind: Any = _INT64) -> Any:
    return builder.bitcast(builder.gep(row, [_INT64(word)]), kind.as_pointer())


def _load(context: Any, builder: Any, kind: Any, row: Any, word: int, owned: bool) -> Any:
    if isinstance(kind, types.BaseTuple):
        items = [_load(context, builder, part, row, at, owned) for at, part in enumerate(kind, word)]
        return context.make_tuple(builder, kind, items)
    if kind == types.boolean:
        return builder.icmp_signed("!=", builder.load(_word(builder, row, word)), _INT64(0))
    if not isinstance(kind, types.Array):
        return builder.load(_word(builder, row, word, context.get_value_type(kind)))
    owner, data, *axes = (builder.load(_word(builder, row, word + n)) for n in range(words_of(kind)))
    return array_at(
        context, builder, kind, data, axes[: kind.ndim], owner if owned else None, axes[kind.ndim :]
    )


def _store(context: Any, builder: Any, kind: Any, row: Any, word: int, value: Any) -> None:
    if isinstance(kind, types.BaseTuple):
        for n, part in enumerate(kind):
            _store(context, builder, part, row, word + n, builder.extract_value(value, n))
    elif isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        axes = [each for part in (array.shape, array.strides) for each in cgutils.unpack_tuple(builder, part)]
        for at, part in enumerate([array.meminfo, array.data, *axes][: words_of(kind)], word):
            builder.store(part, _word(builder, row, at, part.type))
    else:
        value = builder.zext(value, _INT64) if kind == types.boolean else value
        builder.store(value, _word(builder, row, word, value.type))


def _loses_nothing(kind: Any, given: Any) -> bool:
    """Python would keep the value as it is, so a cast must not change it."""
    if isinstance(kind, types.Array):
        fits = isinstance(given, types.Array) and given.ndim == kind.ndim
        return fits and _loses_nothing(kind.dtype, given.dtype)
    if isinstance(kind, types.BaseTuple):
        fits = isinstance(given, types.BaseTuple) and len(given) == len(kind)
        return fits and all(map(_loses_nothing, kind, given))
    if isinstance(given, types.Boolean) or getattr(given, "literal_value", None) in (0, 1):
        return True
    whole = isinstance(given, types.Integer | types.IntEnumMember)
    return (whole and kind != types.boolean) or (
        isinstance(given, types.Float) and isinstance(kind, types.Float)
    )


def _bind_array(
    context: Any, builder: Any, own: "SelfType", name: str, row: Any, given: Any, value: Any
) -> None:
    """Make the field another name for the array, as Python does. Other names for the old one keep that.

    An array that the field cannot hold as it is gets copied, and so does memory that is only lent, such as `out`.
    """
    kind, word, _ = own.fields[name]
    old = _load(context, builder, kind, row, word, owned=True)
    in_another = cgutils.false_bit
    for other, field in own.fields.items():
        if isinstance(field.kind, types.Array) and not field.read_only and other != name:
            array = _load(context, builder, field.kind, row, field.word, owned=False)
            in_another = builder.or_(
                in_another, overlaps.overlap(context, builder, given, value, field.kind, array)
            )
    keeps = cgutils.false_bit
    if given.dtype == kind.dtype and given.mutable:
        array = context.make_array(given)(context, builder, value)
        keeps = builder.or_(in_another, overlaps.overlap(context, builder, given, value, kind, old))
        keeps = builder.or_(keeps, cgutils.is_not_null(builder, array.meminfo))
        if kind.layout == "C" and given.layout != "C":
            keeps = builder.and_(keeps, overlaps.is_contiguous(builder, array))
    result = cgutils.alloca_once(builder, old.type)
    with builder.if_else(keeps) as (kept, copied):
        with kept:
            if given.dtype == kind.dtype:
                context.nrt.incref(builder, given, value)
                builder.store(value, result)
        with copied:
            Doubt.emit(context, builder, in_another, "a field is given a view of another that it cannot hold")
            builder.store(overlaps.copy(context, builder, given, value, kind), result)
    _store(context, builder, kind, row, word, builder.load(result))
    context.nrt.decref(builder, kind, old)


class SelfType(Address):
    """Each compilation has a subclass, on which it registers the methods."""

    def __init__(
        self, key: str, fields: Mapping[str, Field], constants: Mapping[str, Any], assigned: Collection[str]
    ) -> None:
        self.fields, self.constants, self.assigned = fields, constants, assigned
        super().__init__(f"Self{key}")

    def assign(self, context: Any, builder: Any, row: Any, name: str, given: Any, value: Any) -> None:
        """Emit `self.name = value`."""
        field = self.fields.get(name)
        if field is None or field.read_only:
            raise TypeError(f"`self.{name}` cannot change in compiled code. Use a number or a writable array")
        if not _loses_nothing(field.kind, given):
            raise TypeError(
                f"`self.{name}` holds {field.kind}, but is given {given}. Declare it as that, as in "
                f"`{name}: float`, or convert the value"
            )
        if isinstance(field.kind, types.Array):
            _bind_array(context, builder, self, name, row, given, value)
        else:
            _store(
                context, builder, field.kind, row, field.word, context.cast(builder, value, given, field.kind)
            )


@addressed
class _SharedType(Address):
    """The address of a shared value's array in the row."""

    def __init__(self, array: Any) -> None:
        self.array = array
        super().__init__(f"SharedValue({array})")


@addressed
class _SuperType(Address):
    def __init__(self, own: SelfType, prefix: str) -> None:
        self.own, self.prefix = own, prefix
        super().__init__(f"{own.name}{prefix}")


@extending.infer_getattr
class _SelfAttributes(AttributeTemplate):
    key = SelfType

    def generic_resolve(self, own: SelfType, name: str) -> Any:
        if field := own.fields.get(name):
            return _SharedType(field.kind) if field.shared else field.kind
        if name in own.constants and not isinstance(own.constants[name], dict | set):
            return self.context.resolve_value_type_prefer_literal(own.constants[name])
        return RNG if name == "np_random" else None


@extending.lower_getattr_generic(SelfType)
def _get(context: Any, builder: Any, own: SelfType, row: Any, name: str) -> Any:
    kind = context.typing_context.resolve_getattr(own, name)
    if name in own.constants:
        value = context.get_constant_generic(builder, kind, own.constants[name])
    elif name == "np_random":
        value = _word(builder, row, GENERATOR)
    elif (field := own.fields[name]).shared:
        value = _word(builder, row, field.word)
    else:
        value = _load(context, builder, kind, row, field.word, owned=name in own.assigned)
    return borrowed(context, builder, kind, value)


@extending.intrinsic
def _array_of(typing: Any, shared: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load(context, builder, shared.array, arguments[0], 0, owned=False)

    return shared.array(shared), generate


@extending.overload_method(_SharedType, "get", strict=False)
def _shared_get(shared: Any) -> Any:
    return (
        (lambda shared: _array_of(shared)) if shared.array.ndim else lambda shared: _array_of(shared).item()
    )


@extending.infer_getattr
class _SuperAttributes(AttributeTemplate):
    key = _SuperType

    def generic_resolve(self, above: _SuperType, name: str) -> Any:
        return self.context.resolve_getattr(above.own, above.prefix + name)


@extending.lower_cast(_SuperType, SelfType)
def _as_self(context: Any, builder: Any, above: Any, own: Any, row: Any) -> Any:
    return row


def _super_in(above: _SuperType) -> Any:
    @extending.intrinsic
    def parent(typing: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return context.call_conv.get_arguments(builder.function)[0]

        return above(), generate

    return parent


def _register(overload: Any, kind: type, name: str, function: FunctionType) -> None:
    def implementation(*arguments: Any, **named: Any) -> FunctionType:
        return function

    implementation.__wrapped__ = function  # type: ignore[attr-defined]  # Numba reads its parameters from that.
    overload(kind, name, jit_options=INNER_OPTIONS, strict=False)(implementation)


def self_type(key: str, reach: Reach, fields: Mapping[str, Field]) -> SelfType:
    kind = addressed(type("Self", (SelfType,), {}))
    own = kind(key, fields, reach.constants, reach.assigned)
    for name, function in reach.methods.items():
        _register(extending.overload_method, kind, name, function)
    for name, function in reach.properties.items():
        _register(extending.overload_attribute, kind, name, function)
    prefixes = {heir: f"above{n}_" for n, heir in enumerate(reach.heirs.values())}
    for (heir, name), function in reach.inherited.items():
        _register(extending.overload_method, kind, prefixes[heir] + name, function)
    for function, heir in reach.heirs.items():
        function.__globals__["super"] = _super_in(_SuperType(own, prefixes[heir]))
    return own
