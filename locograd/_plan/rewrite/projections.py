"""Moves a linear layer before the gather that feeds it, if the table has far fewer rows than are gathered.

``table[ids] @ w`` is ``(table @ w)[ids]``. Likewise, both gradients follow from one scatter-add of the result's.
"""

from collections.abc import Sequence
from typing import NamedTuple

from locograd._autodiff.deferred import expand_bundles
from locograd._graph import KERNEL_FLOATS, Node, Spec, apply
from locograd._ops.indexing.gather import ScatterAdd, Take
from locograd._ops.layout import Rechunk, layout_like
from locograd._ops.linalg.contract import Contract
from locograd._ops.movement.shape import Transpose, transpose
from locograd._plan.key import PlanKey

_FEWEST_REPEATS = 3  # of a row, on average
_NARROWEST = 64  # terms of a product; with fewer, moving its result costs as much as making it
_FEWEST_TERMS = 1 << 24
_TABLES_IN_BUDGET = 16
_ROW = -1  # a label that no contraction has


class _Rows(NamedTuple):
    """A node of rows as it was before its leading axes were permuted by `axes`."""

    node: Node
    axes: tuple[int, ...]


def project_tables(outputs: Sequence[Node], order: Sequence[Node], key: PlanKey) -> list[Node] | None:
    """`outputs` rewritten, or None if there is nothing to do. `order` has their graph in topological order."""
    if not key.repeated or key.machine.only_gpus:
        return None
    gathers = {node: side for node in order if (side := _gathered_side(node, key)) is not None}
    scatters = {node: side for node in order if (side := _scattered_side(node, key)) is not None}

    def rebuild(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node in gathers:
            return layout_like(_before_gather(node, inputs, gathers[node]), node.spec)
        if node in scatters and _rows_of(node.inputs[0]).node not in gathers:
            return layout_like(_after_scatter(node, inputs, scatters[node]), node.spec)
        return Node(node.form, inputs, False, node.origin, node.payload)

    return expand_bundles(outputs, rebuild) if gathers or scatters else None


def _rows_of(x: Node) -> _Rows:
    axes = tuple(range(x.ndim - 1))
    while isinstance(x.op, Rechunk) or (isinstance(x.op, Transpose) and x.op.axes[-1] == x.ndim - 1):
        axes = tuple(x.op.axes[axis] for axis in axes) if isinstance(x.op, Transpose) else axes
        x = x.inputs[0]
    return _Rows(x, axes)


def _pays(table: Spec, indices: Spec, columns: int, key: PlanKey) -> bool:
    """Every locale repeats the work on a table that is not chunked."""
    if table.ndim != 2 or table.splits(1) or table.locales or indices.locales or table.dtype not in KERNEL_FLOATS:
        return False
    (rows, depth), copies = table.shape, 1 if table.is_chunked else len(key.machine.names)
    fits = rows * columns * table.dtype.itemsize <= key.machine.budget // (_TABLES_IN_BUDGET * key.machine.threads)
    is_large = depth >= _NARROWEST and indices.size * depth * columns >= _FEWEST_TERMS
    return fits and is_large and indices.size >= _FEWEST_REPEATS * rows * copies


def _contraction(node: Node) -> Contract:
    assert isinstance(node.op, Contract)
    return node.op


def _is_projection(node: Node, side: int) -> bool:
    """Whether the rows of operand `side` are multiplied by a matrix that every locale has."""
    op = _contraction(node)
    own, other, matrix = (op.left, op.right)[side], (op.right, op.left)[side], node.inputs[1 - side].spec
    is_plain = matrix.ndim == 2 and not (matrix.is_chunked or matrix.locales)
    return is_plain and len(own) > 1 and op.output[:-1] == own[:-1] and {*other} == {own[-1], op.output[-1]}


def _is_weight_gradient(node: Node, side: int) -> bool:
    """The other operand must be a gradient, whose zeros silence what rows that were not gathered hold."""
    op = _contraction(node)
    own, other, grad = (op.left, op.right)[side], (op.right, op.left)[side], node.inputs[1 - side].spec
    is_plain = len(own) > 1 and own[:-1] == other[:-1] and not (grad.splits(grad.ndim - 1) or grad.locales)
    return is_plain and op.gradients[1 - side] and node.ndim == 2 and {*op.output} == {own[-1], other[-1]}


def _gathered_side(node: Node, key: PlanKey) -> int | None:
    for side, operand in enumerate(node.inputs if type(node.op) is Contract and node.ndim > 1 else ()):
        gather = _rows_of(operand).node
        if (
            type(gather.op) is Take
            and not gather.op.axis
            and (_is_projection(node, side) or _is_weight_gradient(node, side))
        ):
            table, indices = (x.spec for x in gather.inputs)
            columns = node.shape[-1] if _is_projection(node, side) else node.inputs[1 - side].shape[-1]
            return side if _pays(table, indices, columns, key) else None
    return None


def _scattered_side(node: Node, key: PlanKey) -> int | None:
    """Which operand has the rows, if `node` scatters the product of a gradient and a matrix."""
    if type(node.op) is not ScatterAdd or node.op.axis:
        return None
    product = _rows_of(node.inputs[0]).node
    for side, rows in enumerate(product.inputs if type(product.op) is Contract else ()):
        if _contraction(product).gradients[side] and _is_projection(product, side) and not rows.spec.locales:
            return side if _pays(node.spec, node.inputs[1].spec, rows.shape[-1], key) else None
    return None


def _on_tables(product: Node, operands: Sequence[Node], side: int) -> Node:
    """The contraction of `product`, where one axis of rows stands for the leading axes of its operand `side`."""
    op = _contraction(product)
    leading = (op.left, op.right)[side][:-1]
    left, right, output = ((_ROW, x[-1]) if x[:-1] == leading else x for x in (op.left, op.right, op.output))
    return apply(Contract(left, right, output, op.gradients), *(operands[::-1] if side else operands))


def _before_gather(node: Node, inputs: Sequence[Node], side: int) -> Node:
    gather, axes = _rows_of(inputs[side])
    table, indices = gather.inputs[0], transpose(gather.inputs[1], axes)
    if _is_projection(node, side):
        return apply(Take(0), _on_tables(node, [table, inputs[1 - side]], side), indices)
    totals = apply(ScatterAdd(0, table.spec.chunks[0]), inputs[1 - side], indices)
    return _on_tables(node, [table, totals], side)


def _after_scatter(node: Node, inputs: Sequence[Node], side: int) -> Node:
    product, axes = _rows_of(inputs[0])
    indices = transpose(inputs[1], tuple(map(axes.index, range(len(axes)))))
    return _on_tables(product, [apply(node.op, product.inputs[side], indices), product.inputs[1 - side]], side)
