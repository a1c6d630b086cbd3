"""Sparse gradients: looking up rows of a large table, the gradient as a list of rows, and updating just those."""

from dataclasses import dataclass
from typing import NamedTuple

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import INEXACT, INT64, DType, accumulator
from locograd._graph import Node, Op, Place, Signature, Spec, apply, topological
from locograd._ops.indexing.gather import ScatterAdd, Take
from locograd._ops.layout import Rechunk, layout_like, with_layout
from locograd._ops.math.elementwise import Elementwise, call, cast, where
from locograd._ops.movement.shape import Broadcast, broadcast, reshape
from locograd._ops.movement.slicing import concatenate, slice_axis
from locograd._ops.sources import Constant

_SCALES = ("multiply", "mul_or_zero", "divide", "negative", "absolute", "square")


@dataclass(frozen=True)
class Lookup(Take):
    """`Take` of a matrix's rows, whose gradient is `SparseRows`. That does not list the row `padding`."""

    padding: int | None = None
    fixed_chunks = True  # each tile of the table would go through all the indices

    def backward(self, grad: Node, out: Node, x: Node, indices: Node) -> tuple[Node, None]:
        return sparse_rows(cast(grad, accumulator(grad.dtype)), self.listed(indices, x.spec), x.spec), None

    def listed(self, indices: Node, table: Spec) -> Node:
        if self.padding is None:
            return indices
        return where(call("equal", indices, self.padding), table.shape[0], indices)


@dataclass(frozen=True)
class SparseRows(ScatterAdd):
    """A `ScatterAdd` of rows that its readers may take as a list. If `is_coalesced`, `coalesced` made its inputs."""

    is_coalesced: bool = False


@dataclass(frozen=True)
class DistinctRows(Op):
    """Two vectors: the distinct indices in order, filled up with `length`; and the position of each index there."""

    length: int
    waits = True

    def signature(self, indices: Spec) -> Signature:
        return Signature(((None,),), (None, None), (2, indices.size), INT64)

    def forward(self, xp: Namespace, indices: Array) -> Array:
        order = xp.argsort(indices, 0)
        ordered, positions = indices[order], xp.zeros(indices.shape, INT64)
        positions[1:] = xp.cumsum(ordered[1:] != ordered[:-1], 0)
        result = xp.empty((2, len(indices)), INT64)
        result.fill(self.length)
        result[0][positions], result[1][order] = ordered, positions
        return result


@dataclass(frozen=True)
class UpdateRows(Op):
    """The first of `tables` matrices, with the given rows replaced by an elementwise formula.

    Its inputs are coalesced rows, their gradient, the tables, and scalars. The formula's values are numbered: the
    gradient, those rows of each table, the scalars, and then its own results, of which the last is written.
    """

    formula: tuple[tuple[Op, tuple[int, ...]], ...]
    tables: int
    positional = fixed_chunks = waits = True

    def signature(self, rows: Spec, grad: Spec, *others: Spec) -> Signature:
        scalars = len(others) - self.tables
        return Signature.for_spec(others[0], (None,), (None, 1), *[(0, 1)] * self.tables, *[()] * scalars)

    def forward(self, xp: Namespace, place: Place, rows: Array, grad: Array, *others: Array) -> Array:
        start, stop = place.output[0]
        own = slice(int((rows < start).sum()), int((rows < stop).sum()))
        local = rows[own] - start
        values = [grad[own], *(xp.take(table, local, 0) for table in others[: self.tables]), *others[self.tables :]]
        for op, operands in self.formula:
            values.append(xp.run(op.forward, [values[i] for i in operands]))
        return xp.with_rows(others[0], local, values[-1])


class Coalesced(NamedTuple):
    """A sparse gradient: ascending distinct rows and their values, filled up with the table's length and zeros."""

    rows: Node
    values: Node

    def as_table(self, spec: Spec) -> Node:
        return layout_like(apply(SparseRows(0, spec.chunks[0], True), self.values, self.rows), spec)


