"""Dropout. A mask is a function of the seed and of each element's index, so it does not depend on the chunks."""

from typing import Any

from locograd._base.dtypes import FLOAT64, INEXACT, real_dtype
from locograd._base.errors import ShapeError
from locograd._functions.dispatch.labels import by_label, same_shape
from locograd._functions.elementwise import where
from locograd._ops.layout import with_layout
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import as_batch, as_number, check_probability


@by_label(same_shape)
def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and divide the others by ``1 - p``. Each call draws a new mask."""
    x = Tensor(node_of(input))
    return _apply_mask(x, p, training, x.ndim)


@by_label(same_shape)
def dropout2d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of ``(batch, channels, ...)``, for any number of further axes."""
    x = Tensor(node_of(input))
    if x.ndim < 2:
        raise ShapeError(f"dropout2d: input {x.shape} is not (batch, channels, ...)")
    return _apply_mask(x, p, training, 2)


@by_label(same_shape)
def dropout1d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of ``(batch, channels, length)``, with or without the batch."""
    x = Tensor(node_of(input))
    as_batch("dropout1d", x._node, 1)
    return _apply_mask(x, p, training, x.ndim - 1)


@by_label(same_shape)
def dropout3d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of ``(batch, channels, depth, height, width)``, with or without the batch."""
    x = Tensor(node_of(input))
    as_batch("dropout3d", x._node, 3)
    return _apply_mask(x, p, training, x.ndim - 3)


def _apply_mask(x: Tensor, p: float, training: bool, axes: int) -> Tensor:
    """Drop out with a mask that varies along the first `axes` axes, and is broadcast along the rest."""
    check_probability("dropout: p", p)
    if not training or p == 0:
        return x
    if p == 1:
        return where(False, x, 0)
    ones = (1,) * (x.ndim - axes)
    bits = with_layout(STREAM.bits(x.shape[:axes] + ones), x.chunks[:axes] + ((1,),) * len(ones), x._node.spec.locales)
    kept = Tensor(bits) >= int(p * 2**64)
    return where(kept, x * (1 / (1 - as_number(p, real_dtype(x.dtype) if x.dtype in INEXACT else FLOAT64))), 0)
