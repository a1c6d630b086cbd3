"""Gradients of leaves, in which a table that was only looked up gets a list of rows. Only that list is ever cached."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from locograd._autodiff.deferred import deferred_gradients
from locograd._base.dtypes import accumulator
from locograd._graph import Node, keeping_origin
from locograd._ops.indexing.sparse_rows import Lookup, sparse_rows
from locograd._ops.layout import alias
from locograd._ops.math.elementwise import add, cast


def leaf_gradients(
    behind: Sequence[Node], seed: Node | None, leaves: Sequence[Node], hooked: Sequence[Node]
) -> tuple[list[Node], list[Node]]:
    """Like `deferred_gradients`; and the nodes to compute in their place. The pass also reaches the `hooked` nodes."""
    lookups = _lookups_by_table(behind, leaves)
    wrt = [node for leaf in leaves for node in lookups.get(leaf, [leaf])]
    found = dict(zip(wrt, deferred_gradients(behind, seed, [*wrt, *hooked]), strict=False))
    computed = list(found.values())
    for table, own in lookups.items():
        terms = []
        with keeping_origin(track=False):
            for node in own:
                assert isinstance(node.op, Lookup)
                computed.append(indices := alias(node.op.listed(node.inputs[1], table.spec), tracked=False))
                terms.append(sparse_rows(cast(found[node], accumulator(table.dtype)), indices, table.spec))
            found[table] = reduce(add, terms)
    return [found[leaf] for leaf in leaves], computed


def _lookups_by_table(behind: Sequence[Node], leaves: Sequence[Node]) -> dict[Node, list[Node]]:
    """Of the leaves that nothing else uses."""
    if not any(type(node.form.op) is Lookup for node in behind):
        return {}
    readers = defaultdict(list)
    for node in behind:
        for source in node.inputs:
            readers[source].append(node)
    return {leaf: own for leaf in leaves if (own := readers[leaf]) and all(type(x.op) is Lookup for x in own)}
