"""`map_blocks` and `map_overlap`, as in Dask but differentiable: a function applied to each chunk."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from locograd._autodiff import blocks
from locograd._autodiff.spans import TakeSpans
from locograd._base.chunks import Chunks, as_axes, as_axis, sizes_of
from locograd._base.dtypes import as_dtype
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.dispatch.labels import by_label, paired
from locograd._functions.padding import pad
from locograd._graph import Node, apply
from locograd._ops.layout import with_layout
from locograd._ops.math.elementwise import broadcast_axes
from locograd._ops.movement.shape import broadcast, transpose
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor, node_of


@by_label(paired, one_line=False)
def map_blocks(
    f: Callable[..., Any],
    *tensors: Any,
    dtype: Any = None,
    chunks: Any = None,
    drop_axis: int | Iterable[int] = (),
    new_axis: int | Iterable[int] | None = None,
    **options: Any,
) -> Tensor:
    """Apply `f`, a pure function of tensors, to each chunk. It is recorded once for each shape of chunk.

    Parameters
    ----------
    f : callable
        Takes a block of each tensor, and `options`. Its result may have another shape. Tensors that it closes over
        are given to it whole, and get gradients.
    *tensors
        Along each axis, counted from the last, they have equally many chunks, or just one. What is not an
        array is passed on as it is.
    dtype : dtype, optional
        To cast the result to.
    chunks : optional
        The result's chunks are found by recording `f`; if given, they are checked. A last chunk may be shorter
        than a single length says.
    drop_axis, new_axis : int or sequence of int, optional
        The axes that `f` removes, which are gathered first, and the positions of those it adds (by default in front).

    Examples
    --------
    >>> lg.map_blocks(lambda block: block - block.mean(), lg.arange(6, chunks=3)).compute()
    array([-1.,  0.,  1., -1.,  0.,  1.])
    """
    arrays = {i: node_of(value) for i, value in enumerate(tensors) if hasattr(value, "shape")}
    if not arrays or not all(x.spec.size for x in arrays.values()):
        raise ArgumentError("map_blocks needs one or more tensors, none of them empty")
    ndim = max(x.ndim for x in arrays.values())
    dropped = as_axes(drop_axis, ndim)
    kept = [axis for axis in range(ndim) if axis not in dropped]
    inputs, dims = _on_one_grid(list(arrays.values()), ndim, kept)
    order: list[int] = []  # of the result's axes, with those of the grid first

    def of_block(number: Node, *nodes: Node) -> Node:
        given = dict(zip(arrays, map(Tensor, nodes), strict=True))
        with STREAM.folding_in(number):
            result = f(*(given.get(i, value) for i, value in enumerate(tensors)), **options)
        node = node_of(result, None if dtype is None else as_dtype(dtype))
        added = range(node.ndim - len(kept)) if new_axis is None else as_axes(new_axis, node.ndim)
        if node.ndim != len(kept) + len(added):
            raise ShapeError(
                f"map_blocks: the function gave shape {node.shape} for blocks of {ndim} dimensions; "
                "reduce with keepdims=True, or say which axes come and go with new_axis and drop_axis"
            )
        order[:] = [*(axis for axis in range(node.ndim) if axis not in added), *sorted(added)]
        return transpose(node, order)

    mapped = blocks.map_blocks(of_block, inputs, dims, len(kept))
    result = Tensor(transpose(mapped, [order.index(axis) for axis in range(len(order))]))
    if chunks is not None and not _agree(chunks, result.chunks):
        raise ShapeError(f"map_blocks: the function gives chunks {result.chunks}, not {chunks}")
    return result


def _agree(declared: Sequence[Any], found: Chunks) -> bool:
    return len(declared) == len(found) and all(
        tuple(axis) == sizes if isinstance(axis, Iterable) else set(sizes[:-1]) <= {axis} and sizes[-1] <= axis
        for axis, sizes in zip(declared, found, strict=True)
    )


def _on_one_grid(arrays: list[Node], ndim: int, kept: list[int]) -> tuple[list[Node], list[blocks.Dims]]:
    """The arrays with their chunks paired up, and the dimension of the grid that each of their axes follows."""
    lead = [
        max((x.spec.edges[axis - ndim] for x in arrays if x.ndim >= ndim - axis), key=lambda e: (len(e), e[-1]))
        for axis in range(ndim)
    ]
    inputs, dims = [], []
    for x in arrays:
        chunks, follows = [], []
        for axis, edges in enumerate(x.spec.edges, ndim - x.ndim):
            if axis in kept and edges[-1] == lead[axis][-1]:
                edges = lead[axis]
            elif axis in kept and len(edges) not in (2, len(lead[axis])):
                raise ShapeError(f"map_blocks: tensors of chunks {[x.spec.chunks for x in arrays]} do not pair up")
            paired = axis in kept and len(edges) == len(lead[axis])
            chunks.append(sizes_of(edges) if paired else (edges[-1],))
            follows.append(kept.index(axis) if paired else None)
        inputs.append(with_layout(x, tuple(chunks), x.spec.locales))
        dims.append(tuple(follows))
    return inputs, dims


@by_label(paired, one_line=False)
def map_overlap(
    f: Callable[..., Any], *tensors: Any, depth: Any, boundary: Any = None, trim: bool = True, **options: Any
) -> Tensor:
    """Like `map_blocks`, with each block extended by `depth` elements of its neighbours. Only those move.

    Parameters
    ----------
    f : callable
        With `trim`, it gives a result of the extended block's shape.
    *tensors
        They are broadcast to one shape. What is not an array is passed on as it is.
    depth : int, or a tuple or dict by axis
        For one axis it may be a pair ``(before, after)``.
    boundary : optional, or a tuple or dict by axis
        What lies beyond the array: a mode of `pad` such as ``"wrap"``, ``"edge"`` or ``"reflect"``, or a constant.
        With None or ``"none"``, blocks are not extended there.
    trim : bool
        Whether to trim the halo off the result. `drop_axis` and `new_axis` need it to be False.

    Examples
    --------
    >>> x = lg.arange(6, chunks=2)
    >>> lg.map_overlap(lambda block: lg.roll(block, 1), x, depth=1, boundary="wrap").compute()
    array([5, 0, 1, 2, 3, 4])
    """
    positions = [i for i, value in enumerate(tensors) if hasattr(value, "shape")]
    arrays = [node_of(tensors[i]) for i in positions]
    if not arrays or not all(x.spec.size for x in arrays):
        raise ArgumentError("map_overlap needs one or more tensors, none of them empty")
    shape = broadcast_axes("map_overlap", [x.shape for x in arrays])[0]
    arrays, _ = _on_one_grid([broadcast(x, shape) for x in arrays], len(shape), list(range(len(shape))))
    dropped = as_axes(options.get("drop_axis", ()), len(shape))
    if trim and (dropped or options.get("new_axis") is not None):
        raise ArgumentError("map_overlap: with drop_axis or new_axis, trim inside the function and pass trim=False")
    interiors = {}
    for axis, (reach, mode) in enumerate(
        zip(_by_axis(depth, len(shape), 0), _by_axis(boundary, len(shape), None), strict=True)
    ):
        before, after = reach if isinstance(reach, Iterable) else (reach, reach)
        if min(before, after) < 0:
            raise ArgumentError(f"map_overlap: depth {depth} is negative")
        if not before and not after:
            continue
        if axis in dropped:
            raise ArgumentError(f"map_overlap: axis {axis} is in drop_axis, so it is gathered; give it a depth of 0")
        chunks = list(pairwise(arrays[0].spec.edges[axis]))
        shift = 0 if mode in (None, "none") else before
        if mode not in (None, "none"):
            arrays = [_pad_axis(x, axis, (before, after), mode) for x in arrays]
        length = arrays[0].shape[axis]
        spans = tuple((max(a + shift - before, 0), min(b + shift + after, length)) for a, b in chunks)
        arrays = [apply(TakeSpans(axis, spans), x) for x in arrays]
        offsets = accumulate((b - a for a, b in spans), initial=0)
        interiors[axis] = tuple(
            (offset + a + shift - low, offset + b + shift - low)
            for offset, (a, b), (low, _) in zip(offsets, chunks, spans, strict=False)
        )
    extended = dict(zip(positions, map(Tensor, arrays), strict=True))
    result = map_blocks(f, *(extended.get(i, value) for i, value in enumerate(tensors)), **options)._node
    if trim and result.spec.edges != arrays[0].spec.edges:
        raise ShapeError("map_overlap: the function changes the shape of its blocks; if it trims them, pass trim=False")
    for axis, spans in interiors.items() if trim else ():
        result = apply(TakeSpans(axis, spans), result)
    return Tensor(result)


def _by_axis(value: Any, ndim: int, default: Any) -> list[Any]:
    if isinstance(value, dict):
        given = {as_axis(axis, ndim): item for axis, item in value.items()}
        return [given.get(axis, default) for axis in range(ndim)]
    if isinstance(value, tuple | list) and len(value) != ndim:
        raise ShapeError(f"map_overlap: {value} does not have one item for each of {ndim} axes")
    return list(value) if isinstance(value, tuple | list) else [value] * ndim


def _pad_axis(x: Node, axis: int, width: tuple[int, int], mode: Any) -> Node:
    widths = [width if i == axis else (0, 0) for i in range(x.ndim)]
    how = {"mode": mode} if isinstance(mode, str) else {"constant_values": mode}
    return node_of(pad(Tensor(x), widths, **how))
