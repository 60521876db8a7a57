"""Numba's compiler, with the checks that make the user's functions behave as they do in Python."""

from typing import Any, ClassVar

import numpy as np
from llvmlite import binding, ir
from numba import types

from sounder._envs.compiled import interrupts
from sounder._envs.compiled.guards import Guards
from sounder._envs.compiled.numba_internals import (
    IRProcessing,
    Lower,
    NativeLowering,
    NopythonRewrites,
    TypingError,
    cgutils,
    leave_try_block,
    register_pass,
    statements,
)
from sounder._envs.compiled.refusal import Doubt
from sounder._envs.compiled.unbound import CheckUnbound
from sounder._kernels.numba_internals import InnerCompiler, KernelCompiler

_INT64 = ir.IntType(64)
_SITE_SYMBOL = "sounder_site"
_site = np.zeros(1, np.int64)
"""The first statement that the last exception left by, as a function's number and a line in it; or else zero."""
binding.add_symbol(_SITE_SYMBOL, _site.ctypes.data)
_LINE_BITS = 32


def take_site() -> tuple[int, int] | None:
    """Return the `number` of the function that raised the last exception, and the line counted from its first."""
    site, _site[0] = _site.item(), 0
    return divmod(site - 1, 1 << _LINE_BITS) if site else None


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


class _UserLowering(Lower):
    """Adds what Numba's own leaves out: `Guards`, checks of indices and shapes, polls for signals, the place of an
    exception, and `assign`.

    A function comes with the `facts` of its program. One that Python, too, runs through Numba has no guards.
    """

    def pre_lower(self) -> None:
        super().pre_lower()
        function = self.func_ir.func_id.func
        variables = function.facts.flow.read(self.func_ir, self.fndesc.typemap, self.fndesc.restype)
        self._is_entry = not hasattr(function, "number")
        self._guards = (
            None if self._is_entry or function.is_jitted else Guards(self, function.facts, variables)
        )
        self._polled = {} if self._is_entry else interrupts.polled_statements(self.blocks, variables)
        self.replaced: dict[str, Any] = {}
        """Values that stand for variables during one statement."""
        self.owned: list[tuple[Any, Any]] = []
        """The types and values of the references that are given up after it."""

    def post_lower(self) -> None:
        super().post_lower()
        if self._is_entry:
            self.func_ir.func_id.func.facts.define(self.module)

    def pre_block(self, block: Any) -> None:
        super().pre_block(block)
        self._is_in_try = leave_try_block(self.builder)

    def loadvar(self, name: str) -> Any:
        return self.replaced[name] if name in self.replaced else super().loadvar(name)

    def lower_assign(self, kind: Any, statement: Any) -> Any:
        result = super().lower_assign(kind, statement)
        if self._guards and isinstance(statement.value, statements.Expr):
            return self._guards.after(statement.value, kind, statement.target, result)
        return result

    def lower_inst(self, statement: Any) -> None:
        first, known = self.builder.block, len(self.function.blocks)
        try:
            if id(statement) in self._polled:
                iterator = self._polled[id(statement)]
                interrupts.emit_poll(self.context, self.builder, iterator and self._variable(iterator))
            if self._guards:
                self._guards.before(statement)
            self._lower_checked(statement)
            self.replaced.clear()
            while self.owned:
                self.decref(*self.owned.pop())
        except Exception as error:  # Not all of them say where.
            raise TypingError(str(error) or type(error).__name__, loc=self.loc) from error
        if not isinstance(statement, statements.Return):
            for block in (first, *self.function.blocks[known:]):
                if isinstance(block.terminator, ir.Ret):
                    self._note_site(block)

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
        elif isinstance(statement, statements.Branch) and self._is_in_try:  # A handler would catch a `Doubt`.
            Doubt.emit(
                self.context, self.builder, self.loadvar(statement.cond.name), "it catches an exception"
            )
        elif isinstance(statement, statements.SetAttr):
            (kind, target), (given, value) = map(self._variable, (statement.target, statement.value))
            if hasattr(kind, "assign"):  # It gets the value before any lossy cast.
                return kind.assign(self.context, self.builder, target, statement.attr, given, value)
        super().lower_inst(statement)

    def _variable(self, variable: Any) -> tuple[Any, Any]:
        return self.typeof(variable.name), self.loadvar(variable.name)

    def _shape(self, kind: Any, value: Any) -> list[Any]:
        """Return an array's lengths, or none for anything else."""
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
        """Check the bounds of an index that has an array in it, since `boundscheck` then does nothing."""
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

    def _note_site(self, block: Any) -> None:
        function, builder = self.func_ir.func_id.func, self.builder
        if (number := getattr(function, "number", None)) is None:
            return
        site = 1 + (number << _LINE_BITS) + max(0, self.loc.line - function.__code__.co_firstlineno)
        word = self.module.globals.get(_SITE_SYMBOL) or ir.GlobalVariable(self.module, _INT64, _SITE_SYMBOL)
        with builder.goto_block(block):
            inner = builder.load(word)
            builder.store(
                builder.select(builder.icmp_signed("==", inner, _INT64(0)), _INT64(site), inner), word
            )


@register_pass(mutates_CFG=True, analysis_only=False)
class _UserLoweringPass(NativeLowering):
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
            (_UserLoweringPass if each is NativeLowering else each, description)
            for each, description in passes.passes
            if each is not NopythonRewrites  # It fuses expressions on arrays, whose steps guards must see.
        ]
        passes.add_pass_after(CheckUnbound, IRProcessing)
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
