"""Prefix scans: cumsum, cumprod, and the recurrence ``h[i] = x[i] + factor[i] * h[i - 1]`` for their gradients.

A chunked axis is never gathered: each chunk is scanned alone, starting from the scanned totals of those before it.
Many totals are scanned in the same way, in groups, so the work is linear in the number of chunks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Edges, sizes_of
from locograd._base.dtypes import FLOAT64, INT64, DType
from locograd._graph import Node, Op, Place, Signature, Spec, apply, trait
from locograd._ops.blocks import Blocks, replace_at, span_of
from locograd._ops.layout import detach, layout_like
from locograd._ops.math.elementwise import add, call, cast, divide, mul_no_inf, mul_no_nan, mul_or_zero, where
from locograd._ops.movement.rechunking import chunk_bytes
from locograd._ops.movement.shape import fill_with
from locograd._ops.movement.slicing import concatenate, slice_axis
from locograd._ops.reductions.scan_rules import PackedScanRule, ScanRule

_NAMES = {"add": "cumsum", "multiply": "cumprod", "linear": "linear_scan"}
GROUP_ROWS = 16  # rows that a chunk needs for its total to be small beside it
_SMALL_TOTALS = 1 << 20  # bytes, of which each chunk can afford a copy


@dataclass(frozen=True)
class _Running(Op):
    rule: ScanRule

    @property
    def name(self) -> str:
        return _NAMES[self.rule.kind]

    def backward(self, grad: Node, out: Node, x: Node, *others: Node) -> Sequence[Node | None]:
        rule = self.rule
        parts: list[Node | None]
        if rule.kind == "add":
            parts = [scan(rule.opposite("add"), grad)]
        elif rule.kind == "multiply":
            parts = [_product_gradient(rule, grad, out, x)]
        else:
            back = rule.opposite("linear")
            state = scan(back, grad, _delayed(back, others[0], 0))
            parts = [state, mul_or_zero(state, _delayed(rule, out, 0))]
        # That is the whole gradient, so what is carried between chunks gets none.
        return parts + [None] * (1 + len(others) - len(parts))


def _product_gradient(rule: ScanRule, grad: Node, out: Node, x: Node) -> Node:
    """Factors that are not finite are set apart: they do not distribute over sums, so the chunks would matter."""
    back, is_finite = rule.opposite("linear"), call("isfinite", x)
    signs = where(call("less", x, 0), fill_with(-1, x.spec), 1)
    state = scan(back, grad, _delayed(back, where(is_finite, x, signs), 0))
    usual = mul_no_inf(state, _delayed(rule, out, 1))

    def terms_with(least: int) -> Node:
        terms = mul_no_nan(where(call("less", count, least), 0, grad), out)
        return scan(ScanRule("add", rule.axis, back.backwards), terms)

    count = scan(ScanRule("add", rule.axis, rule.backwards), cast(call("logical_not", is_finite), INT64))
    others = where(is_finite, terms_with(1), terms_with(2))
    return add(usual, mul_no_nan(others, divide(1, where(is_finite, x, signs))))


@dataclass(frozen=True)
class Scan(_Running):
    """A scan along an unchunked axis; or along one in thin chunks, which the planner first joins into groups."""

    def signature(self, *operands: Spec) -> Signature:
        x, axis = operands[0], self.rule.axis
        labels = replace_at(range(x.ndim), axis, None)
        return Signature((labels,) * len(operands), labels, x.shape, x.dtype, None, {axis: x.chunks[axis]})

    def forward(self, xp: Namespace, *operands: Array) -> Array:
        return self.rule.over(xp, operands)


@dataclass(frozen=True)
class BlockScan(_Running):
    """A scan along an axis that is chunked at `edges`. The last input has the scan's value at the end of each block."""

    edges: Edges
    positional = fixed_chunks = True

    @trait
    def _before(self) -> Blocks:
        count = len(self.edges) - 1
        inner = (*range(1, count + 1), count) if self.rule.backwards else (0, *range(count))
        return Blocks(self.rule.axis, outer=self.edges, inner=inner)

    def signature(self, *inputs: Spec) -> Signature:
        x, axis, labels = inputs[0], self.rule.axis, tuple(range(inputs[0].ndim))
        axes = (*[labels] * (len(inputs) - 1), replace_at(labels, axis, self._before) + (None,) * self.rule.packs)
        return Signature(axes, labels, x.shape, x.dtype, None, {axis: x.chunks[axis]})

    def forward(self, xp: Namespace, place: Place, *inputs: Array) -> Array:
        rule, axis, results = self.rule, self.rule.axis, []
        for j, before, _ in self._before.parts(*place.output[axis]):
            operands = [span_of(x, axis, (self.edges[j], self.edges[j + 1]), place.output[axis]) for x in inputs[:-1]]
            carried = span_of(inputs[-1], axis, before, place.inputs[-1][axis]) if before[0] < before[1] else None
            results.append(rule.over(xp, operands, carried))
        return results[0] if len(results) == 1 else xp.concatenate(results, axis)


