"""Running sums and products, and the recurrence ``h[i] = x[i] + factor[i] * h[i - 1]`` that differentiates them.

A cut axis is never gathered: each chunk is scanned alone, and continues from the scanned totals of those before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from locograd._backend import Array, Namespace
from locograd._chunks import Edges, sizes_of
from locograd._graph import Node, Op, Place, Signature, Spec, apply
from locograd._ops.blocks import Blocks, replaced, stretch
from locograd._ops.elementwise import add, call, mul_no_nan, multiply
from locograd._ops.layout import detached, joined_along, laid_out_like
from locograd._ops.shape import filled
from locograd._ops.slicing import concatenate, flipped, sliced

_NAMES = {"add": "cumsum", "multiply": "cumprod", "linear": "linear_scan"}


def _times(xp: Namespace, state: Array, factor: Array) -> Array:
    return xp.where(state == 0, state, state * factor)  # states are gradients, and a zero gradient stays zero


def _scanned(xp: Namespace, kind: str, axis: int, x: Array, factor: Array = None) -> Array:
    if kind != "linear":
        return getattr(xp, _NAMES[kind])(x, axis, x.dtype)
    state, factor = (xp.copied(xp.moveaxis(array, axis, 0)) for array in (x, factor))
    gap = 1
    while gap < len(state):  # each round doubles the number of terms that a position has taken in
        state[gap:] += _times(xp, state[:-gap], factor[gap:])
        factor[gap:] = factor[gap:] * factor[:-gap]
        gap *= 2
    return xp.moveaxis(state, 0, axis)


@dataclass(frozen=True)
class _Running(Op):
    kind: str
    axis: int

    @property
    def name(self) -> str:
        return _NAMES[self.kind]

    def backward(self, grad: Node, out: Node, x: Node, *others: Node) -> Sequence[Node | None]:
        axis = self.axis
        parts: list[Node | None]
        if self.kind == "add":
            parts = [flipped(scan("add", axis, flipped(grad, axis)), axis)]
        else:
            factor = x if self.kind == "multiply" else others[0]
            following = _delayed(flipped(factor, axis), axis, 0)
            state = flipped(scan("linear", axis, flipped(grad, axis), following), axis)
            in_factor = mul_no_nan(state, _delayed(out, axis, int(self.kind == "multiply")))
            parts = [in_factor] if self.kind == "multiply" else [state, in_factor]
        # That is the whole gradient, so what is carried between chunks gets none.
        return parts + [None] * (1 + len(others) - len(parts))


@dataclass(frozen=True)
class Scan(_Running):
    """Along an axis that is not cut."""

    def signature(self, *operands: Spec) -> Signature:
        x = operands[0]
        labels = replaced(range(x.ndim), self.axis, None)
        return Signature((labels,) * len(operands), labels, x.shape, x.dtype)

    def forward(self, xp: Namespace, *operands: Array) -> Array:
        return _scanned(xp, self.kind, self.axis, *operands)


@dataclass(frozen=True)
class BlockScan(_Running):
    """Along an axis cut at `edges`. The last input has the result at the end of each block."""

    edges: Edges
    positional = True
    loads = True  # keeps it off tiles, each of which would scan from the start of its block

    def signature(self, *inputs: Spec) -> Signature:
        x, axis, edges = inputs[0], self.axis, self.edges
        labels = tuple(range(x.ndim))
        own = replaced(labels, axis, Blocks(axis, outer=edges, inner=edges))
        previous = replaced(labels, axis, Blocks(axis, outer=edges, inner=(0, *range(len(edges) - 1))))
        return Signature((*[own] * (len(inputs) - 1), previous), labels, x.shape, x.dtype, None, {axis: x.chunks[axis]})

    def forward(self, xp: Namespace, place: Place, *inputs: Array) -> Array:
        axis, results = self.axis, []
        for j, bounds, wanted in Blocks(axis, outer=self.edges, inner=self.edges).parts(*place.output[axis]):
            operands = [stretch(x, axis, bounds, place.inputs[i][axis]) for i, x in enumerate(inputs[:-1])]
            result = _scanned(xp, self.kind, axis, *operands)
            if j:
                carried = stretch(inputs[-1], axis, (j - 1, j), place.inputs[-1][axis])
                if self.kind == "linear":
                    carried = _times(xp, carried, xp.cumprod(operands[1], axis))
                (xp.multiply if self.kind == "multiply" else xp.add)(result, carried, out=result)
            results.append(stretch(result, axis, wanted))
        return results[0] if len(results) == 1 else xp.concatenate(results, axis)


@dataclass(frozen=True)
class BlockTotals(Op):
    """Where a scan of each block alone would end: one position, and one chunk, a block."""

    kind: str
    axis: int
    edges: Edges
    positional = True

    def _blocks(self) -> Blocks:
        return Blocks(self.axis, outer=tuple(range(len(self.edges))), inner=self.edges)

    def signature(self, *operands: Spec) -> Signature:
        x, axis, count = operands[0], self.axis, len(self.edges) - 1
        labels = tuple(range(x.ndim))
        inputs = (replaced(labels, axis, self._blocks()),) * len(operands)
        return Signature(inputs, labels, replaced(x.shape, axis, count), x.dtype, None, {axis: (1,) * count})

    def forward(self, xp: Namespace, place: Place, *inputs: Array) -> Array:
        axis, totals = self.axis, []
        for j in range(*place.output[axis]):
            low, high = self.edges[j : j + 2]
            operands = [stretch(x, axis, (low, high), place.inputs[i][axis]) for i, x in enumerate(inputs)]
            if self.kind == "linear":
                totals.append(stretch(_scanned(xp, self.kind, axis, *operands), axis, (high - low - 1, high - low)))
            else:
                fold = xp.sum if self.kind == "add" else xp.prod
                totals.append(fold(operands[0], axis, operands[0].dtype, keepdims=True))
        return xp.concatenate(totals, axis)


def scan(kind: str, axis: int, x: Node, *factor: Node) -> Node:
    operands = [x, *(laid_out_like(node, x.spec) for node in factor)]
    if not x.spec.cuts(axis):
        return apply(Scan(kind, axis), *operands)
    edges, plain = x.spec.edges[axis], [detached(node) for node in operands]
    totals = [apply(BlockTotals(kind, axis, edges), *plain)]
    totals += [apply(BlockTotals("multiply", axis, edges), node) for node in plain[1:]]
    if len(edges) - 1 <= max(sizes_of(edges)):  # together they are no larger than a chunk
        ends = apply(Scan(kind, axis), *(joined_along(total, axis) for total in totals))
    else:
        ends = _scan_by_doubling(kind, axis, *totals)
    return apply(BlockScan(kind, axis, edges), *operands, ends)


def _scan_by_doubling(kind: str, axis: int, x: Node, *factor: Node) -> Node:
    gap = 1
    while gap < x.shape[axis]:
        earlier = _delayed(x, axis, int(kind == "multiply"), gap)
        x = add(x, mul_no_nan(earlier, factor[0])) if factor else call(kind, x, earlier)
        factor = tuple(multiply(node, _delayed(node, axis, 1, gap)) for node in factor)
        gap *= 2
    return x


def _delayed(x: Node, axis: int, first: int, gap: int = 1) -> Node:
    """`x` moved `gap` positions along `axis` within its chunks, with `first` before it."""
    spec = x.spec
    if not spec.size:
        return x
    front = Spec.of(replaced(x.shape, axis, gap), x.dtype, replaced(spec.chunks, axis, (gap,)))
    return concatenate([filled(first, front), sliced(x, axis, range(x.shape[axis] - gap))], axis, spec.chunks[axis])
