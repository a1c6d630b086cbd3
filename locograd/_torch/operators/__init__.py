"""Rules that record PyTorch's ATen operators as tensor functions, one file for each family."""

from locograd._torch.operators import arithmetic, creation, indexing, layers, recurrent, reductions, shapes  # noqa: F401
from locograd._torch.operators.registry import RULES, SIZE_FUNCTIONS

__all__ = ["RULES", "SIZE_FUNCTIONS"]
