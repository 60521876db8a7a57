"""Why some code cannot become a graph, and where."""

import inspect
import sys
import sysconfig
from types import FrameType
from typing import Any

_OURS = ("torch", "numpy", "gymnasium", "sounder")
_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


class Unsupported(BaseException):
    """`cause` completes "the code ...". It is no `Exception`, so that the user's handlers let it through."""

    def __init__(self, cause: str, place: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.place = cause, place or users_line()

    def explain(self, subject: str, code: Any) -> str:
        """Without a line of its own, it points to where the `code` was written."""
        place = self.place or definition_of(code)
        return f"{subject} {self.cause}" + (f" ({place})" if place else "")


def package_of(module_name: Any) -> str:
    return str(module_name).partition(".")[0]


def is_installed(module_name: Any) -> bool:
    """Whether a module came with Python or with a package. The user's own may have too."""
    name = package_of(module_name)
    if name in _OURS or name in sys.builtin_module_names:
        return True
    return name != "__main__" and str(getattr(sys.modules.get(name), "__file__", "")).startswith(_INSTALLED)


def is_users(module_name: Any) -> bool:
    """Whether a module could be the user's."""
    name = package_of(module_name)
    return not (is_installed(name) and (name in _OURS or name in sys.stdlib_module_names))


def users_line() -> str | None:
    """The innermost line of the user's that traced code is running. One in an installed package is second best."""
    frame: FrameType | None = inspect.currentframe()
    lines = []
    while frame and frame.f_code is not call_traced.__code__:
        if is_users(name := frame.f_globals.get("__name__")):
            lines.append((is_installed(name), f"{frame.f_code.co_filename}:{frame.f_lineno}"))
        frame = frame.f_back
    return min(lines, key=lambda line: line[0])[1] if frame and lines else None


def call_traced(function: Any, *arguments: Any) -> Any:
    """Marks the frame below which `users_line` does not look."""
    return function(*arguments)


def definition_of(code: Any) -> str | None:
    """Where a function, a class or a callable object was written."""
    kind = code if inspect.isclass(code) else type(code)
    for each in (
        code,
        getattr(code, "func", None),
        *(getattr(kind, name, None) for name in ("forward", "__call__")),
    ):
        if hasattr(each := inspect.unwrap(each), "__code__") and is_users(each.__module__):  # type: ignore[arg-type]
            return f"{each.__code__.co_filename}:{each.__code__.co_firstlineno}"
    return None
