"""Rewrites ``(errors * c).sum()`` as ``errors.sum() * c`` where `c`, a count or a constant, is alike for all rows."""

from collections import Counter
from typing import TypeAlias

from locograd._graph import Node
from locograd._ops.linalg.contract import Contract
from locograd._ops.math.elementwise import call, cast
from locograd._ops.movement.shape import reshape
from locograd._train.aggregation.batch_axes import BatchAxes
from locograd._train.aggregation.patterns import function_of, is_mean, is_widening, number_in, strip_views

Factor: TypeAlias = tuple[str, Node]  # "multiply" or "divide", and by what

_DEEPEST_FACTOR = 8  # ops within a sum


def without_factors(rows: BatchAxes, node: Node, factors: list[Factor], in_mean: bool, depth: int) -> Node:
    """`node` without its shared factors, which are appended to `factors`. A mean keeps its constants."""
    if depth and (node not in rows.axes or node in rows.batch or depth > _DEEPEST_FACTOR):
        return node
    function = function_of(node)
    if function in ("multiply", "divide") and not is_mean(node):
        for rest, factor in [node.inputs, node.inputs[::-1]][: 1 + (function == "multiply")]:
            is_shared = factor in rows.aggregated or (not in_mean and _is_a_number(factor))
            if is_shared and factor.spec.size == 1 and factor not in rows.axes and rest.shape == node.shape:
                factors.append((function, factor))
                return without_factors(rows, rest, factors, in_mean, depth + 1)
    if function in ("add", "subtract", "where"):
        return _without_common_factors(rows, node, factors, in_mean, depth)
    if function == "multiply" or (not depth and isinstance(node.op, Contract)):
        linear = len(node.inputs)
    else:
        linear = int(node.op.linear or is_widening(node) or function in ("divide", "negative"))
    inner = [without_factors(rows, source, factors, in_mean, depth + 1) for source in node.inputs[:linear]]
    return node if inner == list(node.inputs[:linear]) else node.with_inputs([*inner, *node.inputs[linear:]])


def _without_common_factors(rows: BatchAxes, node: Node, factors: list[Factor], in_mean: bool, depth: int) -> Node:
    """Takes out what both terms of a sum, or both choices of `where`, share. A zero has every factor."""
    terms: dict[Node, tuple[Node, list[Factor]]] = {}
    for term in node.inputs[-2:]:
        if number_in(term) != 0:
            own: list[Factor] = []
            terms[term] = without_factors(rows, term, own, in_mean, depth + 1), own
    lists = [own for _, own in terms.values()] or [[]]
    common = Counter(map(_identity, lists[0])) & Counter(map(_identity, lists[-1]))
    if not common:
        return node
    new = {}
    for term, (rest, own) in terms.items():
        left, taken = common.copy(), []
        for factor in own:
            left[_identity(factor)] -= 1
            if left[_identity(factor)] < 0:
                rest = cast(call(factor[0], rest, reshape(factor[1], ())), rest.dtype)
            else:
                taken.append(factor)
        new[term] = rest
    factors += taken
    return node.with_inputs([*node.inputs[:-2], *(new.get(term, term) for term in node.inputs[-2:])])


def _is_a_number(node: Node) -> bool:
    """An array of one element is none: it may be the weights of a batch of one row."""
    return number_in(source := strip_views(node)) is not None and not source.ndim


def _identity(factor: Factor) -> tuple[str, Node | float]:
    function, node = factor[0], strip_views(factor[1])
    return function, node if (number := number_in(node)) is None else number
