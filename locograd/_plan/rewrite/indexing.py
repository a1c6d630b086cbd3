"""Rewrites the sorts, gathers and scatters that would hold too much, or pair every chunk with every other."""

from dataclasses import replace
from math import prod

from locograd._base.chunks import Chunks, even_sizes, sizes_of
from locograd._graph import Node, apply
from locograd._ops.blocks import replace_at
from locograd._ops.indexing.gather import ScatterAdd, ScatterAddAlong, Take, TakeAlong
from locograd._ops.indexing.points import ScatterPoints, TakePoints
from locograd._ops.indexing.routing import gather_rows, scatter_rows
from locograd._ops.indexing.sample_sort import sample_sort
from locograd._ops.indexing.sorting import Argsort, Sorting
from locograd._ops.layout import layout_like, with_layout
from locograd._ops.math.elementwise import subtract
from locograd._ops.movement.rechunking import coarser, running_order
from locograd._ops.movement.shape import move_axes
from locograd._ops.movement.shuffle import is_large
from locograd._ops.movement.slicing import flip_axis
from locograd._plan.key import Machine, PlanKey

_GATHERS = (Take, TakeAlong, TakePoints)
_SCATTERS = (ScatterAdd, ScatterAddAlong, ScatterPoints)
_BYTES_PER_ELEMENT = 128  # of the budget: twice what sorting an element holds, with its position and their copies
_LARGEST_BATCH = 1 << 22  # elements
_LARGEST_GATHERED = 1 << 23  # elements; more are sorted sooner by several locales or threads
_FEW_CHUNKS = 4  # on one side of a gather, so that pairing them with all of the other side costs less than a shuffle


def is_all_to_all(node: Node, key: PlanKey) -> bool:
    """Whether `node` is such an op. A training step is rewritten only for the sake of memory."""
    op, budget = node.op, key.machine.budget
    if isinstance(op, Sorting) and (x := node.inputs[0].spec).splits(op.axis):
        return is_large(x, budget) or is_large(node.spec, budget) or (x.size > _LARGEST_GATHERED and not key.repeated)
    if not (node.form.splits and isinstance(op, _GATHERS + _SCATTERS)):
        return False
    splits, signature = node.form.splits, node.form.signature
    reduced = prod(len(edges) - 1 for label, edges in splits.items() if label not in signature.output)
    spread = prod(len(edges) - 1 for label, edges in splits.items() if label not in signature.inputs[0])
    # As recorded, each of so many chunks of the table meets each of so many of the indices.
    tables, indices, values = (reduced, spread, node) if isinstance(op, _GATHERS) else (spread, reduced, node.inputs[0])
    is_few = min(tables, max(indices, values.spec.size // _batch(key.machine))) <= _FEW_CHUNKS
    if tables == 1 or (indices == 1 and is_few):
        return False
    if key.repeated:
        return is_large(values.spec, budget * len(key.machine.names))
    return is_large(values.spec, budget) or not is_few


def stream_indexing(node: Node, machine: Machine) -> Node:
    """The value of a `node` that `is_all_to_all`, in any chunks."""
    if isinstance(node.op, Sorting):
        return _sort(node.op, node.inputs[0], _batch(machine))
    return (_gather if isinstance(node.op, _GATHERS) else _scatter)(node, _batch(machine))


def _batch(machine: Machine) -> int:
    """The elements that a thread handles at a time."""
    return min(max(machine.budget // (_BYTES_PER_ELEMENT * machine.threads), 1), _LARGEST_BATCH)


def _sort(op: Sorting, x: Node, batch: int) -> Node:
    if x.shape[op.axis] <= batch:
        return apply(op, with_layout(x, _whole_lines(x.spec.chunks, op.axis, batch), x.spec.locales))
    last, indices = x.ndim - 1, isinstance(op, Argsort)
    x = move_axes(_joined(x, x.ndim, batch), [op.axis], [last])
    if op.descending:  # flipped twice, equal values keep their order
        result = flip_axis(sample_sort(flip_axis(x, last), batch, indices=indices), last)
        result = subtract(x.shape[last] - 1, result) if indices else result
    else:
        result = sample_sort(x, batch, indices=indices)
    return move_axes(result, [last], [op.axis])


def _whole_lines(chunks: Chunks, axis: int, batch: int) -> Chunks:
    """`chunks` with `axis` in one, and the others split until a chunk has about `batch` elements."""
    result = list(replace_at(chunks, axis, (sum(chunks[axis]),)))
    for other in range(len(chunks)):
        if other != axis:
            longest = max(1, max(result[other]) * batch // prod(map(max, result)))
            result[other] = tuple(part for size in result[other] for part in even_sizes(size, -(-size // longest)))
    return tuple(result)


def _gather(node: Node, batch: int) -> Node:
    op, (table, *indices) = node.op, node.inputs
    if table.spec.size <= batch:
        whole = with_layout(table, tuple((length,) for length in table.shape), None)
        return apply(op, whole, *(_as_in(node, i) for i in range(1, len(node.inputs))))
    axis, along = op.axis if isinstance(op, Take) else 0, op.axis if isinstance(op, TakeAlong) else None
    table = _joined(move_axes(table, [axis], [0]), len(indices) if along is None else table.ndim, batch)
    points = _joined(_as_in(node, 1), indices[0].ndim, batch * indices[0].spec.size // node.spec.size).spec
    rows = gather_rows(table, [with_layout(index, points.chunks, None) for index in indices], along, batch)
    return move_axes(rows, range(points.ndim), range(axis, axis + points.ndim))


def _scatter(node: Node, batch: int) -> Node:
    op, values, indices = node.op, _as_in(node, 0), node.inputs[1:]
    assert isinstance(op, _SCATTERS)
    if node.spec.size <= batch:
        if isinstance(op, ScatterPoints):
            return apply(replace(op, chunks=tuple((sum(sizes),) for sizes in op.chunks)), *node.inputs)
        return apply(replace(op, chunks=(sum(op.chunks),)), *node.inputs)
    axis, ndim = op.axis if isinstance(op, ScatterAdd) else 0, indices[0].ndim
    along = op.axis if isinstance(op, ScatterAddAlong) else None
    values = _joined(move_axes(values, range(axis, axis + ndim), range(ndim)), ndim, batch)
    table = _joined(move_axes(node, [axis], [0]), len(indices) if along is None else node.ndim, batch)
    combine = op.combine if isinstance(op, ScatterPoints) else "add"
    return move_axes(scatter_rows(table.spec, values, indices, along, batch, combine), [0], [axis])


def _joined(x: Node, leading: int, batch: int) -> Node:
    """`x` with small chunks joined along its `leading` axes. Along the others, table and values are chunked alike."""
    order = [axis for axis in running_order(x.spec) if axis < leading]
    return layout_like(x, coarser(x.spec, batch * x.dtype.itemsize, order))


def _as_in(node: Node, position: int) -> Node:
    """An input of `node`, in the chunks in which `node` reads it."""
    x, labels = node.inputs[position], node.form.signature.inputs[position]
    splits = node.form.splits
    chunks = (sizes_of(splits.get(label, (0, length))) for label, length in zip(labels, x.shape, strict=True))
    return with_layout(x, tuple(chunks), x.spec.locales)
