"""The product of two arrays that are both too large to hold, from blocks that wait on disk."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from locograd._backends.namespace import HOST, Array, Namespace
from locograd._base.chunks import Edges, chunk_count, edges_of, region_of, region_shape, region_size, sizes_of
from locograd._graph import Node, Place, Signature, Spec, apply
from locograd._ops.linalg.contract import Contract
from locograd._ops.movement.rechunking import JoinBlocks, send_blocks
from locograd._ops.movement.shuffle import Inbox, ShuffleOp, chunk_at
from locograd._ops.summation import total_dtype


@dataclass(frozen=True)
class BlockedProduct(ShuffleOp):
    """Adds up each chunk from one pair of blocks at a time. A block is stored once, and read by all who need it."""

    contract: Contract
    operands: tuple[Spec, Spec]
    blocks: tuple[tuple[int, Edges], ...]  # of each label
    spec: Spec
    reads_storage = True

    def signature(self, *inputs: Spec) -> Signature:
        return Signature.for_spec(self.spec, *self._labels(self.spec, 0, inputs))

    def forward(self, xp: Namespace, place: Place, *inputs: Any) -> Array:
        op, edges, rows = self.contract, dict(self.blocks), xp.fetch(dict(enumerate(inputs[:2])))
        summed = [label for label in op.left if label not in op.output]
        along = [edges[label] for label in summed]

        def blocks(operand: int, labels: tuple[int, ...]) -> Iterator[Array]:
            join = JoinBlocks(self.operands[operand].edges, self.spec.dtype)
            # One for all blocks: the pool may be too small for these, and fresh pages cost as much as filling them.
            buffer = HOST.empty((prod(max(sizes_of(edges[label])) for label in labels),), self.spec.dtype)
            for index in product(*(range(len(axis) - 1) for axis in along)):
                spans = dict(zip((*op.output, *summed), (*place.output, *region_of(along, index)), strict=True))
                chunk = chunk_at([edges[label] for label in labels], tuple(spans[label] for label in labels))
                inbox = Inbox(inputs[-1], self.reads[operand], chunk.number, int(rows[operand][chunk.number]))
                block = buffer[: region_size(chunk.region)].reshape(region_shape(chunk.region))
                yield xp.asarray(join.fill(block, chunk, inbox))

        total = xp.zeros(place.shape, total_dtype(self.spec.dtype, chunk_count(along)))
        left, right = blocks(0, op.left), blocks(1, op.right)
        for _ in range(chunk_count(along)):
            total += op.forward(xp, next(left), next(right))
        return total.astype(self.spec.dtype, copy=False)


def blocked_product(op: Contract, a: Node, b: Node, sizes: Mapping[int, tuple[int, ...]]) -> Node:
    """``op(a, b)``, in blocks of these `sizes` along each label."""
    edges, chunks = {label: edges_of(sizes[label]) for label in sizes}, tuple(sizes[label] for label in op.output)
    operands = (a, op.left), (b, op.right)
    sent = (send_blocks(x, tuple(edges[label] for label in labels), reread=True) for x, labels in operands)
    spec = Spec.of(tuple(map(sum, chunks)), a.dtype, chunks)
    return apply(BlockedProduct(op, (a.spec, b.spec), tuple(edges.items()), spec, inboxes=2), *sent)
