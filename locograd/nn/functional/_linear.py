"""The linear map of a fully connected layer, and the bilinear one."""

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


@by_label(positional)
def bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Tensor:
    """``input1 @ weight[k] @ input2 + bias[k]`` for each output ``k``, in the weight's dtype."""
    forms = node_of(weight)
    x, y = node_of(input1, forms.dtype), node_of(input2, forms.dtype)
    if forms.ndim != 3 or x.shape[:-1] != y.shape[:-1] or x.shape[-1:] + y.shape[-1:] != forms.shape[1:]:
        raise ShapeError(
            f"bilinear: inputs {x.shape} and {y.shape} and weight {forms.shape} are not "
            "(..., A), (..., B) and (out, A, B)"
        )
    *batch, first, second, outward = range(x.ndim + 2)
    halfway = contract(x, (*batch, first), forms, (outward, first, second), (*batch, outward, second))
    result = contract(halfway, (*batch, outward, second), y, (*batch, second), (*batch, outward))
    return Tensor(result if bias is None else add(result, node_of(bias, forms.dtype)))
