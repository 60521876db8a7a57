"""What differs between operating systems. `posix` and `windows` offer the same names, and `system` is one of them."""

import sys

if sys.platform == "win32":
    from sounder._system import windows as system
else:
    from sounder._system import posix as system

__all__ = ["system"]
