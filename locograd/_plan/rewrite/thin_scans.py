"""Rewrites a cumulative op over chunks that are thin along its axis, whose totals would be as large as they are."""

from math import prod

from locograd._base.chunks import even_sizes
from locograd._graph import Node, Spec
from locograd._ops.blocks import replace_at
from locograd._ops.layout import layout_like
from locograd._ops.movement.rechunking import shuffled, with_chunks
from locograd._ops.movement.shuffle import is_large
from locograd._ops.reductions.cumulative import GROUP_ROWS, Scan, scan
from locograd._ops.reductions.scan_rules import PackedScanRule, ScanRule
from locograd._plan.key import PlanKey

_GROUPED_CHUNK = 4 << 20  # bytes up to which joined chunks are not split along another axis


def is_thin_scan(node: Node) -> bool:
    return isinstance(node.op, Scan) and node.spec.splits(node.op.rule.axis)


def scan_in_groups(node: Node, key: PlanKey) -> Node:
    assert isinstance(node.op, Scan)

    def rechunk(x: Node, spec: Spec) -> Node:
        # The groups are read twice, and in another order than they are made: large ones wait on disk.
        waits = key.shuffles and is_large(spec, key.machine.budget * len(key.machine.names))
        return shuffled(x, spec, 0, None) if waits else layout_like(x, spec)

    grouped = _grouped(node.spec, node.op.rule)
    return rechunk(scan(node.op.rule, *(rechunk(x, grouped) for x in node.inputs)), node.spec)


def _grouped(x: Spec, rule: ScanRule) -> Spec:
    """Thin chunks joined along the scanned axis, and split along the others so that they grow no larger."""
    sizes = [0]
    for size in x.chunks[rule.axis]:
        if sizes[-1] >= GROUP_ROWS:
            sizes.append(0)
        sizes[-1] += size
    chunks = list(replace_at(x.chunks, rule.axis, tuple(sizes)))
    limit = max(_GROUPED_CHUNK // x.dtype.itemsize, prod(map(max, x.chunks)))
    for axis in range(x.ndim - isinstance(rule, PackedScanRule)):
        if axis != rule.axis:
            parts = -(-prod(map(max, chunks)) // limit)
            chunks[axis] = tuple(part for size in chunks[axis] for part in even_sizes(size, parts))
    return with_chunks(x, tuple(chunks))
