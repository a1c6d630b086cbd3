"""Lowering: rewrites that let more ops share a kernel, or keep partial results accurate.

They run after differentiation, and keep each value's chunks.
"""

from math import prod

from locograd._base.dtypes import INEXACT, SINGLES, double_of
from locograd._graph import Node, apply
from locograd._ops.composite import Composite
from locograd._ops.layout import Rechunk, layout_like
from locograd._ops.math.elementwise import add, call, cast, subtract, where
from locograd._ops.movement.shape import Broadcast, Reshape, broadcast, reshape
from locograd._ops.reductions.reduce import NARROW_TERMS, LogSumExp, Reduce, reduce
from locograd._ops.reductions.scaled import ldexp, split_product


def lower_node(node: Node) -> Node:
    """`node`, or an equivalent. The caller uses that only if it has the same spec."""
    op = node.op
    if isinstance(op, Composite):  # one that a traced function holds
        return op.decomposed(*node.inputs)
    if isinstance(op, LogSumExp) and not node.form.is_partial:
        return _log_sum_exp(node.inputs[0], op.axes)
    if op.reduces and len(node.inputs) == 1 and node.form.is_partial and node.dtype in INEXACT:
        return _across_chunks(node)
    if op.elementwise:
        return _before_broadcasting(node)
    if isinstance(op, Reshape) and isinstance(node.inputs[0].op, Reshape):
        return reshape(node.inputs[0].inputs[0], node.shape)
    return node


def _across_chunks(node: Node) -> Node:
    """The chunks' results are merged one after another, which must neither overflow nor pile up rounding."""
    op, (x,), signature = node.op, node.inputs, node.form.signature
    if isinstance(op, Reduce) and op.combine == "multiply" and x.dtype.kind == "f":
        return layout_like(cast(ldexp(*split_product(x, op.axes)), node.dtype), node.spec)
    terms = prod(len(edges) - 1 for label, edges in node.form.splits.items() if label not in signature.output)
    is_single = node.dtype == x.dtype and x.dtype in SINGLES
    if signature.combine not in ("maximum", "minimum") and is_single and terms > NARROW_TERMS:
        return cast(apply(op, cast(x, double_of(x.dtype))), x.dtype)
    return node


def _log_sum_exp(x: Node, axes: tuple[int, ...]) -> Node:
    peak = reduce("maximum", x, axes)
    peak = where(call("isfinite", peak), peak, 0)
    return add(call("log", reduce("add", call("exp", subtract(x, peak)), axes)), peak)


def _before_broadcasting(node: Node) -> Node:
    """An elementwise op broadcasts by itself, so the gradient of a sum need not leave the kernel to be spread."""
    sources = [_unspread(x) for x in node.inputs]
    if all(new is old for new, old in zip(sources, node.inputs, strict=True)):
        return node
    result = apply(node.op, *sources)
    if result.shape == node.shape:
        return result
    if all(x.spec.size < result.spec.size for x in sources):
        return node  # an outer product, which nothing would chunk
    return layout_like(broadcast(result, node.shape), node.spec)


def _unspread(x: Node) -> Node:
    inner = x.inputs[0] if isinstance(x.op, Rechunk) else x
    return inner.inputs[0] if isinstance(inner.op, Broadcast) else x
