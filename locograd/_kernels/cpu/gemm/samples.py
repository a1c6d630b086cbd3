"""Looks at a few numbers of a product's operand or result, from within its kernel."""

from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._kernels.cpu.compiler import helper
from locograd._kernels.cpu.simd.intrinsics import pointer_to

_SPREAD = 400  # numbers


def spread_over(shape: Shape, strides: Shape) -> Array:
    """The offsets of an even sample. Its steps are odd, so as not to meet only one position of a repeated layout."""
    side = round(_SPREAD ** (1 / len(shape)))
    along = [np.arange(0, length, length // side | 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return np.ravel(sum(np.ix_(*along)))


def first_row_and_column(rows: range, columns: range, pitch: int) -> Array:
    """Their flat indices, for a block of a matrix. What is not finite in an operand of a product shows there."""
    return np.concatenate([rows.start * pitch + np.array(columns), np.array(rows) * pitch + columns.start])


@helper
def count_zeros_and_finite(start: Any, offsets: Array, count: int, like: Array) -> tuple[int, int]:
    """Among the numbers at `count` offsets, in bytes, from the address `start`."""
    zeros = finite = 0
    for i in range(count):
        value = pointer_to(start + offsets[i], like)[0]
        zeros += value == 0
        finite += value - value == 0
    return zeros, finite
