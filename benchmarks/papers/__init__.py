"""Twenty small networks after papers' descriptions, written with no regard to what Sounder can compile."""

from benchmarks.papers import memory, relations, vectors, vision
from benchmarks.papers.case import Case

PAPERS: dict[str, Case] = vectors.CASES | vision.CASES | relations.CASES | memory.CASES
