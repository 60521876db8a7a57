"""Progress on stderr: a live line on a terminal or in a notebook, and plain lines elsewhere."""

import contextlib
import html
import logging
import sys
import time
from typing import Any

from sounder._process import streams


class Display:
    """Shows no progress. Warnings go to the `sounder` logger, which prints them unless told otherwise."""

    interval, graphic = float("inf"), False

    def __init__(self, resources: contextlib.ExitStack | None = None) -> None:
        self._shown = time.monotonic()
        self._resources = resources or contextlib.ExitStack()

    def is_due(self) -> bool:
        return time.monotonic() - self._shown >= self.interval

    def show(self, line: str, fraction: float | None = None) -> None:
        self._shown = time.monotonic()

    def say(self, message: str) -> None: ...

    def warn(self, message: str) -> None:
        logging.getLogger("sounder").warning("sounder: %s", message)

    def close(self) -> None:
        self._resources.close()


class _Lines(Display):
    interval = 5.0

    def show(self, line: str, fraction: float | None = None) -> None:
        super().show(line)
        self.say(line)

    def say(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        self.say(f"warning: {message}")


class _Terminal(Display):
    interval = 0.2

    def __init__(self, resources: contextlib.ExitStack) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__(resources)
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live = Live(
            "starting...", console=self._console, auto_refresh=False, redirect_stdout=sys.stdout.isatty()
        )
        self._live.start(refresh=True)
        self._resources.callback(self._live.stop)
        self.graphic = self._console.encoding == "utf-8"

    def show(self, line: str, fraction: float | None = None) -> None:
        super().show(line)
        self._live.update(line, refresh=True)

    def say(self, message: str) -> None:
        self._console.print(message, style="dim")

    def warn(self, message: str) -> None:
        self._console.print(f"warning: {message}", style="yellow")


class _Notebook(_Lines):
    interval, graphic = 0.5, True

    def __init__(self, resources: contextlib.ExitStack) -> None:
        super().__init__(resources)
        self._handle: Any = None

    def say(self, message: str) -> None:
        print(message, flush=True)  # A notebook paints stderr red, which suits only warnings.

    def warn(self, message: str) -> None:
        super().say(f"warning: {message}")

    def show(self, line: str, fraction: float | None = None) -> None:
        Display.show(self, line)
        bar = "" if fraction is None else f'<progress value="{fraction:.3f}"></progress> '
        bundle = {"text/plain": line, "text/html": f"{bar}<code>{html.escape(line)}</code>"}
        if self._handle is None:
            self._handle = sys.modules["IPython"].display.display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


def open_display(progress: bool) -> Display:
    """Return the display that suits this process. Until it is closed, output that cannot be written is dropped."""
    resources = contextlib.ExitStack()
    resources.enter_context(streams.forgiving())
    if not progress:
        return Display(resources)
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _Notebook(resources)
    return _Terminal(resources) if sys.stderr.isatty() else _Lines(resources)
