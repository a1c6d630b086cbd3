"""Streams tensors to the client in slabs: blocks that are contiguous in a row-major file, in that file's order."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base import chunks
from locograd._base.chunks import Region
from locograd._base.progress import advance_progress
from locograd._graph import Node
from locograd._io.common.source import slab_shape
from locograd._tensor.evaluation import evaluate
from locograd._tensor.tensor import Tensor

_BYTES_AT_ONCE = 64 << 20


def slabs(nodes: Mapping[str, Node]) -> Iterator[tuple[str, Region, Array]]:
    """The name, region and values of each slab. A tensor has at least one, and small ones are computed together."""
    sizes = {(name, region, part): part.spec.nbytes for name, node in nodes.items() for region, part in _split(node)}
    for batch in chunks.in_batches(sizes, _BYTES_AT_ONCE):
        values = evaluate([part for _, _, part in batch])[0]
        yield from ((name, region, value) for (name, region, _), value in zip(batch, values, strict=True))
        advance_progress("value", sum(value.size for value in values))
        del values  # before the next batch is fetched


def _split(node: Node) -> list[tuple[Region, Node]]:
    if prod(slab := slab_shape(node.shape, node.dtype)) >= node.spec.size:
        return [(chunks.whole(node.shape), node)]
    edges = tuple(map(chunks.edges_of, chunks.as_chunks(slab, node.shape, node.dtype)))
    regions = (chunks.region_of(edges, index) for index in chunks.chunk_indices(edges))
    return [(region, Tensor(node)[chunks.region_slices(region)]._node) for region in regions]


def little_endian(values: Array) -> Any:
    if values.dtype.kind == "c":  # each part has its own byte order
        values = np.ascontiguousarray(values).view(values.real.dtype)
    size = values.dtype.itemsize
    return np.ascontiguousarray(values.view(f"=u{size}"), f"<u{size}").reshape(-1).view(np.uint8).data
