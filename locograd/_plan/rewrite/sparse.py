"""Keeps the work on a large table in proportion to the rows that are used.

The table stays where it is, in one shard for each locale, and its gradient stays a list of rows.
"""

from collections.abc import Sequence

from locograd._base.chunks import even_sizes, sizes_of
from locograd._graph import Node, apply
from locograd._ops.indexing.sparse_rows import Lookup, SparseRows, UpdateRows, coalesced
from locograd._ops.layout import Rechunk, layout_like, rechunk_axis
from locograd._ops.math.elementwise import Elementwise
from locograd._ops.reductions.reduce import Reduce
from locograd._plan.key import Machine

_SCALES = ("multiply", "mul_or_zero", "divide", "negative", "absolute", "square")  # zeros stay zeros
_SHARDS_IN_BUDGET = 8  # a larger one could not stay resident, and is better spilled in chunks


class SparseLowering:
    """Gives each node of one graph, or an equivalent with its spec."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._has_sparse = machine, False  # searching each sum for sparse terms would take long

    def __call__(self, node: Node) -> Node:
        op = node.op
        if isinstance(op, Lookup):
            return _where_table_is(node)
        if isinstance(op, UpdateRows):
            return _in_shards(node, op, self._machine)
        self._has_sparse |= isinstance(op, SparseRows)
        if self._has_sparse and isinstance(op, Elementwise) and op.function in _SCALES:
            return _scaled(node)
        if self._has_sparse and op == Reduce("add", (0, 1)) and (found := coalesced(node.inputs[0])):
            return layout_like(apply(op, found.values), node.spec)
        return node


def as_sharded(outputs: Sequence[Node]) -> list[Node]:
    """An updated table is kept in its shards, whatever chunks its tensor has."""
    return [x.inputs[0] if isinstance(x.op, Rechunk) and isinstance(x.inputs[0].op, UpdateRows) else x for x in outputs]


def _where_table_is(node: Node) -> Node:
    table, indices = node.inputs
    held = table.payload and table.payload.arrangement
    if not held or held.edges[0] == table.spec.edges[0]:
        return node
    return layout_like(apply(node.op, rechunk_axis(table, 0, sizes_of(held.edges[0])), indices), node.spec)


def _in_shards(node: Node, op: UpdateRows, machine: Machine) -> Node:
    spec = node.spec
    count = min(len(spec.locales or machine.names), spec.shape[0])
    sizes = even_sizes(spec.shape[0], count)
    if sizes == spec.chunks[0] or spec.splits(1) or spec.nbytes // count > machine.budget // _SHARDS_IN_BUDGET:
        return node
    rows, grad, *others = node.inputs
    tables = [rechunk_axis(x.inputs[0] if isinstance(x.op, Rechunk) else x, 0, sizes) for x in others[: op.tables]]
    return layout_like(apply(op, rows, grad, *tables, *others[op.tables :]), spec)


def _scaled(node: Node) -> Node:
    gradient, *factors = (x for x in node.inputs if x.ndim) if node.ndim else node.inputs
    is_square = factors == [gradient] and node.op.name == "multiply"
    is_divisor = node.op.name == "divide" and gradient is not node.inputs[0]
    if (factors and not is_square) or is_divisor or not (found := coalesced(gradient)):
        return node
    values = apply(node.op, *(found.values if x is gradient else x for x in node.inputs))
    return found._replace(values=values).as_table(node.spec)
