"""`Sequences`: an input of a loader whose rows differ in length, and how a batch of them is cut and padded."""

from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import INT64
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._data.selection import as_vector, digest
from locograd._functions.dispatch.labels import labelled_among
from locograd._graph import Node, Spec
from locograd._ops.math.elementwise import call, where
from locograd._ops.movement.shape import along_axis, reshape
from locograd._ops.movement.slicing import slice_axis
from locograd._ops.sources import input_node, iota, literal
from locograd._tensor.host_arrays import copy_to_host
from locograd._tensor.tensor import Tensor, node_of

_SHORTEST = 8  # positions in a batch


class Sequences:
    """An input of a `DataLoader` whose rows differ in length. A batch is padded to about its longest row.

    Parameters
    ----------
    values : Tensor, array_like or list of arrays
        Of shape (rows, positions, ...), with anything after the end of each row. Without `lengths`, a list of arrays
        in memory, each with its positions along the first axis.
    lengths : array_like of int, optional
        The length of each row.
    padding_value : scalar, default 0
        What a batch has after the end of a row. For targets, use the loss's `ignore_index`.
    mask : bool, default False
        Follow the values in each batch with a mask of shape (rows, positions), which is False for padding.

    Examples
    --------
    >>> x, mask = next(iter(lg.DataLoader(lg.Sequences([[5, 6], [7]], mask=True), batch_size=2)))
    >>> x.tolist(), mask.tolist()
    ([[5, 6], [7, 0]], [[True, True], [True, False]])
    """

    def __init__(self, values: Any, lengths: Any = None, *, padding_value: Any = 0, mask: bool = False) -> None:
        if lengths is None:
            values, lengths = _padded(values)
        self._values, self._has_mask = Tensor(node_of(values)), bool(mask)
        self._labelled = labelled_among([values, lengths])
        shape, dtype = self._values.shape, self._values.dtype
        self._lengths = as_vector("Sequences: lengths", lengths)
        if len(shape) < 2 or shape[0] != len(self._lengths):
            wanted = f"({len(self._lengths)}, positions, ...)"
            raise ShapeError(f"Sequences: for these lengths, values must have the shape {wanted}, not {shape}")
        if self._lengths.dtype.kind not in "iu":
            raise UnsupportedTypeError(f"Sequences: lengths must be integers, not {self._lengths.dtype}")
        self._lengths = self._lengths.astype(np.int64, copy=False)
        if len(bad := np.flatnonzero((self._lengths < 0) | (self._lengths > shape[1]))):
            problem = f"that of row {bad[0]} is {self._lengths[bad[0]]}"
            raise ArgumentError(f"Sequences: lengths must be from 0 to the {shape[1]} positions, but {problem}")
        self._padding = _as_padding(padding_value, dtype)
        self._digest = f"{digest(self._lengths)}, padded with {self._padding}" + " and masked" * self._has_mask

    def _batch(self, values: Node, rows: Array, shares: tuple[int, ...]) -> list[Node]:
        """What a batch has in place of `values`, which are the whole `rows`, in chunks of `shares`."""
        lengths = self._lengths[rows]
        width = min(_rounded_up(int(lengths.max())), values.shape[1])
        ends = input_node(lengths, Spec.of(lengths.shape, INT64, (shares,)))
        mask = call("less", along_axis(iota(width), 1, 2), along_axis(ends, 0, 2))
        is_kept = reshape(mask, (*mask.shape, *(1,) * (values.ndim - 2)))
        padded = where(is_kept, slice_axis(values, 1, range(width)), literal(self._padding, values.dtype))
        return [padded, mask] if self._has_mask else [padded]


def _rounded_up(length: int) -> int:
    """To 8, 12, 16, 24, 32, 48 and so on, because each shape of a batch is planned and compiled."""
    power = 1 << (max(length, _SHORTEST) - 1).bit_length()
    return power * 3 // 4 if _SHORTEST < length <= power * 3 // 4 else power


def _padded(rows: Any) -> tuple[Array, Array]:
    """The arrays as one, and their lengths."""
    if not isinstance(rows, list | tuple) or not rows or any(isinstance(row, Tensor) for row in rows):
        raise ArgumentError("Sequences takes padded values and their lengths, or a list of arrays in memory")
    arrays = [copy_to_host(row, None) for row in rows]
    longest = max(arrays, key=lambda array: array.shape[:1])
    for number, array in enumerate(arrays):
        if not array.ndim or (len(array) and array.shape[1:] != longest.shape[1:]):
            shapes = f"row {number} has the shape {array.shape}, and the longest {longest.shape}"
            raise ShapeError(f"Sequences: rows are arrays that differ only in their first axis, but {shapes}")
    dtype = np.result_type(longest.dtype, *{array.dtype for array in arrays if len(array)})  # [] would be floats
    padded = np.zeros((len(arrays), *longest.shape), dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array.reshape(len(array), *longest.shape[1:])
    return padded, np.array([len(array) for array in arrays])


def _as_padding(value: Any, dtype: Any) -> Array:
    given = copy_to_host(value, None)
    with np.errstate(invalid="ignore"):
        padding = copy_to_host(given, dtype)
    if given.ndim or (dtype.kind in "biu" and padding.item() != given.item()):
        raise ArgumentError(f"Sequences: padding_value must be one number that {dtype} can hold, not {value!r}")
    return padding
