"""Rewrites all-to-all work on large arrays as shuffles, so that it streams through memory. Small graphs skip this."""

from collections.abc import Sequence
from functools import cache
from itertools import count
from math import prod

from locograd._autodiff.deferred import expand_bundles
from locograd._base.chunks import sizes_of
from locograd._graph import Node, Spec, Window, apply
from locograd._ops.layout import Rechunk, layout_like
from locograd._ops.linalg.contract import Contract
from locograd._ops.movement.patches.ops import ExtractPatches, MergePatches
from locograd._ops.movement.rechunking import (
    chunk_bytes,
    coarser,
    rechunked_in_steps,
    reshaped,
    running_order,
    shuffled,
    with_chunks,
)
from locograd._ops.movement.shape import ReshapeToSlabs, reshape_gathering
from locograd._ops.movement.shuffle import Send, ShuffleOp, is_large
from locograd._plan.grid import as_proportions
from locograd._plan.key import Machine, PlanKey
from locograd._plan.rewrite.indexing import is_all_to_all, stream_indexing
from locograd._plan.rewrite.patches import stream_patches
from locograd._plan.rewrite.products import stream_product
from locograd._plan.rewrite.thin_scans import is_thin_scan, scan_in_groups

_CHUNKS_IN_BUDGET = 16  # as many as the results of tasks
_LARGEST_EXPORTED_WHOLE = 128 << 20  # bytes that one task of a Dask array may take


def is_streamed(node: Node, machine: Machine) -> bool:
    return node.spec.is_chunked and is_large(node.spec, machine.budget)


def may_stream(node: Node, key: PlanKey) -> bool:
    """Whether the passes here could change `node`. If that holds of none, they are skipped."""
    if is_thin_scan(node) or isinstance(node.op, ReshapeToSlabs | MergePatches) or is_all_to_all(node, key):
        return True
    if not key.shuffles:  # nor is its budget a real one
        return node.spec.is_chunked and node.spec.nbytes > _LARGEST_EXPORTED_WHOLE
    return any(is_streamed(value, key.machine) for value in (node, *node.inputs))


def stream_node(node: Node, key: PlanKey) -> Node:
    """`node`, or an equivalent that needs less memory at a time."""
    op, machine, result = node.op, key.machine, None
    if not may_stream(node, key):
        return node
    if isinstance(op, Rechunk) and isinstance(node.inputs[0].op, Rechunk):
        result = node.inputs[0].inputs[0]
    elif is_thin_scan(node):
        result = scan_in_groups(node, key)
    elif isinstance(op, ReshapeToSlabs):
        result = reshape_gathering(node.inputs[0], node.shape, prod(map(max, node.spec.chunks)))
        if key.shuffles and is_streamed(node, machine) and chunk_bytes(result.spec) > _chunk_limit(machine):
            result = reshaped(node.inputs[0], node.spec, _chunk_limit(machine))
    elif isinstance(op, ExtractPatches | MergePatches):
        result = stream_patches(node, op, key)
    elif isinstance(op, Contract) and key.shuffles:
        result = stream_product(node, op, machine)
    elif is_all_to_all(node, key):
        result = stream_indexing(node, key)
    return node if result is None else layout_like(result, node.spec)


def _chunk_limit(machine: Machine) -> int:
    """The bytes up to which chunks are joined for a shuffle. Each thread holds a few."""
    return machine.budget // max(_CHUNKS_IN_BUDGET, 8 * machine.threads)


