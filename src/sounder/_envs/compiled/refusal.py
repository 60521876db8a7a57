"""Why an environment cannot be compiled, in words that its author can act on."""

import linecache
import os
import re
from types import CodeType
from typing import Any

_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_PLAIN_DATA = "Compiled code works on numbers, tuples and NumPy arrays"
_LOOP = "Write it with a loop, or with other functions of NumPy or math"
_REASONS = {
    r"Untyped global name '(\w+)'.*?<class '([\w.]+)'>": (
        "`{0}` is a {1}, which compiled code cannot use",
        _PLAIN_DATA,
    ),
    r"NameError: name '(\w+)' is not defined": ("`{0}` is not defined", "Define it, or import it"),
    r"Unknown attribute '(\w+)' of type Self|Cannot resolve setattr: \(Self.*?\)\.(\w+)": (
        "`self.{0}` is not something that compiled code can hold",
        "Declare it in the class as a number, a tuple of numbers or an array, such as `{0}: float`",
    ),
    r"Unknown attribute '\w+' of type \w*Tuple|>>> setitem\(\w*Tuple|variable '\$\d+build_list": (
        "a list that outlasts a step cannot change in compiled code",
        "Keep an array of the largest size that it needs, and a count",
    ),
    r"Unknown attribute '(\w+)' of type Rng|>>> \w*?_([a-z_]+)\(Rng": (
        "`rng.{0}` cannot be called like this in compiled code",
        "Draw one number at a time, in a loop",
    ),
    r"(?:Unknown attribute '(\w+)' of type Module|unsupported NumPy function '([\w.]+)')": (
        "`{0}` is not available in compiled code",
        _LOOP,
    ),
    r"Unknown attribute '(\w+)' of type ([^\n]+)": ("{1} has no `{0}` in compiled code", _LOOP),
    r"Cannot unify ([^\n]+?) and ([^\n]+?) for '([A-Za-z_]\w*)": (
        "`{2}` is {0} in one place and {1} in another",
        "Give each kind of value a variable of its own",
    ),
    r"Can't unify return type": (
        "it returns different kinds of value in different places",
        "End every path with a `return` of the same kind",
    ),
    r">>> [gs]etitem\(readonly array[^\n]*, [^\n]*, [^\n]*\)\n|Cannot modify readonly array": (
        "it writes to an array that is global or read-only",
        "Make the array a field",
    ),
    r">>> [gs]etitem\((?:readonly )?array\([^)]*\), (?:\w*Tuple\([^)]*)?float": (
        "an index is a float",
        "Use int(...), or declare the field as `int`",
    ),
    r">>> getitem\(Tuple": (
        "a tuple of mixed types is indexed by a variable",
        "Give its items one type, or make it an array",
    ),
    r">>> (\w+)\(([^\n]*)\)\n": ("`{0}` cannot take ({1}) in compiled code", _LOOP),
    r"^flags of several axes": (
        "compiled code takes a boolean index of one axis only",
        "Use np.where(flags, a, b), or a loop",
    ),
    r"^'NoneType' object has no attribute 'args'": (
        "it changes an array in place by numbers of a wider dtype",
        "Give the array that dtype, or write a loop",
    ),
    r"^order of a set": ("a set has another order in compiled code", "Use sorted(...)"),
    r"^order of a partition": ("a partition has another order in compiled code", "Sort instead"),
    r"^sort by a key": ("`sort` by a key is not stable in compiled code", "Use sorted(...)"),
    r"^recursion|re-entrant|runaway recursion": ("it calls itself", "Use a loop, with an array as the stack"),
    r"LOAD_SUPER_ATTR": (
        "`super` cannot be used like this in compiled code",
        "Write `Parent.method(self, ...)`",
    ),
    r"IMPORT_NAME": ("it imports inside a function", "Move the import to the top of the file"),
    r"STORE_GLOBAL|STORE_DEREF": ("it changes a global variable", "Make that a field"),
    r"format spec|FORMAT_WITH_SPEC": ("compiled code cannot format numbers", "Use plain text"),
    r"use of yield in a closure": (
        "it has a generator expression",
        "Put square brackets around it, or write a loop",
    ),
    r"Cannot infer the type of variable '(\w+)'": (
        "nothing shows what `{0}` holds",
        "Start it with a value, or use an array",
    ),
    r"variable '\$[^']*' cannot be determined": ("Numba cannot follow it, as happens with `:=`", "Use `=`"),
    r"Invalid use of Module|module 'object\d+' has no attribute '__call__'": (
        "it makes an object of a class",
        _PLAIN_DATA,
    ),
}


class Uncompilable(Exception):
    """The message is a sentence without its capital and its full stop, and perhaps a second one."""

    @classmethod
    def at(cls, code: CodeType, line: int | None, reason: str) -> "Uncompilable":
        line = line or code.co_firstlineno
        text = linecache.getline(code.co_filename, line).strip()
        place = f"{os.path.basename(code.co_filename)}, line {line}, in {code.co_name}"
        return cls(f"{place}{f' (`{text}`)' if text else ''}: {reason}")


class Doubt(Exception):
    """Compiled code has come to a statement where Python might do something else, so Python must take the step.

    The message is as that of `Uncompilable`.
    """

    @classmethod
    def emit(cls, context: Any, builder: Any, condition: Any, reason: str) -> None:
        """Emit code that raises it if the condition holds."""
        with builder.if_then(condition, likely=False):
            context.call_conv.return_user_exc(builder, cls, (reason,))


def explain(code: CodeType, error: Exception) -> Uncompilable:
    """Return the refusal for what Numba raised for one function."""
    text = _COLOURS.sub("", str(error))
    text = re.sub(r"^(Failed in nopython mode pipeline.*\n)+", "", text)
    place = getattr(error, "loc", None)
    if place is not None and place.filename == code.co_filename:
        line = place.line
    else:
        found = re.search(rf'{re.escape(code.co_filename)}(?:", line | \()(\d+)', text)
        line = int(found[1]) if found else None
    own = {number for *_, number in code.co_lines()}
    return Uncompilable.at(code, line if line in own else None, _reason(text))


def _reason(text: str) -> str:
    for pattern, (reason, hint) in _REASONS.items():
        if found := re.search(pattern, text, re.DOTALL):
            return f"{reason}. {hint}".format(
                *(_plain(group) for group in found.groups() if group is not None)
            )
    first = text.strip().partition("\n")[0].rstrip(".")
    return first if first.startswith("`") else f'Numba says "{first:.200}". {_PLAIN_DATA}'


def _plain(kinds: str) -> str:
    """Numba's names for types, as Python would put them."""
    kinds = re.sub(r"Literal\[(\w+)\]\([^)]*\)", r"\1", kinds)
    kinds = re.sub(r"(?:readonly )?array\((\w+), (\d)d, \w\)", r"a \2-d array of \1", kinds)
    return re.sub(r"<iv=[^>]*>|reflected ", "", kinds).replace("unicode_type", "str")
