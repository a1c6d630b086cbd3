"""Brings tensors to the client a few slabs at a time, in the order of a row-major file."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from locograd._backend import Array
from locograd._chunks import Region, as_chunks, cells, edges_of, index_of, region_of, whole
from locograd._evaluation import evaluate
from locograd._graph import Node
from locograd._io.source import slab_shape
from locograd._progress import advance
from locograd._tensor import Tensor

_BYTES_AT_ONCE = 64 << 20


def slabs(nodes: Mapping[str, Node]) -> Iterator[tuple[str, Region, Array]]:
    """Each tensor gives at least one. Small tensors share a run."""
    waiting: list[tuple[str, Region, Node]] = []
    size = 0
    for piece in _pieces(nodes):
        waiting.append(piece)
        if (size := size + piece[2].spec.nbytes) >= _BYTES_AT_ONCE:
            yield from _computed(waiting)
            advance("value", sum(node.spec.size for _, _, node in waiting))
            waiting, size = [], 0
    yield from _computed(waiting)


def _pieces(nodes: Mapping[str, Node]) -> Iterator[tuple[str, Region, Node]]:
    for name, node in nodes.items():
        if prod(slab := slab_shape(node.shape, node.dtype)) >= node.spec.size:
            yield name, whole(node.shape), node
            continue
        edges = tuple(map(edges_of, as_chunks(slab, node.shape, node.dtype)))
        for region in (region_of(edges, cell) for cell in cells(edges)):
            yield name, region, Tensor(node)[index_of(region)]._node


def _computed(pieces: list[tuple[str, Region, Node]]) -> Iterator[tuple[str, Region, Array]]:
    values = evaluate([node for _, _, node in pieces])[0]
    return ((name, region, value) for (name, region, _), value in zip(pieces, values, strict=True))


def little_endian(values: Array) -> Any:
    size = values.dtype.itemsize
    return np.ascontiguousarray(values.view(f"=u{size}"), f"<u{size}").reshape(-1).view(np.uint8).data
