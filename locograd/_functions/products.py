"""Matrix products."""

from typing import Any

from locograd._functions.registry import registered
from locograd._ops import contract as ops
from locograd._tensor import Tensor, node_of


@registered
def matmul(x1: Any, x2: Any, /) -> Tensor:
    """``x1 @ x2``. Any axis of either may be cut."""
    return Tensor(ops.matmul(node_of(x1), node_of(x2)))
