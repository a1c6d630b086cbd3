"""Functions that make and convert arrays of indices."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

from locograd._base.chunks import as_shape
from locograd._base.dtypes import BOOL
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions import gather, manipulation
from locograd._functions.arranging.operands import as_integers, as_tensor, as_vector, required
from locograd._functions.creation import arange, zeros
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function, export
from locograd._functions.elementwise import clip
from locograd._tensor.tensor import Tensor, shape_of


def bounded(name: str, index: Tensor, length: int, mode: str) -> Tensor:
    """`index` within ``range(length)``, by one of NumPy's three modes."""
    if mode not in ("raise", "wrap", "clip"):
        raise ArgumentError(f"{name}: mode is 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode != "raise" and length:
        return index % length if mode == "wrap" else clip(index, 0, length - 1)
    inside = (index >= 0) & (index < length)
    return required(index, inside, f"{name}: an index is not in range({length})")


def _axes_in_order(name: str, ndim: int, order: str) -> range:
    """From the axis whose index changes slowest."""
    if order not in ("C", "F"):
        raise ArgumentError(f"{name}: order is 'C' or 'F', not {order!r}")
    return range(ndim)[:: 1 if order == "C" else -1]


@array_function(positional)
def ravel_multi_index(multi_index: Any, dims: Any, mode: str | Sequence[str] = "raise", order: str = "C") -> Tensor:
    """The flat positions, in an array of shape `dims`, of one array of indices for each axis."""
    shape, parts = as_shape(dims), [as_integers("ravel_multi_index", index) for index in multi_index]
    modes = [mode] * len(shape) if isinstance(mode, str) else mode
    if not len(parts) == len(modes) == len(shape) or prod(shape) >= 1 << 63:
        raise ShapeError(f"ravel_multi_index: {len(parts)} indices and {len(modes)} modes do not fit shape {shape}")
    flat = as_tensor(0)
    for axis in _axes_in_order("ravel_multi_index", len(shape), order):
        flat = flat * shape[axis] + bounded("ravel_multi_index", parts[axis], shape[axis], modes[axis])
    return flat


@array_function(positional)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Tensor, ...]:
    """The indices along each axis of flat positions in an array of `shape`."""
    lengths = as_shape(shape)
    flat, parts = bounded("unravel_index", as_integers("unravel_index", indices), prod(lengths), "raise"), {}
    for axis in reversed(_axes_in_order("unravel_index", len(lengths), order)):
        flat, parts[axis] = divmod(flat, max(lengths[axis], 1))
    return tuple(parts[axis] for axis in range(len(lengths)))


@export
def indices(dimensions: Iterable[int], dtype: Any = int, sparse: bool = False, *, chunks: Any = None) -> Any:
    """Each element's index along each axis, stacked; or with `sparse`, a tuple of tensors that broadcast to that."""
    grid = zeros(as_shape(dimensions), dtype, chunks=chunks)
    vectors = [arange(sum(sizes), dtype=dtype, chunks=(sizes,)) for sizes in grid.chunks]
    parts = manipulation.meshgrid(*vectors, sparse=sparse, indexing="ij")
    return parts if sparse else manipulation.stack(parts) if parts else zeros(0, dtype)


@array_function(positional)
def ix_(*args: Any) -> tuple[Tensor, ...]:
    """Vectors of indices, or masks, shaped so that together they index their cross product."""
    vectors = [as_vector("ix_", vector) for vector in args]
    vectors = [flatnonzero(x) if x.dtype == BOOL or not x.size else x for x in vectors]
    return manipulation.meshgrid(*vectors, sparse=True, indexing="ij")


@array_function(positional)
def flatnonzero(a: Any) -> Tensor:
    """The positions in the flattened `a` that are not zero. Only each chunk's count reaches the client."""
    mask = as_tensor(a, BOOL).ravel()
    return Tensor(gather.true_positions(mask._node, (0, mask.size)).indices)


@export
def diag_indices(n: int, ndim: int = 2) -> tuple[Tensor, ...]:
    """The indices of the main diagonal of an array with `ndim` axes of length `n`."""
    return tuple(arange(n) for _ in range(ndim))


@array_function(positional)
def diag_indices_from(arr: Any) -> tuple[Tensor, ...]:
    """`diag_indices` for the shape of `arr`."""
    if len(shape := shape_of(arr)) < 2 or len(set(shape)) > 1:
        raise ShapeError(f"diag_indices_from needs two or more axes of one length, not shape {shape}")
    return diag_indices(shape[0], len(shape))


@export
def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float, *, chunks: Any = None) -> Tensor:
    """An `N` by `M` matrix with ones on and below its `k`-th diagonal."""
    rows, columns = indices((N, N if M is None else M), sparse=True, chunks=chunks)
    return as_tensor(columns <= rows + k).astype(dtype)


def _true_cells(mask: Tensor) -> tuple[Tensor, Tensor]:
    return divmod(flatnonzero(mask), max(mask.shape[1], 1))


@export
def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, Tensor]:
    """The indices on and below the `k`-th diagonal of an `n` by `m` matrix."""
    return _true_cells(tri(n, m, k, bool))


@export
def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, Tensor]:
    """The indices on and above the `k`-th diagonal of an `n` by `m` matrix."""
    return _true_cells(~tri(n, m, k - 1, bool))


def _matrix_shape(name: str, arr: Any) -> tuple[int, ...]:
    if len(shape := shape_of(arr)) != 2:
        raise ShapeError(f"{name}: shape {shape} is not that of a matrix")
    return shape


@array_function(positional)
def tril_indices_from(arr: Any, k: int = 0) -> tuple[Tensor, Tensor]:
    """`tril_indices` for the shape of `arr`."""
    rows, columns = _matrix_shape("tril_indices_from", arr)
    return tril_indices(rows, k, columns)


@array_function(positional)
def triu_indices_from(arr: Any, k: int = 0) -> tuple[Tensor, Tensor]:
    """`triu_indices` for the shape of `arr`."""
    rows, columns = _matrix_shape("triu_indices_from", arr)
    return triu_indices(rows, k, columns)


@export
def mask_indices(n: int, mask_func: Any, k: int = 0) -> tuple[Tensor, Tensor]:
    """The indices of an `n` by `n` matrix that ``mask_func(ones, k)``, such as `triu`, keeps."""
    return _true_cells(as_tensor(mask_func(zeros((n, n), int) + 1, k)))
