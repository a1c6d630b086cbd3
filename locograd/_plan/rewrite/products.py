"""Chooses the blocks of a product whose own chunks would make a locale hold all of a large operand or result."""

from collections.abc import Collection, Mapping, Sequence
from math import prod

from locograd._base.chunks import Chunks, sizes_of
from locograd._graph import Node, apply
from locograd._ops.layout import with_layout
from locograd._ops.linalg.blocked import blocked_product
from locograd._ops.linalg.contract import Contract, Labels
from locograd._ops.movement.rechunking import chunk_bytes, coarsened, joined_sizes, refined_sizes, with_chunks
from locograd._ops.movement.shape import Transpose
from locograd._ops.storage import Read, ReadJoined
from locograd._plan.key import Machine

_BLOCKS_IN_BUDGET = 8  # for each thread: two operands, their product, the total, and what is being fetched or used
_MOST_BLOCKS = 16  # of a small result; with more, the products of chunks are many and thin
_SHORTEST_SHARED = 256  # shorter blocks are not worth a thread of their own


def stream_product(node: Node, op: Contract, machine: Machine) -> Node | None:
    """The product in other chunks, unless its own will do. Arrays that the user has pinned stay as they are."""
    (a, b), budget, labels = node.inputs, machine.budget, (op.left, op.right, op.output)
    lengths = dict(zip((*op.left, *op.right), (*a.shape, *b.shape), strict=True))
    own = {label: sizes_of(node.form.splits.get(label, (0, length))) for label, length in lengths.items()}
    batch = [label for label in op.output if label in op.left and label in op.right]

    def nbytes(axes: Labels, stacked: Mapping[int, int]) -> int:
        return prod(stacked.get(label, lengths[label]) for label in axes) * node.dtype.itemsize

    is_large = [nbytes(axes, {label: max(own[label]) for label in batch}) > budget // 2 for axes in labels]
    # A chunk is used again, or added to, for every chunk along a label that it lacks.
    waits = [large and not set(node.form.splits) <= set(axes) for large, axes in zip(is_large, labels, strict=True)]
    waits[2] &= chunk_bytes(node.spec) > budget // _BLOCKS_IN_BUDGET  # the terms of each chunk come together
    share = sum(value.spec.nbytes for value in (a, b, node)) // len(machine.names)
    if sum(is_large) < 2 or not any(waits) or a.spec.locales or b.spec.locales or not (a.ndim and b.ndim):
        return None
    if not all(is_large[:2]) and share <= budget // 2:
        return None
    # The label with the most chunks runs slowest. If it is summed, one panel of each operand waits at a time.
    slowest, *others = sorted(own, key=lambda label: -len(own[label]))
    panels = sum(nbytes(axes, {slowest: max(own[slowest])}) for axes in labels[:2])
    is_small = max(panels, node.spec.nbytes) <= budget // (4 * machine.threads)
    is_small &= prod(len(own[label]) for label in op.output) <= _MOST_BLOCKS
    if is_small and slowest not in op.output and all(len(own[label]) < len(own[slowest]) for label in others):
        return _from_stored_panels(node, op, slowest, own[slowest])

    limit = budget // (_BLOCKS_IN_BUDGET * machine.threads)
    smallest = min(labels, key=lambda axes: nbytes(axes, dict.fromkeys(batch, 1)))
    is_thin = nbytes(smallest, dict.fromkeys(batch, 1)) <= limit  # then it stays whole, and the others pass it once
    free = [label for label in lengths if label in batch or not is_thin or label not in smallest]
    sizes = {label: own[label] if label in (free if is_thin else batch) else (n,) for label, n in lengths.items()}
    longest = {label: max(sizes[label]) for label in lengths}
    for axes in labels:
        while prod(map(longest.__getitem__, axes)) * node.dtype.itemsize > limit // (2 if is_thin else 1):
            if not _shorten(longest, [label for label in axes if label in free], batch, 1):
                break
    wanted = 1 if is_thin else len(machine.names) * machine.threads
    while prod(-(-lengths[label] // longest[label]) for label in op.output) < wanted:
        if not _shorten(longest, op.output, (), _SHORTEST_SHARED):
            break
    sizes = {label: refined_sizes(sizes[label], longest[label]) for label in lengths}
    if not is_thin:
        sizes = _in_whole_chunks(op, own, longest, limit // node.dtype.itemsize, wanted) or sizes
        return blocked_product(op, coarsened(a, limit // 2), coarsened(b, limit // 2), sizes)
    operands = zip((a, b), labels, strict=False)
    return apply(op, *(with_layout(x, tuple(sizes[label] for label in axes), None) for x, axes in operands))


def _from_stored_panels(node: Node, op: Contract, summed: int, sizes: tuple[int, ...]) -> Node | None:
    """If both operands are stored, the task that multiplies two panels reads them, and no chunk waits for another."""
    operands = []
    for x, labels in zip(node.inputs, (op.left, op.right), strict=True):
        chunks = tuple(sizes if label == summed else (length,) for label, length in zip(labels, x.shape, strict=True))
        if summed not in labels or x.spec.chunks[labels.index(summed)] != sizes or not (panel := _read_as(x, chunks)):
            return None
        operands.append(panel)
    return apply(op, *operands)


def _read_as(x: Node, chunks: Chunks) -> Node | None:
    """`x` in `chunks` that are unions of its own, if it comes straight from storage."""
    if isinstance(x.op, Transpose):
        source = _read_as(x.inputs[0], tuple(chunks[x.op.axes.index(axis)] for axis in range(x.ndim)))
        return source and apply(x.op, source)
    if type(x.op) is not Read or x.payload is not None:
        return None
    return x if chunks == x.spec.chunks else apply(ReadJoined(with_chunks(x.spec, chunks), x.spec.edges), *x.inputs)


def _in_whole_chunks(
    op: Contract, own: Mapping[int, tuple[int, ...]], longest: Mapping[int, int], limit: int, wanted: int
) -> dict[int, tuple[int, ...]] | None:
    """Blocks of at most `limit` elements that are unions of its `own` chunks, if they can be nearly as square.

    Other blocks must be rechunked into the result, for which the locales wait for each other.
    """
    if any(max(own[label]) > longest[label] for label in own):
        return None
    sizes = {label: joined_sizes(own[label], longest[label] - longest[label] % max(own[label])) for label in own}

    def suits(sizes: Mapping[int, tuple[int, ...]]) -> bool:
        largest = max(prod(max(sizes[label]) for label in axes) for axes in (op.left, op.right, op.output))
        return largest <= limit and prod(len(sizes[label]) for label in op.output) >= wanted

    if not suits(sizes):
        return None
    for label in op.output:
        longer = sizes | {label: joined_sizes(own[label], 2 * max(sizes[label]))}
        sizes = longer if suits(longer) else sizes
    return sizes


def _shorten(longest: dict[int, int], labels: Sequence[int], first: Collection[int], least: int) -> bool:
    """Shortens the longest of `labels` a little, for square blocks are read least often. False if none can be."""
    label = max((x for x in labels if longest[x] > least), key=lambda x: (x in first, longest[x]), default=None)
    if label is not None:
        longest[label] = longest[label] * 15 // 16
    return label is not None
