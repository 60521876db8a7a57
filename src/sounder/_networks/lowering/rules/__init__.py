"""What each of PyTorch's operations does to codes."""

from sounder._networks.lowering.rules import indexing, pointwise, products, reductions, spatial
from sounder._networks.lowering.rules.table import RULES

__all__ = ["RULES", "indexing", "pointwise", "products", "reductions", "spatial"]
