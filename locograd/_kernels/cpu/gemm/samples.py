"""Chooses the few numbers of an operand or a result that a product's driver looks at.

It reads only their 16 highest bits, the last two bytes, which tell whether a number is near zero or not finite.
"""

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType

_SPREAD = 400  # numbers


def spread_over(shape: Shape, strides: Shape, dtype: DType) -> Array:
    """The offsets of an even sample. Its steps are odd, so as not to meet only one position of a repeated layout."""
    side = round(_SPREAD ** (1 / len(shape)))
    along = [np.arange(0, length, length // side | 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return np.ravel(sum(np.ix_(*along))) + dtype.itemsize - 2


def first_row_and_column(rows: range, columns: range, pitch: int, dtype: DType) -> Array:
    """Their offsets, for a block of a matrix. What is not finite in an operand of a product shows there."""
    row, column = np.arange(columns.start, columns.stop), np.arange(rows.start, rows.stop) * pitch
    return np.concatenate([rows.start * pitch + row, column + columns.start]) * dtype.itemsize + dtype.itemsize - 2


def exponent_bits(dtype: DType) -> int:
    return 0x7FF0 if dtype.itemsize == 8 else 0x7F80
