"""A call that can be paused at any depth, and later resumed or unwound. It has a stack of its own, but no thread."""

import atexit
import contextlib
import contextvars
import dis
import sys
import threading
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

from greenlet import getcurrent, greenlet

from sounder.errors import EnvError

_PATIENCE, _HOPELESS = 100, 1000
"""A call that has tried so often to pause while it is unwound is forced out of its loop; or else is left paused."""
_ENTER_HANDLER = dis.opmap["PUSH_EXC_INFO"]
_unfinished: set["SuspendableCall"] = set()


class Unwound(GeneratorExit):
    """`decide` raises this when its episode is over. `except Exception` lets it pass, and a generator ends quietly."""


class SuspendableCall:
    """A call of `function(pause)`, which the first `resume` begins.

    `pause(value)` makes `resume` return that value, and returns the value of the next `resume`. When the function
    returns, `resume` returns its result, and `is_over` is set. `name` is the function's, for messages.
    """

    def __init__(self, function: Callable[[Callable[[Any], Any]], Any], name: str) -> None:
        self.is_over = False
        self._name, self._thread, self._refusals = name, threading.get_ident(), 0
        self._root: Any = greenlet(lambda _: self._run(function))
        self._root.gr_context = contextvars.copy_context()
        self._paused: Any = self._root
        """Where it goes on. That is another greenlet if the simulator runs on greenlets too."""
        self._streams: tuple[Any, Any] | None = None
        """Standard output and error, while it has redirected them."""
        self._misuse: EnvError | None = None
        _unfinished.add(self)

    def resume(self, value: Any = None) -> Any:
        if threading.get_ident() != self._thread:
            raise EnvError(f"An episode of {self._name} must be stepped in the thread that reset it.")
        result = self._enter(self._paused.switch, value)
        if self._misuse:  # It was raised in another thread, where nobody may have heard of it.
            self.unwind()
            raise self._misuse
        return result

    def unwind(self) -> None:
        """Raise `Unwound` where it is paused, and wait for its end. Any other exception that it raises passes on."""
        if self.is_over:
            return
        self.is_over = True
        _unfinished.discard(self)
        if threading.get_ident() != self._thread or not self._root:
            self._root = self._paused = None  # Its own thread unwinds a greenlet that nothing refers to.
            return
        tracer = sys.gettrace()
        try:
            self._enter(self._paused.throw, Unwound())
        finally:
            if self._refusals >= _PATIENCE:
                sys.settrace(tracer)
        if not self._root.dead:
            warnings.warn(
                f"{self._name} goes on calling decide after its episode is over, so it is left paused, and its finally "
                "blocks have not run. Let GeneratorExit pass: catch Exception, and not everything.",
                stacklevel=1,
            )

    def _enter(self, switch: Callable[[Any], Any], value: Any) -> Any:
        """Run it for a while. A `redirect_stdout` in which it pauses holds for itself alone."""
        self._root.parent, outer = getcurrent(), (sys.stdout, sys.stderr)
        if self._streams:
            sys.stdout, sys.stderr = self._streams
        try:
            return switch(value)
        finally:
            inner = sys.stdout, sys.stderr
            self._streams = None if inner == outer else inner
            sys.stdout, sys.stderr = outer

    def _run(self, function: Callable[[Callable[[Any], Any]], Any]) -> Any:
        try:
            return function(self._pause)
        except Unwound as error:
            if not self.is_over:
                raise EnvError(
                    f"{self._name} called the decide of an earlier episode. Build the model anew in each call."
                ) from error
        finally:
            self.is_over = True
            _unfinished.discard(self)

    def _pause(self, value: Any) -> Any:
        if self.is_over:
            self._insist()
            raise Unwound
        if threading.get_ident() != self._thread:
            self._misuse = EnvError(f"decide must be called in the thread that runs {self._name}.")
            raise self._misuse
        self._paused = getcurrent()
        return self._root.parent.switch(value)

    def _insist(self) -> None:
        """Deal with a function that catches everything in a loop, and so would never end."""
        if not self._root or threading.get_ident() != self._thread:
            return
        self._refusals += 1
        if self._refusals >= _HOPELESS:
            self._paused = getcurrent()
            self._root.parent.switch()
        elif self._refusals >= _PATIENCE:
            frame: FrameType | None = sys._getframe(2)
            while frame:
                frame.f_trace, frame = _raise_after_handler, frame.f_back
            sys.settrace(lambda frame, event, argument: None)


def _raise_after_handler(frame: FrameType, event: str, argument: Any) -> Any:
    """Trace a frame, and raise `Unwound` again at the first line that runs once it has been swallowed."""
    is_handling = (
        isinstance(sys.exception(), Unwound) or frame.f_code.co_code[frame.f_lasti] == _ENTER_HANDLER
    )
    if event == "line" and not is_handling:
        raise Unwound
    return _raise_after_handler


@atexit.register
def _unwind_all() -> None:
    with contextlib.ExitStack() as each:  # One that raises does not keep the others from their turn.
        for call in list(_unfinished):
            each.callback(call.unwind)
