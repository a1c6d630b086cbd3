"""Linear maps and dropout."""

from typing import Any

from locograd._base.dtypes import FLOAT64, FLOATS
from locograd._base.errors import ShapeError
from locograd._functions.dispatch.labels import by_label, positional, same_shape
from locograd._functions.elementwise import where
from locograd._ops.layout import with_layout
from locograd._ops.linalg.contract import contract
from locograd._ops.math.elementwise import add
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import as_number, check_probability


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


@by_label(same_shape)
def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and divide the others by ``1 - p``. Each call draws a new mask."""
    x = Tensor(node_of(input))
    return _dropped(x, p, training, x.ndim)


@by_label(same_shape)
def dropout2d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of ``(batch, channels, ...)``."""
    x = Tensor(node_of(input))
    if x.ndim < 2:
        raise ShapeError(f"dropout2d: input {x.shape} is not (batch, channels, ...)")
    return _dropped(x, p, training, 2)


def _dropped(x: Tensor, p: float, training: bool, axes: int) -> Tensor:
    """The mask varies along the first `axes` axes."""
    check_probability("dropout: p", p)
    if not training or p == 0:
        return x
    if p == 1:
        return where(False, x, 0)
    ones = (1,) * (x.ndim - axes)
    bits = with_layout(STREAM.bits(x.shape[:axes] + ones), x.chunks[:axes] + ((1,),) * len(ones), x._node.spec.locales)
    kept = Tensor(bits) >= int(p * 2**64)
    return where(kept, x * (1 / (1 - as_number(p, x.dtype if x.dtype in FLOATS else FLOAT64))), 0)
