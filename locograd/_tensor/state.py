"""Keeps track of parameters and buffers, and computes their in-place changes before too many ops pile up."""

import weakref
from collections.abc import Collection, Iterable
from typing import Any, TypeAlias

from locograd._autodiff.jitted import jit_trace
from locograd._graph import Node, topological
from locograd._ops.indexing.sparse_rows import Coalesced, coalesced
from locograd._ops.movement.slicing import slice_axis
from locograd._tensor.evaluation import as_state, evaluate

_Tensor: TypeAlias = Any  # its class is built on this module

# By id, since tensors compare elementwise: the changed parameters, buffers and optimizer state that are alive,
# and those of them that no optimizer trains and that wait to be computed.
STATE: weakref.WeakValueDictionary[int, _Tensor] = weakref.WeakValueDictionary()
PENDING: weakref.WeakValueDictionary[int, _Tensor] = weakref.WeakValueDictionary()

_DEEPEST_PENDING = 64  # ops that a leaf or its gradient may wait on before it is computed
_MOST_PENDING_CHANGES = 16
_LARGEST_HELD_UNASKED = 64 << 20  # bytes of a frozen parameter or a buffer, which may stand for a file


def limit_depth(node: Node, beyond: int = 0) -> Node:
    """`node`, computed if too many ops wait behind it. That keeps a hand-written descent flat."""
    if node.depth <= beyond + _DEEPEST_PENDING or jit_trace.get():
        return node
    if sparse := coalesced(node):  # its list is cut to the table's length, beyond which it is only filled up
        parts = [slice_axis(part, 0, range(min(part.shape[0], node.shape[0]))) for part in sparse]
        return Coalesced(*map(as_state, evaluate((), parts)[1])).as_table(node.spec)
    return as_state(evaluate((), [node])[1][0])


def pending_with(nodes: Iterable[Node], besides: Collection[_Tensor] = ()) -> list[_Tensor]:
    """The waiting buffers and frozen parameters that are best computed with `nodes`, whose work they share."""
    for key, tensor in list(PENDING.items()):
        if tensor._node.payload is not None or tensor.requires_grad:
            del PENDING[key]
    known = set(map(id, besides))
    if not (waiting := [tensor for key, tensor in PENDING.items() if key not in known]):
        return []
    sharing = set(topological(nodes))
    trained = {node for node in sharing if node.owner}
    for node in topological(tensor._node for tensor in waiting):
        for found in (sharing, trained):
            if not found.isdisjoint(node.inputs):
                found.add(node)
    return [t for t in waiting if t._node in (sharing if t.nbytes <= _LARGEST_HELD_UNASKED else trained)]


def compute_if_overdue(tensor: _Tensor) -> None:
    """Computes a buffer after many changes. Depth alone says nothing: one change has a forward pass behind it."""
    node = tensor._node
    if node.tracked or node.depth <= _DEEPEST_PENDING or getattr(tensor, "_changes", 0) <= _MOST_PENDING_CHANGES:
        return
    due = list(dict.fromkeys([tensor, *pending_with([node])]))
    for each, dist_array in zip(due, evaluate((), [each._node for each in due])[1], strict=True):
        each._node, each._changes = as_state(dist_array), 0
