"""A few numbers that tell a loader's data from other data, wherever it is stored and however it is chunked."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from locograd._base.dtypes import COMPLEXES, FLOAT64, INEXACT
from locograd._data.loader import DataLoader
from locograd._functions.elementwise import arcsinh, isfinite, isnan, sign, sqrt, where
from locograd._functions.manipulation import stack
from locograd._graph import Node, topological
from locograd._ops.indexing.gather import Take
from locograd._ops.indexing.selection import TakeRising
from locograd._ops.movement.slicing import Slice
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._tensor.evaluation import evaluate
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor
from locograd._train.batches import Loader

_SAMPLED_ROWS = 16
_LARGEST_READ_WHOLE = 1 << 22  # elements
_ROUNDING, _ROUNDING_OF_SUMS = 1 << 7, 1 << 16  # units in the last place, by which the same data may differ
_LEAST_TOLERANCE, _MOST_TOLERANCE = 1e-10, 1e-2


def fingerprint(loader: Loader) -> list[dict[str, Any]]:
    """For each tensor: its type, and summaries of some rows, of the rows' choice and, if that is cheap, of all."""
    if not isinstance(loader, DataLoader):
        return [entry for sample in loader.samples() for entry in fingerprint(sample)]
    rows = loader._spread_rows(_SAMPLED_ROWS)
    chosen = {"selection": digests} if (digests := loader._digests()) else {}
    entries: list[dict[str, Any]] = []
    wanted: list[tuple[dict[str, Any], str, Node]] = []
    with no_grad():
        for node, sample in zip(loader._inputs, loader._sample(rows), strict=True):
            behind = topological([node])
            entry = {"type": f"{node.dtype} of shape {node.shape}", "tolerance": _tolerance(behind)}
            entries.append(entry | {"slices": _slices(behind)} | chosen)
            if node.tracked or not node.spec.size:  # its values are trained
                continue
            parts = {"sample": sample._node, **({"whole": node} if _is_cheap(behind) else {})}
            parts |= {f"indices {i}": indices for i, indices in enumerate(_row_indices(behind))}
            wanted += [(entries[-1], name, _summary(Tensor(part))._node) for name, part in parts.items()]
    for (entry, name, _), summary in zip(wanted, evaluate([item[2] for item in wanted])[0], strict=True):
        entry[name] = summary.tolist()
    return entries


def data_differences(label: str, saved: Sequence[Any] | None, own: Sequence[Any] | None) -> list[str]:
    if saved is None or own is None:
        return [f"{label} is given {'here' if saved is None else 'there'} only"] * (saved is not own)
    if len(saved) != len(own):
        return [f"{label} has {len(saved)} tensors there and {len(own)} here"]
    chosen: list[dict[str, str]] = [entries[0].get("selection", {}) if entries else {} for entries in (saved, own)]
    if other := [name for name in chosen[0] | chosen[1] if chosen[0].get(name) != chosen[1].get(name)]:
        return [f"{label} has other {' and '.join(other)}"]
    differences = []
    for number, (there, here) in enumerate(zip(saved, own, strict=True)):
        if there["type"] != here["type"]:
            differences.append(f"tensor {number} of {label} is {there['type']} there and {here['type']} here")
        elif not _has_same_values(there, here):
            differences.append(f"tensor {number} of {label} has other rows or values")
    return differences


def _has_same_values(there: Mapping[str, Any], here: Mapping[str, Any]) -> bool:
    def is_close(name: str, tolerance: float) -> bool:
        return bool(np.abs(np.subtract(there[name], here[name])).max() <= tolerance * there[name][0])

    shared = there.keys() & here.keys()
    if not all(is_close(name, max(there["tolerance"], here["tolerance"])) for name in shared & {"sample", "whole"}):
        return False
    if "whole" in shared:
        return True
    # Neighbouring folds may differ only between the rows of the sample.
    if len(there["slices"]) == len(here["slices"]) > 1 and there["slices"] != here["slices"]:
        return False
    return all(is_close(name, _LEAST_TOLERANCE) for name in shared if name.startswith("indices"))


def _summary(values: Tensor) -> Tensor:
    """The norm and two random projections. Unlike a checksum, they bear rounding, and add up over any chunks."""
    x = (stack([values.real, values.imag], -1) if values.dtype in COMPLEXES else values).astype(FLOAT64)
    x = where(isfinite(x), arcsinh(x), where(isnan(x), math.e, sign(x) * math.pi))  # a fill value must not drown all
    with STREAM.seeded(0):
        bits = Tensor(STREAM.bits(x.shape))
    weights = (half.astype(FLOAT64) / 2**31 - 1 for half in (bits >> 32, bits & 0xFFFFFFFF))
    return stack([sqrt((x * x).sum()), *((x * each).sum() for each in weights)])


def _tolerance(nodes: Sequence[Node]) -> float:
    persisted = [node for node in nodes if isinstance(node.payload, DistributedArray) and not node.payload.is_given]
    floats = [node for node in nodes if node.dtype in INEXACT and node.inputs] + [*persisted, nodes[-1]]
    unit = max((_unit(node) for node in floats if node.dtype in INEXACT), default=0.0)
    has_sums = any(node.form.signature.combine and not isinstance(node.op, Take) for node in floats)
    has_sums |= bool(persisted)  # nothing says how those were made
    return min(max(unit * (_ROUNDING_OF_SUMS if has_sums else _ROUNDING), _LEAST_TOLERANCE), _MOST_TOLERANCE)


def _unit(node: Node) -> float:
    return float(np.finfo(node.dtype).eps) if node.dtype.itemsize > 2 else _MOST_TOLERANCE


def _is_cheap(nodes: Sequence[Node]) -> bool:
    """Whether computing the last of them reads no more chunks than a sample may."""
    chunks = 0
    for node in nodes:
        if node.op.reads_storage:
            stored = getattr(node.inputs[0].payload, "stored_chunks", None) if node.inputs else None
            chunks += -(-node.shape[0] // max(stored[0], 1)) if stored else math.prod(map(len, node.spec.chunks))
    return chunks <= _SAMPLED_ROWS and all(node.spec.size <= _LARGEST_READ_WHOLE for node in nodes)


def _slices(nodes: Sequence[Node]) -> list[list[int]]:
    return [
        [int(node.inputs[1].payload) if op.start is None else op.start, op.step, op.length]
        for node in nodes
        if isinstance(op := node.op, Slice) and op.axis == 0
    ]


def _row_indices(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if isinstance(op := node.op, Take | TakeRising) and op.axis == 0 and _is_cheap(topological(node.inputs[1:])):
            yield node.inputs[1]
