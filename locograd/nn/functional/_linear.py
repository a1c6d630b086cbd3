"""The linear map of a fully connected layer."""

from typing import Any

from locograd._base.errors import ShapeError
from locograd._functions.dispatch.labels import by_label, positional
from locograd._ops.linalg.contract import contract
from locograd._ops.math.elementwise import add
from locograd._tensor.tensor import Tensor, node_of


@by_label(positional)
def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """``input @ weight.T + bias``, in the weight's dtype."""
    matrix = node_of(weight)
    x = node_of(input, matrix.dtype)
    if matrix.ndim != 2 or not x.ndim:
        raise ShapeError(f"linear: input {x.shape} and weight {matrix.shape} are not vectors and a matrix")
    if x.shape[-1] != matrix.shape[1]:
        raise ShapeError(
            f"linear: input {x.shape} and weight {matrix.shape} disagree on the input's features: "
            f"{x.shape[-1]} != {matrix.shape[1]}"
        )
    *batch, inward, outward = range(x.ndim + 1)
    result = contract(x, (*batch, inward), matrix, (outward, inward), (*batch, outward))
    return Tensor(result if bias is None else add(result, node_of(bias, matrix.dtype)))
