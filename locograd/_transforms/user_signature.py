"""Parses the signature of an `lg.Op`, such as ``"ik,kj->ij combine=add"``, into the planner's `Signature`."""

import re
from collections.abc import Sequence

import numpy as np

from locograd._base.dtypes import as_dtype
from locograd._base.errors import ArgumentError, ShapeError
from locograd._graph import Label, Signature, Spec

_COMBINERS = ("add", "multiply", "maximum", "minimum", "logaddexp", "logical_and", "logical_or")


def parse_signature(name: str, text: str, specs: Sequence[Spec]) -> Signature:
    match = re.fullmatch(
        r"([a-zA-Z.,]*)->([a-zA-Z.]*)((?:\s+\w+=\w+)*)", re.sub(r"\s*(,|->(?!\s*\w+=))\s*", r"\1", text.strip())
    )
    if not match:
        raise ArgumentError(f"{name}: {text!r} is no signature; one looks like 'ik,kj->ij combine=add'")
    operands, options = match[1].split(","), dict(item.split("=") for item in match[3].split())
    if len(operands) != len(specs):
        raise ArgumentError(f"{name}: its signature {text!r} takes {len(operands)} inputs, not {len(specs)}")
    combine = options.pop("combine", None)
    whole: set[Label] = set(options.pop("whole", ""))
    dtype = as_dtype(options.pop("dtype", None) or np.result_type(*(spec.dtype for spec in specs)))
    if combine not in (None, *_COMBINERS) or not all(len(key) == 1 and n.isdigit() for key, n in options.items()):
        raise ArgumentError(f"{name}: {text!r} may have whole, dtype, lengths, and combine of {', '.join(_COMBINERS)}")

    inputs = [_labels(name, labels, spec.ndim) for labels, spec in zip(operands, specs, strict=True)]
    lengths: dict[Label, int] = {label: int(length) for label, length in options.items()}
    for labels, spec in zip(inputs, specs, strict=True):
        for label, length in zip(labels, spec.shape, strict=True):
            broadcasts = isinstance(label, int) and 1 in (length, lengths.get(label))
            if lengths.setdefault(label, length) != length and not broadcasts:
                listed = " and ".join(str(spec.shape) for spec in specs)
                raise ShapeError(f"{name}: shapes {listed} disagree with {text!r}: {lengths[label]} != {length}")
            lengths[label] = length if lengths[label] == 1 else lengths[label]
    batch = sum(isinstance(label, int) for label in lengths)
    output = _labels(name, match[2], len(match[2].replace("...", "")) + batch * ("..." in match[2]))
    if unknown := set(output) - set(lengths):
        raise ArgumentError(f"{name}: {text!r} does not say how long {', '.join(map(str, unknown))} is")
    # Nothing tells a chunk where it lies along a new label, and an axis cannot follow a label twice.
    whole |= set(options) | {label for labels in (*inputs, output) for label in labels if labels.count(label) > 1}
    return Signature(
        tuple(
            tuple(
                None if label in whole or n != lengths[label] else label
                for label, n in zip(labels, spec.shape, strict=True)
            )
            for labels, spec in zip(inputs, specs, strict=True)
        ),
        tuple(None if label in whole else label for label in output),
        tuple(lengths[label] for label in output),
        dtype,
        combine,
    )


def _labels(name: str, text: str, ndim: int) -> list[Label]:
    """The axes of an ellipsis are numbered from their end, so that they broadcast."""
    before, ellipsis, after = text.partition("...")
    hidden = ndim - len(before + after)
    if "." in before + after or hidden < 0 or (hidden and not ellipsis):
        raise ShapeError(f"{name}: the labels {text!r} do not fit {ndim} dimensions")
    return [*before, *range(-hidden, 0), *after]
