"""Running totals of the leaves of batches' losses, and the loss and the gradient that follow from them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from locograd._base.dtypes import FLOAT64, double_of
from locograd._graph import Node
from locograd._graph.reference import evaluate_whole
from locograd._ops.layout import detach
from locograd._ops.math.elementwise import add, cast, divide, multiply, subtract
from locograd._ops.movement.shape import reshape
from locograd._ops.sources import literal
from locograd._tensor.tensor import Tensor
from locograd._train.aggregation.formula import (
    Leaf,
    LossParts,
    encode,
    is_one_ratio,
    leaves_needed_first,
    leaves_of,
    record_formula,
)

# For each formula, its "rows" and the "sums" of its leaves (of some, the means), as numbers, lists or tensors.
# They are never changed in place.
Totals: TypeAlias = Mapping[str, Mapping[str, Any]]

_MEAN_OF_ROWS = encode(((Leaf.MEAN, ("float64", ()), ()),))


def as_mean(total: Any, rows: int) -> Totals:
    """The totals of a mean over `rows`, of which only the sum is known."""
    return {_MEAN_OF_ROWS: {"rows": rows, "sums": [total / rows]}} if rows else {}


def unsplit_parts(loss: Node, rows: int, kind: str = Leaf.MEAN) -> LossParts:
    """The parts of a loss that is not split, but taken as one mean or one sum over the rows."""
    return LossParts(encode(((kind, ("float64", ()), ()),)), (reshape(loss, ()),), rows)


def client_value(leaf: Node) -> Any:
    return leaf.payload if isinstance(leaf.payload, np.ndarray) else None


def add_batch(totals: Totals, parts: LossParts, values: Sequence[Any]) -> Totals:
    """`totals` with one more batch. The `values` of its leaves are arrays or tensors."""
    if not parts.rows:
        return totals
    earlier = totals.get(parts.formula) or {"rows": 0, "sums": [0.0] * len(values)}
    sums, share = [], parts.rows / (earlier["rows"] + parts.rows)
    for (kind, _), total, value in zip(leaves_of(parts.formula), earlier["sums"], values, strict=True):
        value = value.astype(double_of(value.dtype))
        if kind == Leaf.MEAN:
            total, value = (total if isinstance(total, Tensor) else np.asarray(total)) * (1 - share), value * share
        elif kind != Leaf.SUM:
            # A divisor is kept as its moments.
            value = 1 / value if kind == Leaf.RECIPROCAL else np.asarray(value).item().real ** np.arange(3.0)
        total = total + value if isinstance(total, Tensor) else value + total
        sums.append(total if isinstance(total, Tensor) else total.tolist())
    return {**totals, parts.formula: {"rows": earlier["rows"] + parts.rows, "sums": sums}}


def record_total(totals: Totals, empty: float = float("nan")) -> Node:
    """The loss of all rows. If the formula changed between batches, each is scaled to all rows and weighted."""
    rows, terms = sum(group["rows"] for group in totals.values()), []
    for formula, group in totals.items():
        leaves = [_estimate(kind, total, group["rows"], rows) for kind, total in _with_kinds(formula, group)]
        terms.append(multiply(reshape(record_formula(formula, leaves, empty), ()), group["rows"] / rows))
    while len(terms) > 1:
        terms.append(add(terms.pop(), terms.pop()))
    return terms[0] if terms else literal(0, FLOAT64)


def total_loss(totals: Totals, empty: float = float("nan")) -> float:
    """The loss of all rows, computed on the client from totals that hold no tensors."""
    if (ratio := _one_ratio(totals)) and ratio[1]:
        return ratio[0] / ratio[1]
    return float(evaluate_whole([record_total(totals, empty)], client_value)[0])


def record_share(parts: LossParts, totals: Totals) -> Node:
    """A value whose gradients, added up over the batches, are those of their loss as one batch.

    Of `totals`, only the leaves that are `leaves_needed_first` are read.
    """
    if not parts.rows:
        return parts.leaves[0]
    if (ratio := _one_ratio(totals)) and ratio[1] and not parts.leaves[1].tracked:
        return divide(parts.leaves[0], ratio[1])
    group, rows = totals[parts.formula], sum(group["rows"] for group in totals.values())
    needed, leaves = leaves_needed_first(parts), []
    for number, ((kind, total), leaf) in enumerate(zip(_with_kinds(parts.formula, group), parts.leaves, strict=True)):
        own = leaf if kind == Leaf.MEAN else multiply(cast(leaf, double_of(leaf.dtype)), rows / parts.rows)
        if number in needed:
            estimate = _estimate(kind, total, group["rows"], rows)
            own = add(estimate, subtract(own, detach(own))) if own.tracked else estimate
        leaves.append(own)
    return multiply(reshape(record_formula(parts.formula, leaves), ()), parts.rows / rows)


def _one_ratio(totals: Totals) -> list[float] | None:
    """The numerator and denominator, if that is all the formula is. It saves recording the formula."""
    if len(totals) != 1 or not is_one_ratio(formula := next(iter(totals))):
        return None
    return [np.asarray(total).item() for total in totals[formula]["sums"]]


def _with_kinds(formula: str, group: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(kind, total) for (kind, _), total in zip(leaves_of(formula), group["sums"], strict=True)]


def _estimate(kind: str, total: Any, rows: int, all_rows: int) -> Node:
    """A leaf for `all_rows`, from its total over `rows` of them."""
    if kind == Leaf.DIVISOR:
        batches, first, second = total
        is_constant = math.isclose(batches * second, first**2, rel_tol=1e-12)
        return literal(first / batches if is_constant else first * all_rows / rows, FLOAT64)
    node = total._node if isinstance(total, Tensor) else literal(total, double_of(np.asarray(total).dtype))
    if kind == Leaf.MEAN:
        return node
    node = node if rows == all_rows else multiply(node, all_rows / rows)
    return node if kind == Leaf.SUM else divide(1, node)