@dataclass(frozen=True)
class BlockTotals(Op):
    """The last value of a scan of each block on its own.

    They come `together` in one chunk, as a reduction that can be fused with the ops before it; or else in one each.
    """

    rule: ScanRule
    edges: Edges
    together: bool
    positional = fixed_chunks = True

    def signature(self, *operands: Spec) -> Signature:
        x, axis, count = operands[0], self.rule.axis, len(self.edges) - 1
        labels, shape = tuple(range(x.ndim)), replace_at(x.shape, axis, count) + (2,) * self.rule.packs
        output, dtype = labels + (None,) * self.rule.packs, self._dtype(x.dtype)
        if self.together:
            return Signature((labels,) * len(operands), replace_at(output, axis, None), shape, dtype, "add")
        inputs = (replace_at(labels, axis, Blocks(axis, outer=tuple(range(count + 1)), inner=self.edges)),)
        return Signature(inputs * len(operands), output, shape, dtype, None, {axis: (1,) * count})

    def _dtype(self, operands: DType) -> DType:
        return FLOAT64 if self.rule.packs else operands

    def forward(self, xp: Namespace, place: Place, *operands: Array) -> Array:
        axis, result = self.rule.axis, xp.zeros(place.shape, self._dtype(operands[0].dtype))
        if result.dtype.kind == "f":
            result = -result  # adding plus zero would change a total of minus zero
        held = place.inputs[0][axis]
        for j, bounds, _ in Blocks(axis, outer=self.edges, inner=self.edges).parts(*held):
            total = self.rule.total(xp, *(span_of(x, axis, bounds, held) for x in operands))
            span_of(result, axis, (j, j + 1), place.output[axis])[...] = total
        return result


def scan(rule: ScanRule, x: Node, *factor: Node) -> Node:
    """Record the scan of `x` by `rule`. Only a linear recurrence has a `factor`."""
    operands = [x, *(layout_like(node, x.spec) for node in factor)]
    if not x.spec.splits(rule.axis):
        return apply(Scan(rule), *operands)
    edges, plain = x.spec.edges[rule.axis], [detach(node) for node in operands]
    count, rows = len(edges) - 1, max(sizes_of(edges))
    row_bytes = chunk_bytes(x.spec) // rows
    # Each chunk then makes an array of all the totals, which must cost little beside the chunk itself.
    together = count * GROUP_ROWS <= rows or count * row_bytes <= _SMALL_TOTALS
    if not together and count * GROUP_ROWS > 2 * edges[-1]:
        return apply(Scan(rule), *operands)
    totals = [apply(BlockTotals(rule, edges, together), *plain)]
    totals += [apply(BlockTotals(rule.of("multiply"), edges, together), node) for node in plain[1:]]
    over_totals = PackedScanRule(rule.kind, rule.axis, rule.backwards) if rule.packs else rule
    return apply(BlockScan(rule, edges), *operands, scan(over_totals, *totals))


def _delayed(rule: ScanRule, x: Node, first: object) -> Node:
    """`x` shifted by one position in the direction of the scan, in the same chunks, with `first` before it."""
    spec, axis = x.spec, rule.axis
    if not spec.size:
        return x
    front = fill_with(first, Spec.of(replace_at(x.shape, axis, 1), x.dtype, replace_at(spec.chunks, axis, (1,))))
    kept = range(x.shape[axis])
    parts = [slice_axis(x, axis, kept[1:]), front] if rule.backwards else [front, slice_axis(x, axis, kept[:-1])]
    return concatenate(parts, axis, spec.chunks[axis])
