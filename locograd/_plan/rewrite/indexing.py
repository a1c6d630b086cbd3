"""Rewrites the sorts, gathers and scatters that would hold too much, or pair every chunk with every other."""

from dataclasses import replace
from math import prod

from locograd._base.chunks import Chunks, Edges, sizes_of
from locograd._graph import Axis, Node, apply
from locograd._ops.blocks import replace_at
from locograd._ops.indexing.gather import ScatterAdd, ScatterAddAlong, Take, TakeAlong
from locograd._ops.indexing.points import ScatterPoints, TakePoints
from locograd._ops.indexing.routing import gather_rows, scatter_rows
from locograd._ops.indexing.sample_sort import sample_sort
from locograd._ops.indexing.sorting import Argsort, Sorting
from locograd._ops.layout import layout_like, unchunk_axis, with_layout
from locograd._ops.math.elementwise import subtract
from locograd._ops.movement.rechunking import coarser, refined_sizes, running_order
from locograd._ops.movement.shape import move_axes
from locograd._ops.movement.shuffle import is_large
from locograd._ops.movement.slicing import flip_axis
from locograd._plan.key import PlanKey

_GATHERS = (Take, TakeAlong, TakePoints)
_SCATTERS = (ScatterAdd, ScatterAddAlong, ScatterPoints)
_BYTES_PER_ELEMENT = 128  # of the budget: twice what sorting an element holds, with its position and their copies
_LARGEST_BATCH = 1 << 22  # elements
_LARGEST_GATHERED = 1 << 23  # elements; more are sorted sooner by several locales or threads
_FEW_CHUNKS = 4  # on one side of a gather, so that pairing them with all of the other side costs less than a shuffle
_MANY_CHUNKS = 16  # on each side, so that pairing them costs more than leaving the table where it is saves


def is_all_to_all(node: Node, key: PlanKey) -> bool:
    """Whether `node` is such an op. Work on resident state is left alone if it can be: a shuffle is not resident."""
    op, budget, locales = node.op, key.machine.budget, len(key.machine.names)
    if isinstance(op, Sorting) and key.shuffles and (x := node.inputs[0].spec).splits(op.axis):
        return is_large(x, budget) or is_large(node.spec, budget) or (x.size > _LARGEST_GATHERED and not key.repeated)
    if not (node.form.splits and isinstance(op, _GATHERS + _SCATTERS)):
        return False
    if _follows_gathered_sort(node):
        return True
    splits, signature = node.form.splits, node.form.signature
    reduced = prod(len(edges) - 1 for label, edges in splits.items() if label not in signature.output)
    spread = prod(len(edges) - 1 for label, edges in splits.items() if label not in signature.inputs[0])
    # As recorded, each of so many chunks of the table meets each of so many of the indices.
    tables, indices = (reduced, spread) if isinstance(op, _GATHERS) else (spread, reduced)
    table, values = (node.inputs[0].spec, node.spec) if isinstance(op, _GATHERS) else (node.spec, node.inputs[0].spec)
    fewer = min(tables, max(indices, values.size // _batch(key)))
    if tables == 1 or (indices == 1 and fewer <= _FEW_CHUNKS):
        return False
    if not key.shuffles:
        return fewer > _FEW_CHUNKS and table.size <= _batch(key)
    if key.repeated or (key.collectives and fewer <= locales):
        is_dense = min(tables, indices) > max(_MANY_CHUNKS, locales) and values.size >= table.size
        return is_dense or is_large(values, budget * locales)
    return is_large(values, budget) or fewer > _FEW_CHUNKS


def stream_indexing(node: Node, key: PlanKey) -> Node:
    """The value of a `node` that `is_all_to_all`, in any chunks."""
    if isinstance(node.op, Sorting):
        return _sort(node.op, node.inputs[0], _batch(key))
    if isinstance(op := node.op, TakeAlong | ScatterAddAlong) and _follows_gathered_sort(node):
        op = replace(op, chunks=(sum(op.chunks),)) if isinstance(op, ScatterAddAlong) else op
        return apply(op, *(unchunk_axis(x, op.axis) for x in node.inputs))
    return (_gather if isinstance(node.op, _GATHERS) else _scatter)(node, _batch(key))


def _follows_gathered_sort(node: Node) -> bool:
    """Whether it is a derivative of a sort that gathers its axis, which shows that the axis fits in one chunk."""
    if not isinstance(node.op, TakeAlong | ScatterAddAlong):
        return False
    (values, order), axis = node.inputs, node.op.axis
    is_order = isinstance(order.op, Argsort) and order.op.axis == axis
    return is_order and order.spec.splits(axis) and order.shape == values.shape == node.shape


def _batch(key: PlanKey) -> int:
    """The elements that a thread handles at a time."""
    if not key.shuffles:  # nor is its budget a real one
        return _LARGEST_BATCH
    return min(max(key.machine.budget // (_BYTES_PER_ELEMENT * key.machine.threads), 1), _LARGEST_BATCH)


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
            result[other] = refined_sizes(result[other], longest)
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
            return apply(replace(op, chunks=tuple((sum(sizes),) for sizes in op.chunks)), *_terms_joined(node))
        return apply(replace(op, chunks=(sum(op.chunks),)), *_terms_joined(node))
    axis, ndim = op.axis if isinstance(op, ScatterAdd) else 0, indices[0].ndim
    along = op.axis if isinstance(op, ScatterAddAlong) else None
    values = _joined(move_axes(values, range(axis, axis + ndim), range(ndim)), ndim, batch)
    table = _joined(move_axes(node, [axis], [0]), len(indices) if along is None else node.ndim, batch)
    combine = op.combine if isinstance(op, ScatterPoints) else "add"
    return move_axes(scatter_rows(table.spec, values, indices, along, batch, combine), [0], [axis])


def _terms_joined(node: Node) -> list[Node]:
    """A scatter's inputs in chunks about as large as its table, since each of them gives a whole table to add up."""
    signature, values = node.form.signature, _as_in(node, 0).spec
    summed = [axis for axis in running_order(values) if signature.inputs[0][axis] not in signature.output]
    sizes = dict(zip(signature.inputs[0], coarser(values, node.spec.nbytes, summed).chunks, strict=True))
    inputs = zip(node.inputs, signature.inputs, strict=True)
    return [with_layout(x, tuple(sizes[label] for label in labels), x.spec.locales) for x, labels in inputs]


def _joined(x: Node, leading: int, batch: int) -> Node:
    """`x` with small chunks joined along its `leading` axes. Along the others, table and values are chunked alike."""
    order = [axis for axis in running_order(x.spec) if axis < leading]
    return layout_like(x, coarser(x.spec, batch * x.dtype.itemsize, order))


def _as_in(node: Node, position: int) -> Node:
    """An input of `node`, in the chunks in which `node` reads it."""
    x, labels = node.inputs[position], node.form.signature.inputs[position]
    splits: dict[Axis, Edges] = dict(node.form.splits.items())
    chunks = (sizes_of(splits.get(label, (0, length))) for label, length in zip(labels, x.shape, strict=True))
    return with_layout(x, tuple(chunks), x.spec.locales)
