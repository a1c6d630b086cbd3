"""`einsum`, carried out as diagonals, sums, and products of two operands at a time."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import reduce
from itertools import combinations
from math import prod
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from locograd._base.dtypes import accumulator, as_dtype
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function
from locograd._graph import Node
from locograd._ops.linalg.contract import Labels, contract
from locograd._ops.math.elementwise import cast, promoted
from locograd._ops.movement.halos import diagonal
from locograd._ops.movement.shape import reshape, transpose, without_axes
from locograd._ops.reductions import reduce as reductions
from locograd._tensor.tensor import Tensor, convert, node_of, view_of
from locograd._tensor.views import ReadOnlyView

_LETTERS = ascii_uppercase + ascii_lowercase
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """An operand, and a label for each axis: a letter's code, or under an ellipsis a number counted back from -1."""

    node: Node
    labels: Labels


@array_function(positional)
def einsum(*operands: Any, dtype: Any = None, optimize: Any = None) -> Tensor:
    """Einstein summation, in either of NumPy's notations.

    Operands are always multiplied in pairs, those with the smallest product first, whatever `optimize` says.

    Examples
    --------
    >>> lg.einsum("ii", lg.eye(3, chunks=2)).item()
    3.0
    """
    subscripts, *arrays = operands if operands and isinstance(operands[0], str) else _from_sublists(operands)
    terms, output = _parse_subscripts(subscripts, [node_of(array) for array in arrays])
    lengths = _lengths(subscripts, terms)
    nodes = (term.node for term in terms)
    result = reduce(lambda a, b: cast(b, promoted(a, b)), nodes).dtype if dtype is None else as_dtype(dtype)
    wide = accumulator(result)
    terms = [_simplify(_Term(cast(convert(node, result), wide), labels), lengths) for node, labels in terms]

    def labels_to_keep(*used: int) -> set[int]:
        return {*output, *(label for i, term in enumerate(terms) if i not in used for label in term.labels)}

    def product_labels(pair: tuple[int, int]) -> Labels:
        kept = labels_to_keep(*pair)
        return tuple(dict.fromkeys(label for i in pair for label in terms[i].labels if label in kept))

    terms = [_sum_unused(term, labels_to_keep(i)) for i, term in enumerate(terms)]
    while len(terms) > 1:
        pair = min(combinations(range(len(terms)), 2), key=lambda two: prod(lengths[a] for a in product_labels(two)))
        labels = product_labels(pair) if len(terms) > 2 else output
        second, first = terms.pop(pair[1]), terms.pop(pair[0])
        terms.append(_Term(contract(*first, *second, labels), labels))
    node, labels = terms[0]
    node = cast(transpose(node, [labels.index(label) for label in output]), result)
    if len(arrays) == 1 and dtype is None and len(output) == len(lengths):  # NumPy gives a view if nothing is summed
        return view_of(arrays[0], node, ReadOnlyView("einsum"))
    return Tensor(node)


def _from_sublists(operands: Sequence[Any]) -> list[Any]:
    def as_letters(sublist: Any) -> str:
        if not all(item is Ellipsis or 0 <= item < len(_LETTERS) for item in sublist):
            raise ArgumentError(f"einsum: the labels {sublist} must lie in [0, {len(_LETTERS)})")
        return "".join("..." if item is Ellipsis else _LETTERS[item] for item in sublist)

    if len(operands) < 2:
        raise ArgumentError("einsum takes subscripts and at least one operand")
    output = "->" + as_letters(operands[-1]) if len(operands) % 2 else ""
    return [",".join(map(as_letters, operands[1::2])) + output, *operands[:-1:2]]


def _parse_subscripts(subscripts: str, nodes: Sequence[Node]) -> tuple[list[_Term], Labels]:
    def labels_of(text: str, ndim: int | None, hidden: int = 0) -> Labels:
        if not (match := _TERM.fullmatch(text)):
            raise ArgumentError(f"einsum: {text!r} in {subscripts!r} is not letters with at most one '...'")
        before, dots, after = match.groups()
        hidden = hidden if ndim is None else ndim - len(before + after)
        if hidden < 0 or (hidden and not dots):
            shapes = " and ".join(str(node.shape) for node in nodes)
            raise ShapeError(f"einsum: {text!r} in {subscripts!r} has the wrong number of axes for shapes {shapes}")
        return (*map(ord, before), *range(-hidden, 0), *map(ord, after))

    inputs, arrow, result = subscripts.replace(" ", "").partition("->")
    if inputs.count(",") + 1 != len(nodes):
        raise ArgumentError(f"einsum: {subscripts!r} is for {inputs.count(',') + 1} operands, not {len(nodes)}")
    terms = [_Term(node, labels_of(text, node.ndim)) for text, node in zip(inputs.split(","), nodes, strict=True)]
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        return terms, tuple(sorted(label for label, count in counts.items() if label < 0 or count == 1))
    output = labels_of(result, None, sum(label < 0 for label in counts))
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise ArgumentError(f"einsum: the output of {subscripts!r} repeats a label, or has one that no operand has")
    return terms, output


def _lengths(subscripts: str, terms: Sequence[_Term]) -> dict[int, int]:
    lengths: dict[int, int] = {}
    for node, labels in terms:
        for label, length in zip(labels, node.shape, strict=True):
            known, own = lengths.get(label, 1), node.shape[labels.index(label)]
            if length != own or (known != length and 1 not in (known, length)):
                shapes = " and ".join(str(term.node.shape) for term in terms)
                other = own if length != own else known
                raise ShapeError(f"einsum: shapes {shapes} disagree under {subscripts!r}: {other} != {length}")
            lengths[label] = length if known == 1 else known
    return lengths


def _simplify(term: _Term, lengths: dict[int, int]) -> _Term:
    """Without repeated labels, and without the axes that are broadcast."""
    node, labels = term
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        node = diagonal(node, 0, first, second)
        labels = (*(label for axis, label in enumerate(labels) if axis not in (first, second)), repeated[0])
    kept = tuple(label for label, length in zip(labels, node.shape, strict=True) if length == lengths[label])
    return _Term(reshape(node, [lengths[label] for label in kept]), kept)


def _sum_unused(term: _Term, wanted: Collection[int]) -> _Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in wanted)
    node = without_axes(reductions.reduce("add", term.node, axes), axes)
    return _Term(node, tuple(label for label in term.labels if label in wanted))
