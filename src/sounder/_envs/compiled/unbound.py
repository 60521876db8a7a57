"""A pass of the compiler that checks for locals that are read before they have a value. Numba would read zero."""

import dis
from typing import Any

from numba import extending

from sounder._envs.compiled.numba_internals import FunctionPass, build_definitions, register_pass, statements
from sounder._envs.compiled.refusal import Doubt


@extending.register_jitable
def _require_bound(is_bound: bool) -> None:
    if not is_bound:
        raise Doubt("a variable is read before it has a value")


def _assigned(block: Any) -> set[str]:
    return {each.target.name for each in block.find_insts(statements.Assign)}


def _read(statement: Any) -> set[str]:
    if not isinstance(statement, statements.Assign):
        return {each.name for each in statement.list_vars()}
    value = statement.value
    if isinstance(value, statements.Var):
        return {value.name}
    return {each.name for each in value.list_vars()} if isinstance(value, statements.Expr) else set()


def _bound_on_entry(blocks: dict[int, Any]) -> dict[int, set[str]]:
    """Return, for each block that can be reached, the variables that have a value on every way to it."""
    bound: dict[int, set[str]] = {min(blocks): set()}
    pending = [min(blocks)]
    while pending:
        label = pending.pop()
        leaving = bound[label] | _assigned(blocks[label])
        for target in blocks[label].terminator.get_targets():
            if target not in bound or not bound[target] <= leaving:
                bound[target] = bound.get(target, leaving) & leaving
                pending.append(target)
    return bound


def _only_put_aside(code: Any) -> set[str]:
    """Return the variables that are unbound only when a comprehension saves them, as it does from Python 3.12."""
    loads = [(each.opname, each.argval) for each in dis.get_instructions(code)]
    saved, checked = (
        {name for op, name in loads if op == x} for x in ("LOAD_FAST_AND_CLEAR", "LOAD_FAST_CHECK")
    )
    return saved - checked


@register_pass(mutates_CFG=False, analysis_only=False)
class CheckUnbound(FunctionPass):
    """Gives each variable that may be unbound a flag, which is set with it and checked before it is read."""

    _name = "sounder_check_unbound"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        blocks, harmless = state.func_ir.blocks, _only_put_aside(state.func_id.code)
        unsure: dict[int, list[str]] = {}
        for label, bound in _bound_on_entry(blocks).items():
            for statement in blocks[label].body:
                names = sorted(name for name in _read(statement) - bound if not name.startswith("$"))
                unsure[id(statement)] = [name for name in names if name.partition(".")[0] not in harmless]
                if isinstance(statement, statements.Assign):
                    bound = bound | {statement.target.name}
        first = blocks[min(blocks)]
        scope, names = first.scope, sorted({name for each in unsure.values() for name in each})
        flags = {name: scope.redefine("$bound", first.loc) for name in names}
        if not flags:
            return False

        def assign(value: Any, target: Any = None) -> Any:
            return statements.Assign(value, target or scope.redefine("$check", value.loc), value.loc)

        for block in blocks.values():
            body = []
            for statement in block.body:
                place = statement.loc
                for name in unsure.get(id(statement), ()):
                    check = assign(statements.Global("_require_bound", _require_bound, place))
                    body += [check, assign(statements.Expr.call(check.target, [flags[name]], (), place))]
                body.append(statement)
                if isinstance(statement, statements.Assign) and statement.target.name in flags:
                    body.append(assign(statements.Const(True, place), flags[statement.target.name]))
            block.body = body
        first.body[:0] = [assign(statements.Const(False, first.loc), flag) for flag in flags.values()]
        state.func_ir._definitions = build_definitions(blocks)
        return True
