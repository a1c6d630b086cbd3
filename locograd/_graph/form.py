"""Shape inference: from an op and its input specs to the shape, dtype and chunks of its result."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import lru_cache
from math import gcd

from locograd._base.chunks import Edges, sizes_of
from locograd._base.dtypes import COMPLEXES
from locograd._base.errors import UnsupportedTypeError
from locograd._graph.op import Op
from locograd._graph.signature import Axis, Label, Signature, Spec, Window


@dataclass(frozen=True, eq=False)
class Form:
    """An op bound to input specs. Nodes with the same op and specs share one, so plan keys compare it by identity."""

    op: Op
    signature: Signature
    spec: Spec
    lengths: dict[Label, int]  # of each label that may be chunked
    splits: dict[Label, Edges]  # of each label that is chunked, those of the largest input first

    @property
    def is_partial(self) -> bool:
        """Whether a reduced axis is chunked, so that chunks give partial results that must still be combined."""
        return any(label not in self.signature.output for label in self.splits)


@lru_cache(maxsize=1 << 14)
def form_of(op: Op, specs: tuple[Spec, ...]) -> Form:
    if op.real_only and any(spec.dtype in COMPLEXES for spec in specs):
        raise UnsupportedTypeError(f"{op.name} is not defined for complex values; take .real, .imag or abs() first")
    signature = op.signature(*specs)
    lengths = _label_lengths(signature, specs)
    # The largest input decides, so that it is the smaller ones that move.
    order = sorted(range(len(specs)), key=lambda i: (-specs[i].size, -sum(map(len, specs[i].edges))))

    splits: dict[Label, Edges] = {}
    inherited: dict[Label, tuple[int, ...]] = {}
    for i in order:
        for axis, chunks, edges in zip(signature.inputs[i], specs[i].chunks, specs[i].edges, strict=True):
            label = axis.label if isinstance(axis, Window) else axis
            if label is None or label not in lengths or label in splits:
                continue
            length = lengths[label]
            if len(edges) > 2 and len(split := _edges_of_label(axis, edges, length)) > 2:
                splits[label] = split
                inherited.pop(label, None)
            if not isinstance(axis, Window) and edges[-1] == length and len(chunks) > 1:
                inherited[label] = chunks

    result = []
    for position, (label, length) in enumerate(zip(signature.output, signature.shape, strict=True)):
        if position in signature.chunks:
            result.append(signature.chunks[position])
        elif label in inherited and length == lengths[label]:
            result.append(inherited[label])  # empty chunks included
        elif label in splits:
            result.append(sizes_of([edge * length // lengths[label] for edge in splits[label]]))
        else:
            result.append((length,))

    locales = signature.locales
    if locales is None:
        locales = next((specs[i].locales for i in order if specs[i].locales), None)
    spec = Spec.of(signature.shape, signature.dtype, tuple(result), locales or None)
    for position in signature.chunks:
        label = signature.output[position]
        if label is not None and spec.splits(position):
            splits[label] = spec.edges[position]
        elif label is not None:
            splits.pop(label, None)
    return Form(op, signature, spec, lengths, splits if spec.size else {})


def _edges_of_label(axis: Axis, edges: Edges, length: int) -> Edges:
    """Where to split a label of `length` so that its chunks line up with those of an input's axis."""
    if isinstance(axis, Window):
        inner = sorted(map(axis.edge, edges[1:-1]))
    elif length == edges[-1]:
        return edges
    else:
        inner = [edge * length // edges[-1] for edge in edges[1:-1]]
    return (0, *dict.fromkeys(inner[bisect_right(inner, 0) : bisect_left(inner, length)]), length)


def _label_lengths(signature: Signature, specs: tuple[Spec, ...]) -> dict[Label, int]:
    lengths: dict[Label, int] = {}
    shapes = (*(spec.shape for spec in specs), signature.shape)
    for axes, shape in zip((*signature.inputs, signature.output), shapes, strict=True):
        for axis, length in zip(axes, shape, strict=True):
            if axis is not None and not isinstance(axis, Window):
                lengths[axis] = gcd(lengths.get(axis, 0), length)
    return {
        label: length
        for label, length in lengths.items()
        if length and (signature.combine or label in signature.output)
    }
