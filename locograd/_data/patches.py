"""`Patches`: cuts grids into patches for a model, and merges its results into a grid again."""

from numbers import Integral
from typing import Any

import numpy as np

from locograd._base.chunks import Chunks, Shape
from locograd._base.dtypes import FLOAT32, INEXACT, accumulator
from locograd._base.errors import ArgumentError, ShapeError
from locograd._data.grids.readers import differ_in_numbering
from locograd._data.row_plan import same_rows
from locograd._graph import apply, topological
from locograd._ops.layout import Rechunk
from locograd._ops.math.elementwise import cast
from locograd._ops.movement.patches.layout import PatchLayout
from locograd._ops.movement.patches.ops import ExtractPatches, MergePatches
from locograd._tensor.labels import BY_POSITION, is_labelled, labels_along
from locograd._tensor.tensor import Tensor, node_of

_MODES = ("mean", "gaussian", "crop")


class Patches:
    """The places of patches that cover a grid, which may be far larger than memory.

    Patches are numbered chunk by chunk of `grid`. So take the patches of inputs and targets with one such object.

    Parameters
    ----------
    grid : Tensor or array_like
        Of the shape ``(*batch, *channels, *spatial)``, such as (time, channel, y, x) or (channel, z, y, x).
    size : tuple of int
        Of a patch, along each spatial axis. Those are the last axes.
    stride : int or tuple of int, optional
        From one patch to the next; by default `size`. The last patch along an axis is moved back to end at the edge.
    batch_ndim : int, optional
        How many leading axes have separate patches for each position. By default all but the one before the spatial
        axes, which holds the channels. For (time, y, x), pass 1.

    Examples
    --------
    >>> grid = lg.arange(10.0).reshape(2, 5)
    >>> patches = lg.Patches(grid, (2, 3), stride=2)
    >>> patches.extract(grid).tolist()
    [[[0.0, 1.0, 2.0], [5.0, 6.0, 7.0]], [[2.0, 3.0, 4.0], [7.0, 8.0, 9.0]]]
    >>> patches.merge(patches.extract(grid)).tolist()
    [[0.0, 1.0, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 8.0, 9.0]]
    """

    def __init__(self, grid: Any, size: Any, stride: Any = None, *, batch_ndim: int | None = None) -> None:
        spec, self.size = node_of(grid).spec, _as_lengths("size", size)
        spatial = len(self.size)
        stride = self.size if stride is None else (stride,) * spatial if isinstance(stride, Integral) else stride
        self.stride = _as_lengths("stride", stride)
        if len(self.stride) != spatial:
            raise ArgumentError(f"Patches: size {self.size} and stride {self.stride} differ in their number of axes")
        if spatial > spec.ndim or not spec.size or np.less(spec.shape[-spatial:], self.size).any():
            raise ShapeError(f"Patches: a grid of shape {spec.shape} has no patch of size {self.size}; pad it first")
        if batch_ndim is None:
            batch_ndim = max(spec.ndim - spatial - 1, 0)
        if not isinstance(batch_ndim, Integral) or not 0 <= batch_ndim <= spec.ndim - spatial:
            raise ArgumentError(f"Patches: batch_ndim must be from 0 to {spec.ndim - spatial}, not {batch_ndim!r}")
        self._layout: PatchLayout = PatchLayout.following(spec.edges, int(batch_ndim), self.size, self.stride)
        self._chunks: Chunks = self._layout.split(spec.chunks)[0]
        self._labels: dict[Any, Any] = self._labels_of(grid)

    def __len__(self) -> int:
        return self._layout.total

    def __repr__(self) -> str:
        return f"<{len(self)} Patches of size {self.size} and stride {self.stride}>"

    @property
    def corners(self) -> np.ndarray[Any, Any]:
        """Where each patch starts: an array with a row for each, and a column for each batch and spatial axis."""
        numbers = self._layout.numbers(np.arange(len(self)))
        return np.stack([axis.starts(n) for axis, n in zip(self._layout.axes, numbers, strict=True)], 1)

    def extract(self, grid: Any) -> Tensor:
        """The patches of `grid`, as a lazy tensor of the shape ``(len(self), *channels, *size)``.

        `grid` has the batch and spatial axes of the first one. Its channel axes, if any, and its chunks may differ.
        """
        node, lengths = node_of(grid), tuple(axis.length for axis in self._layout.axes)
        if node.ndim < len(lengths) or self._layout.split(node.shape)[0] != lengths:
            wanted = ", ".join(map(str, self._layout.join(lengths, ["..."])))
            raise ShapeError(f"Patches: a grid of shape {node.shape} is not ({wanted}), as the first one was")
        self._check_labels(self._labels_of(grid))
        return Tensor(apply(ExtractPatches(self._layout), node))

    def merge(self, patches: Any, mode: str = "mean") -> Tensor:
        """A lazy grid from `patches` of the shape ``(len(self), *channels, *size)``, in the chunks of the first grid.

        Parameters
        ----------
        patches : Tensor or array_like
        mode : {"mean", "gaussian", "crop"}
            Where patches overlap, take their mean; or weigh each by a Gaussian around its centre, whose deviation is
            an eighth of its size; or take the one whose centre is nearest. Only "crop" keeps integers as they are.
        """
        node = node_of(patches)
        if mode not in _MODES:
            raise ArgumentError(f"Patches: mode must be one of {_MODES}, not {mode!r}")
        if node.shape[:1] != (len(self),) or node.shape[1:][-len(self.size) :] != self.size:
            wanted = ", ".join(map(str, (len(self), "...", *self.size)))
            raise ShapeError(f"Patches: merge takes patches of the shape ({wanted}), not {node.shape}")
        if any(axis.starts(1) > axis.size for axis in self._layout.axes):
            raise ArgumentError(f"Patches: a stride of {self.stride} leaves gaps between patches of size {self.size}")
        behind = topological([node], lambda each: each.inputs if isinstance(each.op, Rechunk) else same_rows(each))
        if differ_in_numbering(behind, self._layout):
            raise ArgumentError(
                "Patches: these come from an lg.Patches that numbers them differently, as each follows the chunks of "
                "its own grid; merge them with that one"
            )
        dtype = node.dtype if node.dtype in INEXACT or mode == "crop" else np.result_type(node.dtype, FLOAT32)
        wide = accumulator(dtype) if dtype in INEXACT else dtype
        return Tensor(cast(apply(MergePatches(self._layout, mode, self._chunks), cast(node, wide)), dtype))

    def _labels_of(self, grid: Any) -> dict[Any, Any]:
        """The names and labels of its batch and spatial axes, if it is xarray's."""
        return {dim: labels_along(grid, dim) for dim in self._layout.split(grid.dims)[0]} if is_labelled(grid) else {}

    def _check_labels(self, labels: dict[Any, Any]) -> None:
        """Other labels, as of a forecast's targets, are meant so; the same ones in another order are not."""
        own, shared = list(self._labels), [dim for dim in labels if dim in self._labels]
        pairs = ((dim, labels[dim], self._labels[dim]) for dim in shared)
        differing = ((dim, a, b) for dim, a, b in pairs if a is not None and b is not None and not a.equals(b))
        mixed = [dim for dim, a, b in differing if a.sort_values().equals(b.sort_values())]
        if moved := mixed + [dim for dim in shared if list(labels).index(dim) != own.index(dim)]:
            raise ShapeError(
                f"Patches: this grid has {moved[0]!r} in another place or order than the first one; use transpose and "
                f"reindex_like, {BY_POSITION}"
            )


def _as_lengths(name: str, value: Any) -> Shape:
    lengths = tuple(value) if np.iterable(value) else ()
    if not lengths or not all(isinstance(n, Integral) and int(n) > 0 for n in lengths):
        raise ArgumentError(f"Patches: {name} must have a positive integer for each spatial axis, unlike {value!r}")
    return tuple(map(int, lengths))
