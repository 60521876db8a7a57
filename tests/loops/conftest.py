from collections import Counter

import pytest

from sounder._loops import variants
from sounder._loops.program import Program


@pytest.fixture
def counts(monkeypatch):
    """How many traces were made, and how many calls a program played."""
    counts = Counter()

    def counted(name, original):
        def call(*arguments):
            counts[name] += 1
            return original(*arguments)

        return call

    monkeypatch.setattr(variants, "record", counted("traces", variants.record))
    monkeypatch.setattr(Program, "commit", counted("played", Program.commit))
    return counts