def add_shuffles(outputs: Sequence[Node], key: PlanKey) -> list[Node]:
    """Shuffles each input that an op needs in other chunks, if too much of it would otherwise wait in memory."""
    generated: set[Node] = set()  # computed from nothing large, in whatever part of an unchunked axis is asked for
    machine, shuffle, in_steps = key.machine, cache(shuffled), cache(rechunked_in_steps)

    def input_of(node: Node, position: int, x: Node) -> Node:
        if not is_streamed(x, machine) or not is_large(x.spec, machine.budget * len(machine.names)):
            return x
        wanted, orders = _as_needed(node, position)
        changed = [axis for axis in range(x.ndim) if wanted.edges[axis] != x.spec.edges[axis]]
        if x in generated and not any(map(x.spec.splits, changed)):
            return x
        lengths = [sorted([max(x.spec.chunks[axis]), max(wanted.chunks[axis])]) for axis in changed]
        if all(longer <= 2 * shorter for shorter, longer in lengths):  # only neighbours meet, as with halos
            return x
        held = coarser(x.spec, machine.budget // _CHUNKS_IN_BUDGET)  # the results of a task are held as one
        waiting = max(_waiting_bytes(held, wanted, order) for order in orders)
        if waiting <= max(machine.budget // 4, 2 * chunk_bytes(x.spec) + 2 * chunk_bytes(wanted)):
            return x
        if not key.shuffles:
            return in_steps(x, wanted) if x.spec.nbytes > _LARGEST_EXPORTED_WHOLE else x
        return shuffle(x, wanted, _chunk_limit(machine), orders[0] if orders[0] == orders[1] else None)

    def rebuild(node: Node, inputs: tuple[Node, ...]) -> Node:
        inputs = tuple(input_of(node, position, x) for position, x in enumerate(inputs))
        new, op = Node(node.form, inputs, False, node.origin, node.payload), node.op
        is_stored = node.payload is not None or op.reads_storage or op.fixed_chunks or node.form.is_partial
        if not is_stored and all(x in generated or not is_large(x.spec, machine.budget) for x in inputs):
            generated.add(new)
        return new

    return expand_bundles(outputs, rebuild)


def _as_needed(node: Node, position: int) -> tuple[Spec, list[tuple[int, ...]]]:
    """An input in the chunks that `node` takes, and the order in which its axes run, with ties broken both ways."""
    form, spec = node.form, node.inputs[position].spec
    chunks = []
    for length, own, axis in zip(spec.shape, spec.edges, form.signature.inputs[position], strict=True):
        if isinstance(axis, Window):
            chunks.append(sizes_of(own))
        elif axis is not None and axis in form.splits:
            chunks.append(sizes_of([edge * length // form.lengths[axis] for edge in form.splits[axis]]))
        else:
            chunks.append((length,))
    wanted = with_chunks(spec, tuple(chunks))
    ranks = {axis: (-len(edges), as_proportions(edges)) for axis, edges in enumerate(wanted.edges)}
    split = [axis for axis in running_order(wanted) if wanted.splits(axis)]
    whole = [axis for axis in range(spec.ndim) if axis not in split]
    return wanted, [(*sorted(axes, key=ranks.__getitem__), *whole) for axes in (split, split[::-1])]


def _waiting_bytes(source: Spec, target: Spec, order: Sequence[int]) -> int:
    """How much of `source` is in memory at once while the chunks of `target` are made, its axes running in `order`.

    Where two targets along an axis share a source, that waits while all faster axes run from end to end.
    """
    lengths, is_shared = [], False
    for axis in order:
        lengths.append(source.shape[axis] if is_shared else max(*source.chunks[axis], *target.chunks[axis]))
        is_shared |= not set(target.edges[axis]) <= set(source.edges[axis])
    return prod(lengths) * source.dtype.itemsize


def bind_shuffles(outputs: Sequence[Node], shuffles: Node) -> list[Node]:
    """Numbers the shuffles, and gives their ops the runtime's handle on the fragments."""
    numbers = count()

    def rebuild(node: Node, inputs: tuple[Node, ...]) -> Node:
        if not isinstance(node.op, ShuffleOp):
            return Node(node.form, inputs, False, node.origin, node.payload)
        reads = tuple(x.op.shuffle for x in inputs[: node.op.inboxes] if isinstance(x.op, Send))
        return apply(node.op.bound(next(numbers), reads), *inputs, shuffles)

    return expand_bundles(outputs, rebuild)
