"""Brings tensors to the client a few slabs at a time, in the order of a row-major file."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, as_chunks, chunk_indices, edges_of, region_of, region_slices, whole
from locograd._base.progress import advance_progress
from locograd._graph import Node
from locograd._io.common.source import slab_shape
from locograd._tensor.evaluation import evaluate
from locograd._tensor.tensor import Tensor

_BYTES_AT_ONCE = 64 << 20


def slabs(nodes: Mapping[str, Node]) -> Iterator[tuple[str, Region, Array]]:
    """Each tensor gives at least one. Small tensors share a run."""
    waiting: list[tuple[str, Region, Node]] = []
    size = 0
    for piece in _pieces(nodes):
        waiting.append(piece)
        if (size := size + piece[2].spec.nbytes) >= _BYTES_AT_ONCE:
            yield from _compute_slabs(waiting)
            advance_progress("value", sum(node.spec.size for _, _, node in waiting))
            waiting, size = [], 0
    yield from _compute_slabs(waiting)


def _pieces(nodes: Mapping[str, Node]) -> Iterator[tuple[str, Region, Node]]:
    for name, node in nodes.items():
        if prod(slab := slab_shape(node.shape, node.dtype)) >= node.spec.size:
            yield name, whole(node.shape), node
            continue
        edges = tuple(map(edges_of, as_chunks(slab, node.shape, node.dtype)))
        for region in (region_of(edges, cell) for cell in chunk_indices(edges)):
            yield name, region, Tensor(node)[region_slices(region)]._node


def _compute_slabs(pieces: list[tuple[str, Region, Node]]) -> Iterator[tuple[str, Region, Array]]:
    values = evaluate([node for _, _, node in pieces])[0]
    return ((name, region, value) for (name, region, _), value in zip(pieces, values, strict=True))


def little_endian(values: Array) -> Any:
    size = values.dtype.itemsize
    return np.ascontiguousarray(values.view(f"=u{size}"), f"<u{size}").reshape(-1).view(np.uint8).data
