"""Sparse tensors in coordinate (COO) form, for differentiable products with dense ones."""

import sys
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from locograd._backends.namespace import HOST
from locograd._base.chunks import Shape, as_chunks, as_shape
from locograd._base.dtypes import INT64, DType, accumulator
from locograd._base.errors import ShapeError, UnsupportedTypeError
from locograd._functions.creation import LARGEST_UNASKED_CHUNK, tensor
from locograd._graph import Node, apply
from locograd._ops.indexing.gather import ScatterAdd
from locograd._ops.layout import with_layout
from locograd._ops.linalg.sparse import Coordinates, SparseProduct
from locograd._ops.math.elementwise import add, cast, multiply, promoted
from locograd._ops.movement.shape import reshape, transpose
from locograd._tensor.tensor import Tensor, node_of


class SparseTensor:
    """A tensor that is zero but for listed entries. Make one with `locograd.sparse_coo`.

    Attributes
    ----------
    shape : tuple of int
    values : Tensor
        The very tensor that it was made from, so products follow an optimizer's steps on it.
    """

    __array_ufunc__ = None  # so that ``dense @ sparse`` comes here

    def __init__(self, coordinates: Sequence[Node], values: Tensor, shape: Shape) -> None:
        self._coordinates, self.values, self.shape = tuple(coordinates), values, shape

    @property
    def dtype(self) -> DType:
        """The dtype of its values."""
        return self.values.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nnz(self) -> int:
        """The number of entries, duplicates included."""
        return self.values.size

    @property
    def T(self) -> "SparseTensor":
        """The sparse tensor with its axes reversed."""
        return SparseTensor(self._coordinates[::-1], self.values, self.shape[::-1])

    def __repr__(self) -> str:
        return f"SparseTensor(shape={self.shape}, dtype={self.dtype}, nnz={self.nnz})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise UnsupportedTypeError("a sparse tensor takes part only in @; call to_dense() for anything else")

    def to_dense(self, chunks: Any = None) -> Tensor:
        """The same value as a tensor. Unless `chunks` says otherwise, it is chunked only if huge."""
        values, *coordinates = self._entries(accumulator(self.dtype))
        splits = as_chunks(chunks, self.shape, self.dtype) if chunks is not None else None
        flat = coordinates[0]
        for length, positions in zip(self.shape[1:], coordinates[1:], strict=True):
            flat = add(multiply(flat, length), positions)
        heights = splits[0] if splits else _heights(self.shape, self.dtype)
        scatter = ScatterAdd(0, tuple(height * prod(self.shape[1:]) for height in heights))
        dense = cast(reshape(apply(scatter, values, flat), self.shape), self.dtype)
        return Tensor(with_layout(dense, splits, dense.spec.locales) if splits else dense)

    def __matmul__(self, other: Any) -> Tensor:
        dense = node_of(other)
        _check_product(self, dense, (self.shape, dense.shape))
        return Tensor(self._times(dense))

    def __rmatmul__(self, other: Any) -> Tensor:
        dense = node_of(other)
        _check_product(self, dense, (dense.shape, self.shape))
        order = range(dense.ndim)[::-1]
        return Tensor(transpose(self.T._times(transpose(dense, order)), order))

    def _times(self, dense: Node) -> Node:
        dtype = promoted(node_of(self.values), dense)
        values, rows, columns = self._entries(accumulator(dtype))
        matrix = cast(dense if dense.ndim == 2 else reshape(dense, (*dense.shape, 1)), values.dtype)
        shape = (self.shape[0], *dense.shape[1:])
        product = apply(SparseProduct(_heights(shape, dtype)), rows, columns, values, matrix)
        return cast(reshape(product, shape), dtype)

    def _entries(self, dtype: DType) -> list[Node]:
        if self.values.shape != self._coordinates[0].shape:
            raise ShapeError(f"sparse_coo: values of shape {self.values.shape} no longer match the indices")
        return [node_of(self.values, dtype), *self._coordinates]


def _check_product(sparse: SparseTensor, dense: Node, shapes: tuple[Shape, Shape]) -> None:
    left, right = shapes
    if sparse.ndim != 2 or dense.ndim not in (1, 2):
        raise ShapeError(f"matmul: shapes {left} and {right}: a sparse matrix multiplies a dense vector or matrix")
    if left[-1] != right[0]:
        raise ShapeError(f"matmul: shapes {left} and {right} disagree: {left[-1]} != {right[0]}")


def _heights(shape: Shape, dtype: DType) -> tuple[int, ...]:
    height = max(1, LARGEST_UNASKED_CHUNK // max(1, prod(shape[1:]) * dtype.itemsize))
    return tuple(min(height, shape[0] - start) for start in range(0, shape[0], height)) or (0,)


def sparse_coo(indices: Any, values: Any, shape: Any, *, chunks: Any = None) -> SparseTensor:
    """A sparse tensor with ``values[i]`` at ``indices[:, i]``. Duplicates add up.

    It has ``@`` with a dense vector or matrix on either side, `T` and `to_dense`, all differentiable.

    Parameters
    ----------
    indices : (ndim, nnz) array_like of int
    values : (nnz,) array_like
    shape : tuple of int
    chunks : optional
        The chunks of the entries: by default those of `indices`, or else of `values`.

    Examples
    --------
    >>> a = lg.sparse_coo([[0, 1, 1], [1, 0, 0]], [1.0, 2.0, 3.0], (2, 2))
    >>> (a @ lg.tensor([1.0, 10.0])).compute()
    array([10.,  5.])
    """
    lengths = as_shape(shape)
    values = values if isinstance(values, Tensor) else tensor(values)
    if isinstance(indices, list | tuple) and not values.size and not np.size(indices):
        indices = np.array(indices, INT64)  # NumPy takes empty lists for floats
    places = node_of(indices)
    if places.dtype.kind not in "iu":
        raise UnsupportedTypeError(f"sparse_coo: indices must be integers, not {places.dtype}")
    if not lengths or values.ndim != 1 or places.shape != (len(lengths), values.size):
        raise ShapeError(
            f"sparse_coo: for shape {lengths}, indices must have shape ({len(lengths)}, nnz) and values (nnz,), "
            f"but they have {places.shape} and {values.shape}"
        )
    checks = [Coordinates(axis, length) for axis, length in enumerate(lengths)]
    inherited = places.spec.chunks[1:] if places.spec.splits(1) else values.chunks
    splits = ((len(lengths),), *as_chunks(chunks, values.shape, values.dtype, inherited))
    if isinstance(indices, np.ndarray):
        for check in checks:
            check.forward(HOST, indices)
    places = node_of(tensor(indices if isinstance(indices, np.ndarray) else Tensor(places), chunks=splits))
    return SparseTensor([apply(check, places) for check in checks], values, lengths)


def from_scipy(value: Any) -> SparseTensor | None:
    """A copy of one of SciPy's sparse arrays or matrices, or None for anything else."""
    if isinstance(value, Tensor) or not (scipy := sys.modules.get("scipy.sparse")) or not scipy.issparse(value):
        return None
    entries = value.tocoo()
    return sparse_coo(np.stack(entries.coords), entries.data, value.shape)
