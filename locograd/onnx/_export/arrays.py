"""Export rules for array ops: movement, indexing, reductions and products."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from locograd._backends.namespace import HOST
from locograd._base.dtypes import BOOL, INT64
from locograd._graph import Node, Op, apply
from locograd._ops import check, layout
from locograd._ops.indexing import gather, points, selection, sorting
from locograd._ops.linalg.contract import Contract
from locograd._ops.math.elementwise import add, call, cast, multiply, subtract, where
from locograd._ops.movement import halos, shape, slicing
from locograd._ops.movement.overwrite import Overwrite
from locograd._ops.movement.shape import along_axis, broadcast, move_axes, reshape, transpose
from locograd._ops.reductions import cumulative, reduce
from locograd._ops.sources import Constant, Iota, iota, literal
from locograd._ops.summation import empty_total
from locograd.onnx._export.builder import GraphBuilder, Inexpressible, rule

_FAR = np.iinfo(INT64).max
_REDUCTIONS = {
    "argmax": "ArgMax",
    "argmin": "ArgMin",
    "add": "ReduceSum",
    "multiply": "ReduceProd",
    "maximum": "ReduceMax",
    "minimum": "ReduceMin",
    "logical_and": "ReduceMin",
    "logical_or": "ReduceMax",
}


@rule(layout.Same, layout.Rechunk, check.Require)
def _same(graph: GraphBuilder, op: Op, out: Node, x: Node, *others: Node) -> Node:
    return x


@rule(Constant)
def _constant(graph: GraphBuilder, op: Constant, out: Node) -> str:
    return graph.constant(op.forward(HOST), None)


@rule(Iota)
def _iota(graph: GraphBuilder, op: Iota, out: Node) -> str:
    return graph.add("Range", *map(graph.constant, (0, op.length, 1)))


# Rearranging


@rule(shape.Reshape)
def _reshape(graph: GraphBuilder, op: Op, out: Node, x: Node) -> str:
    return graph.add("Reshape", x, graph.constant(out.shape), allowzero=int(not out.spec.size))


@rule(shape.Transpose)
def _transpose(graph: GraphBuilder, op: shape.Transpose, out: Node, x: Node) -> str:
    return graph.add("Transpose", x, perm=op.axes)


@rule(shape.Broadcast)
def _broadcast(graph: GraphBuilder, op: Op, out: Node, x: Node) -> str:
    return graph.add("Expand", x, graph.constant(out.shape))


@rule(slicing.Concatenate)
def _concatenate(graph: GraphBuilder, op: slicing.Concatenate, out: Node, *parts: Node) -> str:
    return graph.add("Concat", *parts, axis=op.axis)


def _start(own: int | None, given: Sequence[Node]) -> int:
    return int(given[0].payload) if own is None else own


@rule(slicing.Slice)
def _slice(graph: GraphBuilder, op: slicing.Slice, out: Node, x: Node, *given: Node) -> str:
    start = _start(op.start, given)
    stop = start + op.length * op.step
    stop = -_FAR if stop < 0 else _FAR if stop >= x.shape[op.axis] else stop
    return graph.add("Slice", x, *(graph.constant([number]) for number in (start, stop, op.axis, op.step)))


def _spread_along(part: Node, axis: int, start: int, step: int, count: int, length: int) -> tuple[Node, Node]:
    """`part` spread along an axis of `length`, and where on that axis it belongs."""
    offsets = subtract(iota(length), start)
    sources = call("floor_divide", offsets, step)
    clipped = call("maximum", call("minimum", sources, count - 1), 0)
    inside = along_axis(call("equal", multiply(clipped, step), offsets), axis, part.ndim)
    return part if part.shape[axis] == 1 else gather.take(part, clipped, axis), inside


@rule(slicing.Pad)
def _pad(graph: GraphBuilder, op: slicing.Pad, out: Node, x: Node, *given: Node) -> Node:
    if not x.spec.size:
        return _zeros(out)
    spread, inside = _spread_along(x, op.axis, _start(op.start, given), op.step, x.shape[op.axis], op.length)
    return where(inside, spread, literal(0, x.dtype))


@rule(Overwrite)
def _overwrite(graph: GraphBuilder, op: Overwrite, out: Node, x: Node, part: Node, *given: Node) -> Node:
    chosen = literal(True, BOOL)
    for axis, start, step, count in op.slices:
        if not count:
            return x
        part, inside = _spread_along(part, axis, _start(start, given), step, count, x.shape[axis])
        chosen, given = call("logical_and", chosen, inside), given[start is None :]
    return where(chosen, part, x)


@rule(halos.Roll)
def _roll(graph: GraphBuilder, op: halos.Roll, out: Node, x: Node, *again: Node) -> str:
    return graph.add("Gather", x, call("remainder", subtract(iota(op.length), op.shift), op.length), axis=op.axis)


@rule(halos.SlidingWindows)
def _windows(graph: GraphBuilder, op: halos.SlidingWindows, out: Node, x: Node) -> Node:
    positions = add(along_axis(iota(out.shape[op.axis]), 0, 2), iota(op.size))
    return move_axes(gather.take(x, positions, op.axis), [op.axis + 1], [x.ndim])


@rule(halos.Diagonal)
def _diagonal(graph: GraphBuilder, op: halos.Diagonal, out: Node, x: Node) -> Node:
    width = x.shape[-1]
    positions = add(multiply(iota(out.shape[-1]), width + 1), max(op.offset, -op.offset * width))
    return gather.take(reshape(x, (*x.shape[:-2], prod(x.shape[-2:]))), positions, x.ndim - 2)


# Indices


def _zeros(like: Node) -> Node:
    return broadcast(literal(0, like.dtype), like.shape)


@rule(gather.CheckIndices)
def _indices(graph: GraphBuilder, op: gather.CheckIndices, out: Node, indices: Node) -> Node:
    wide = cast(indices, INT64)
    return where(call("less", wide, 0), add(wide, op.length), wide) if op.from_the_end else wide


@rule(gather.CheckLabels)
def _labels(graph: GraphBuilder, op: Op, out: Node, labels: Node) -> Node:
    return cast(labels, INT64)


@rule(gather.Take, gather.TakeAlong, selection.TakeRising)
def _take(graph: GraphBuilder, op: Any, out: Node, x: Node, indices: Node) -> str:
    is_along, length, known = isinstance(op, gather.TakeAlong), x.shape[op.axis], graph.value(indices)
    kind = "GatherElements" if is_along else "Gather"
    if isinstance(indices.op, gather.CheckIndices) or (known is not None and ((known >= 0) & (known < length)).all()):
        return graph.add(kind, x, indices, axis=op.axis)
    clipped = call("maximum", call("minimum", indices, length - 1), 0)  # an index outside the axis gives zero
    inside = call("equal", clipped, indices)
    inside = inside if is_along else reshape(inside, inside.shape + (1,) * (x.ndim - op.axis - 1))
    return graph.add("Where", inside, graph.add(kind, x, clipped, axis=op.axis), literal(0, x.dtype))


def _stack_indices(indices: Sequence[Node]) -> Node:
    return slicing.concatenate([reshape(node, (*node.shape, 1)) for node in indices], indices[0].ndim)


@rule(points.TakePoints)
def _take_points(graph: GraphBuilder, op: Op, out: Node, x: Node, *indices: Node) -> str:
    return graph.add("GatherND", x, _stack_indices(indices))


@rule(points.ScatterPoints)
def _scatter_points(graph: GraphBuilder, op: points.ScatterPoints, out: Node, values: Node, *indices: Node) -> str:
    start = empty_total(op.combine, out.dtype)
    if op.combine == "maximum" and len(indices) == 1:  # as in `segment_max`, which leaves negative ids out
        inside, values = _skipping_outside(indices[0], values, out.shape[0], start)
        indices = (inside,)
    return graph.add(
        "ScatterND",
        broadcast(literal(start, out.dtype), out.shape),
        _stack_indices(indices),
        values,
        reduction=op.combine[:3],
    )


@rule(gather.ScatterAdd)
def _scatter_add(graph: GraphBuilder, op: gather.ScatterAdd, out: Node, values: Node, indices: Node) -> Node:
    in_front = move_axes(values, range(op.axis, op.axis + indices.ndim), range(indices.ndim))
    indices, in_front = _skipping_outside(indices, in_front, sum(op.chunks))
    return move_axes(apply(points.ScatterPoints("add", (op.chunks,)), in_front, indices), [0], [op.axis])


@rule(gather.ScatterAddAlong)
def _scatter_add_along(graph: GraphBuilder, op: gather.ScatterAddAlong, out: Node, values: Node, indices: Node) -> str:
    indices, values = _skipping_outside(indices, values, sum(op.chunks))
    return graph.add("ScatterElements", _zeros(out), indices, values, axis=op.axis, reduction="add")


def _skipping_outside(indices: Node, values: Node, length: int, nothing: float = 0) -> tuple[Node, Node]:
    """An index outside the axis adds nothing, where ONNX would count a negative one from the end."""
    clipped = call("maximum", call("minimum", indices, length - 1), 0)
    inside = reshape(call("equal", clipped, indices), indices.shape + (1,) * (values.ndim - indices.ndim))
    return clipped, where(inside, values, nothing)


@rule(sorting.Sort, sorting.Argsort)
def _sort(graph: GraphBuilder, op: Any, out: Node, x: Node) -> str:
    both = graph.add_several(2, "TopK", x, graph.constant([x.shape[op.axis]]), axis=op.axis, largest=int(op.descending))
    return both[isinstance(op, sorting.Argsort)]


@rule(sorting.Shortlist)
def _shortlist(graph: GraphBuilder, op: sorting.Shortlist, out: Node, x: Node) -> str:
    """Top-k of the whole axis, which serves as well as the candidates from each chunk."""
    count = graph.constant([out.shape[op.axis]])
    return graph.add_several(2, "TopK", x, count, axis=op.axis, largest=int(op.largest))[1]


# Sums


def _reduction_for(function: str) -> str:
    if function not in _REDUCTIONS:
        raise Inexpressible
    return _REDUCTIONS[function]


@rule(reduce.Reduce)
def _reduce(graph: GraphBuilder, op: reduce.Reduce, out: Node, x: Node) -> str:
    reduced = graph.add(_reduction_for(op.combine), cast(x, INT64) if x.dtype == BOOL else x, graph.constant(op.axes))
    return graph.cast(reduced, BOOL) if x.dtype == BOOL else reduced


@rule(reduce.LogSumExp)
def _logsumexp(graph: GraphBuilder, op: reduce.LogSumExp, out: Node, x: Node) -> str | Node:
    return graph.add("ReduceLogSumExp", x, graph.constant(op.axes)) if op.axes else x


@rule(reduce.ArgReduce)
def _arg_reduce(graph: GraphBuilder, op: reduce.ArgReduce, out: Node, x: Node) -> str:
    return graph.add(_reduction_for(op.function), cast(x, np.dtype("int32")) if x.dtype == BOOL else x, axis=op.axis)


@rule(Contract)
def _contract(graph: GraphBuilder, op: Contract, out: Node, a: Node, b: Node) -> str:
    if a.dtype == BOOL:
        raise Inexpressible
    batch = [label for label in op.output if label in op.left and label in op.right]
    rows, columns = ([label for label in op.output if label not in other] for other in (op.right, op.left))
    summed = [label for label in op.left if label not in op.output]
    length = dict(zip(op.left + op.right, a.shape + b.shape, strict=True))

    def grouped(x: Node, labels: Sequence[int], *groups: Sequence[int]) -> Node:
        in_order = transpose(x, [labels.index(label) for group in groups for label in group])
        return reshape(in_order, [prod(length[label] for label in group) for group in groups])

    # MatMul takes any number of axes for rows if the other operand is a plain matrix.
    leading, inner = ([[label] for label in batch], [rows]) if batch else ([], [[label] for label in rows] or [[]])
    left, right = grouped(a, op.left, *leading, *inner, summed), grouped(b, op.right, *leading, summed, columns)
    result, order = graph.add("MatMul", left, right), batch + rows + columns
    if (*left.shape[:-1], right.shape[-1]) != (wanted := tuple(length[label] for label in order)):
        result = graph.add("Reshape", result, graph.constant(wanted), allowzero=int(0 in wanted))
    axes = [order.index(label) for label in op.output]
    return result if axes == sorted(axes) else graph.add("Transpose", result, perm=tuple(axes))


@rule(cumulative.Scan, cumulative.BlockScan)
def _cumulative(graph: GraphBuilder, op: Any, out: Node, *operands: Node) -> str:
    axis, backwards = op.rule.axis, int(op.rule.backwards)
    if op.rule.kind == "add":
        return graph.add("CumSum", operands[0], graph.constant(axis), reverse=backwards)
    if op.rule.kind not in ("multiply", "linear"):
        raise Inexpressible
    is_product = op.rule.kind == "multiply"
    rows = [move_axes(x, [axis], [0]) for x in operands[: 1 if is_product else 2]]

    def step(state: Node, x: Node, *factor: Node) -> list[Node]:
        return [multiply(state, x) if is_product else add(x, multiply(state, *factor))] * 2

    first = broadcast(literal(is_product, out.dtype), rows[0].shape[1:])
    order = {"scan_input_directions": [backwards] * len(rows), "scan_output_directions": [backwards]}
    return graph.scan(step, [first], rows, scan_output_axes=[axis], **order)[1]