def sparse_rows(values: Node, indices: Node, table: Spec) -> Node:
    return apply(SparseRows(0, table.chunks[0]), values, indices)


def zero_gradient(spec: Spec) -> Node:
    """Zeros that the planner knows as such, so that a sparse gradient which is added to them stays sparse."""
    return layout_like(broadcast(apply(_zero(spec.dtype)), spec.shape), spec)


def _zero(dtype: DType) -> Constant:
    return Constant(bytes(dtype.itemsize), Spec.of((), dtype))


def sparse_terms(gradient: Node, *, scaled: bool = False) -> list[Node]:
    """The `SparseRows` whose sum it is, but for rounding, and if `scaled` but for scalings; or none."""
    terms, pending = [], [gradient]
    while pending:
        node = pending.pop()
        if isinstance(node.op, SparseRows) and node.shape == gradient.shape:
            terms.append(node)
        elif node.op.alias or isinstance(node.op, Rechunk | Broadcast) or _is_float_sum(node.op):
            pending += reversed(node.inputs)
        elif scaled and (operand := scaled_operand(node)):
            pending.append(operand)
        elif node.op != _zero(node.dtype):
            return []
    return terms


def scaled_operand(node: Node) -> Node | None:
    """The one matrix of which `node` is an elementwise function that leaves zeros as they are, if there is one."""
    if node.ndim != 2 or not isinstance(op := node.op, Elementwise) or op.function not in _SCALES:
        return None
    operand, *others = (x for x in node.inputs if x.ndim)
    is_square = others == [operand] and op.function == "multiply"
    is_divisor = op.function == "divide" and operand is not node.inputs[0]
    return None if (others and not is_square) or is_divisor else operand


def _is_float_sum(op: Op) -> bool:
    return isinstance(op, Elementwise) and op.function in ("add", "cast") and op.dtype in INEXACT


def coalesced(gradient: Node) -> Coalesced | None:
    """Its rows and values, each in one chunk, if it is sparse."""
    if gradient.ndim != 2 or not (terms := sparse_terms(gradient)):
        return None
    values, indices = (
        concatenate([reshape(_in_one_chunk(term.inputs[i]), (term.inputs[1].spec.size, *rest)) for term in terms], 0)
        for i, rest in enumerate([gradient.shape[1:], ()])
    )
    if len(terms) > 1 or not (isinstance(op := terms[0].op, SparseRows) and op.is_coalesced):
        found = apply(DistinctRows(gradient.shape[0]), indices)
        indices, positions = (reshape(slice_axis(found, 0, range(i, i + 1)), indices.shape) for i in range(2))
        values = apply(ScatterAdd(0, indices.shape), values, positions)
    return Coalesced(indices, cast(values, gradient.dtype))


def _in_one_chunk(x: Node) -> Node:
    return with_layout(x, Spec.of(x.shape, x.dtype).chunks, None)


def update_rows(gradient: Coalesced, tables: dict[Node, Node], target: Node, result: Node) -> Node:
    """The table of `target` with `result` in the gradient's rows.

    `result` is an elementwise function of the gradient's values, of scalars, and of the keys of `tables`, each of
    which stands for those rows of its table.
    """
    given = {gradient.values, *tables}
    reached = topological([result], lambda node: () if node in given or not node.ndim else node.inputs)
    read = list(dict.fromkeys([target, *(node for node in reached if node in tables)]))
    scalars = [node for node in reached if not node.ndim]
    steps = [node for node in reached if node.ndim and node not in given]
    assert all(node.op.elementwise for node in steps)
    number = {node: i for i, node in enumerate([gradient.values, *read, *scalars, *steps])}
    formula = tuple((node.op, tuple(number[x] for x in node.inputs)) for node in steps)
    return apply(UpdateRows(formula, len(read)), *gradient, *(tables[node] for node in read), *scalars)
