"""Twenty small networks after papers' descriptions, written with no regard to what Sounder can compile."""

from zoo.case import Case
from zoo.papers import memory, relations, vectors, vision

PAPERS: dict[str, Case] = vectors.CASES | vision.CASES | relations.CASES | memory.CASES
