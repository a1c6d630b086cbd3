"""Arithmetic on shapes, chunks (as in Dask, the lengths of the blocks along each axis) and regions of an array."""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, product
from math import prod
from typing import Any, TypeAlias, TypeVar

from locograd._base.dtypes import DType
from locograd._base.errors import AxisError, ShapeError

Shape: TypeAlias = tuple[int, ...]
Chunks: TypeAlias = tuple[tuple[int, ...], ...]
Edges: TypeAlias = tuple[int, ...]  # the chunk boundaries of an axis: 0, ..., its length; empty chunks leave no trace
Region: TypeAlias = tuple[tuple[int, int], ...]  # half-open bounds, one pair an axis
ChunkIndex: TypeAlias = tuple[int, ...]  # the position of a region in a grid of edges
_Item = TypeVar("_Item")


def as_shape(shape: int | Iterable[int]) -> Shape:
    lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    if any(length < 0 for length in lengths):
        raise ShapeError(f"shape {lengths} has a negative length")
    return lengths


def as_axis(axis: int, ndim: int) -> int:
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise AxisError(f"axis {axis} is out of bounds for a tensor of {ndim} dimensions")
    return axis % ndim


def as_axes(axes: int | Iterable[int] | None, ndim: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(ndim))
    result = tuple(as_axis(axis, ndim) for axis in (axes if isinstance(axes, Iterable) else (axes,)))
    if len(set(result)) < len(result):
        raise ShapeError(f"axes {result} name an axis twice")
    return result


def single_chunk(shape: Shape) -> Chunks:
    return tuple((length,) for length in shape)


def as_chunks(chunks: Any, shape: Shape, dtype: DType, previous: Chunks | None = None) -> Chunks:
    """Any form of `chunks` that Dask takes, as a tuple of lengths an axis. Axes left open keep `previous` chunks."""
    if chunks is None or not shape:
        return previous or single_chunk(shape)
    from dask.array.core import normalize_chunks  # slow to import, and most tensors are given no chunks

    if isinstance(chunks, dict):
        given = {as_axis(axis, len(shape)): value for axis, value in chunks.items()}
        chunks = tuple(given.get(axis) for axis in range(len(shape)))
    if previous and isinstance(chunks, tuple | list) and len(chunks) == len(shape):
        chunks = tuple(old if new is None else new for new, old in zip(chunks, previous, strict=True))
    try:
        normalized = normalize_chunks(chunks, shape, dtype=dtype, previous_chunks=previous)
        result = tuple(tuple(map(int, axis)) for axis in normalized)
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise ShapeError(f"chunks {chunks!r} do not fit shape {shape}: {error}") from None
    if tuple(map(sum, result)) != shape or any(min(axis, default=0) < 0 for axis in result):
        raise ShapeError(f"chunks {chunks!r} do not fit shape {shape}")
    return result


def edges_of(sizes: Sequence[int]) -> Edges:
    edges = (0, *accumulate(filter(None, sizes)))
    return edges if len(edges) > 1 else (0, 0)


def sizes_of(edges: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.sub, edges[1:], edges))


def even_sizes(length: int, parts: int) -> tuple[int, ...]:
    """`length` in at most `parts` non-empty parts that differ by one at most."""
    parts = max(1, min(parts, length))
    return tuple(length // parts + (part < length % parts) for part in range(parts))


def in_batches(sizes: Mapping[_Item, int], limit: int) -> Iterator[list[_Item]]:
    """The items in order, in batches whose sizes add up to at most `limit`. A larger item is a batch of its own."""
    batch: list[_Item] = []
    total = 0
    for item, size in sizes.items():
        if batch and total + size > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch


def whole(shape: Shape) -> Region:
    return tuple((0, length) for length in shape)


def region_shape(region: Region) -> Shape:
    return tuple(stop - start for start, stop in region)


def region_size(region: Region) -> int:
    return prod(region_shape(region))


def overlap(a: Region, b: Region) -> Region:
    return tuple((max(a0, b0), min(a1, b1)) for (a0, a1), (b0, b1) in zip(a, b, strict=True))


def region_slices(region: Region, within: Region | None = None) -> tuple[Any, ...]:
    """The index that takes `region` out of an array holding `within`. It never gives a scalar."""
    origins = [0] * len(region) if within is None else [start for start, _ in within]
    return (*(slice(a - origin, b - origin) for (a, b), origin in zip(region, origins, strict=True)), ...)


def chunk_count(edges: Sequence[Edges]) -> int:
    return prod(len(axis) - 1 for axis in edges)


def chunk_indices(edges: Sequence[Edges]) -> Iterator[ChunkIndex]:
    return product(*(range(len(axis) - 1) for axis in edges))


def chunk_slices(edges: Sequence[Edges]) -> Iterator[tuple[Any, ...]]:
    """`region_slices` of each chunk, in C order."""
    axes: list[Iterable[Any]] = [map(slice, axis, axis[1:]) for axis in edges]
    return product(*axes, [...])


def region_of(edges: Sequence[Edges], index: ChunkIndex) -> Region:
    return tuple((axis[i], axis[i + 1]) for axis, i in zip(edges, index, strict=True))


def chunks_touching(edges: Sequence[Edges], region: Region) -> Iterator[ChunkIndex]:
    """The index of each chunk that shares an element with `region`."""
    spans = (
        range(bisect_right(axis, start) - 1, bisect_left(axis, stop)) if start < stop else range(0)
        for axis, (start, stop) in zip(edges, region, strict=True)
    )
    return product(*spans)
