"""The axes along which threads may divide one call of an op."""

from typing import NamedTuple

from locograd._graph import Node, Window

MOST_THREADS = 64  # that share a call; its caller notes the helpers that it holds in one word


class Split(NamedTuple):
    """The axis of each input, and of the result, that has one label. A result without it is a sum over the label."""

    inputs: tuple[int | None, ...]
    output: int | None


def splits_of(node: Node) -> tuple[Split, ...]:
    """The labels that may be chunked, without halos or proportions. The largest value's first axes come first."""
    signature, values = node.form.signature, [*node.inputs, node]
    labelled = [*signature.inputs, signature.output]
    windows = {axis.label for axes in labelled for axis in axes if isinstance(axis, Window)}
    largest_first = sorted(range(len(values)), key=lambda i: -values[i].spec.size)
    splits = []
    for label in dict.fromkeys(axis for i in largest_first for axis in labelled[i]):
        if label is None or isinstance(label, Window) or label in windows or label not in node.form.lengths:
            continue
        *inputs, output = found = [axes.index(label) if label in axes else None for axes in labelled]
        lengths = {value.shape[axis] for value, axis in zip(values, found, strict=True) if axis is not None}
        is_plain = len(lengths) == 1 and all(axes.count(label) <= 1 for axes in labelled)
        if is_plain and (output is not None or signature.combine == "add"):
            splits.append(Split(tuple(inputs), output))
    return tuple(splits)
