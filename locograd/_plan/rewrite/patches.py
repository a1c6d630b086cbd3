"""Plans the patches of a chunked grid: a slab at a time if slabs are small, and otherwise by a shuffle."""

from dataclasses import replace
from itertools import pairwise

from locograd._base.chunks import Chunks, edges_of
from locograd._graph import Node, apply
from locograd._ops.layout import with_layout
from locograd._ops.movement.patches.ops import ExtractPatches, MergePatches, Slabs
from locograd._ops.movement.patches.shuffles import extracted, merged
from locograd._ops.movement.rechunking import chunk_bytes, with_chunks
from locograd._ops.movement.shuffle import is_large
from locograd._plan.key import PlanKey

_SLABS_IN_BUDGET = 8


def stream_patches(node: Node, op: ExtractPatches | MergePatches, key: PlanKey) -> Node | None:
    """An equivalent that needs less memory at a time, if there is one."""
    (x,), layout, budget = node.inputs, op.layout, key.machine.budget
    may_shuffle = key.shuffles and is_large(x.spec, budget)
    if isinstance(op, MergePatches):
        window, slabs = Slabs(0, layout=layout), _in_slabs(op.chunks, layout.leading)
        reaches = (window.reach(*span, layout.total) for span in pairwise(edges_of(slabs[layout.leading])))
        rows = max(stop - start for start, stop in reaches)
        if may_shuffle and rows * (x.spec.nbytes // layout.total) > budget // _SLABS_IN_BUDGET:
            return merged(op, x, node.spec)
        return None if slabs == op.chunks else apply(replace(op, chunks=slabs), x)
    # The chunks of a grid do not run in the order of its blocks, unless only one axis is chunked.
    slabs = _in_slabs(x.spec.chunks, layout.split(range(x.ndim))[0][layout.leading])
    if not may_shuffle or slabs == x.spec.chunks:
        return None
    if chunk_bytes(with_chunks(x.spec, slabs)) > budget // _SLABS_IN_BUDGET:
        return extracted(op, x, node.spec)
    return apply(op, with_layout(x, slabs, x.spec.locales))


def _in_slabs(chunks: Chunks, leading: int) -> Chunks:
    return tuple(sizes if axis == leading else (sum(sizes),) for axis, sizes in enumerate(chunks))
