"""The trackers' clients report to their makers, so these tests run with loopback alone."""

from namespace import pytest_pycollect_makemodule  # noqa: F401
