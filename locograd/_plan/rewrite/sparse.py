"""Keeps the work on a large table in proportion to the rows that are used.

The table stays where it is, in one shard for each locale, and its gradient stays a list of rows.
"""

from collections.abc import Sequence

from locograd._base.chunks import even_sizes, sizes_of
from locograd._graph import Node, apply
from locograd._ops.indexing.sparse_rows import Lookup, SparseRows, UpdateRows, coalesced, scaled_operand
from locograd._ops.layout import Rechunk, layout_like, rechunk_axis
from locograd._ops.reductions.reduce import Reduce
from locograd._plan.key import Machine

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
        return _on_values(node) if self._has_sparse else node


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


def _on_values(node: Node) -> Node:
    """A scaling, a sum or a test for overflow of a sparse gradient, done on its list of rows."""
    op = node.op
    if (gradient := scaled_operand(node)) and (found := coalesced(gradient)):
        values = apply(op, *(found.values if x is gradient else x for x in node.inputs))
        return found._replace(values=values).as_table(node.spec)
    if op == Reduce("add", (0, 1)) and (found := coalesced(node.inputs[0])):
        return layout_like(apply(op, found.values), node.spec)
    if op == Reduce("logical_and", (0, 1)):
        test = node.inputs[0]
        if test.op.name == "isfinite" and (found := coalesced(test.inputs[0])):
            return layout_like(apply(op, apply(test.op, found.values)), node.spec)
    return node
