"""One graph for every batch size, out of drafts for a few: a constant that differs between them becomes a formula."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from locograd._base.dtypes import FLOAT32, FLOATS, INT64
from locograd._base.modes import in_context_copy
from locograd.onnx._export.builder import ExportError, GraphBuilder, NodeSpec
from locograd.onnx._types import Known

_ADVICE = "With batch_axis=None the model is exported for the example's sizes only"


def generalise(drafts: Sequence[GraphBuilder], sizes: Sequence[int], source: str, axis: int) -> None:
    """Make the first draft serve for all. The batch size is the length of an `axis` of the input `source`."""
    first = drafts[0]
    for other in drafts[1:]:
        for own, theirs in zip_longest(first.steps, other.steps):
            if own != theirs:
                about = (first if own else other).made_by[(own or theirs).outputs[0]]
                raise ExportError(f"export: from {about} on, the ops themselves change with the batch size. {_ADVICE}")
    later, first.steps, constants = first.steps, [], list(first.constants)
    formulas = _Formulas(first, np.array(sizes), source, axis)
    for name in constants:
        values = [draft.constants[name] for draft in drafts]
        if all(_are_equal(value, values[0]) for value in values[1:]):
            continue
        if (formula := formulas.of(values)) is None:
            raise ExportError(
                f"export: a constant of {first.made_by[name]} follows the batch size by no simple formula. {_ADVICE}"
            )
        del first.constants[name]
        first.steps.append(NodeSpec("Identity", (formula,), (name,), {}))
    first.steps += later


def _are_equal(first: Known, second: Known) -> bool:
    return first is second or (first.shape == second.shape and first.tobytes() == second.tobytes())


class _Formulas:
    def __init__(self, draft: GraphBuilder, sizes: Known, source: str, axis: int) -> None:
        self._draft, self._sizes = draft, sizes
        self._batch = draft.add("Gather", draft.add("Shape", source), draft.constant(axis))
        self._found: dict[tuple[object, ...], str | None] = {}

    def of(self, values: Sequence[Known]) -> str | None:
        """The name of a value that is each of `values` at its batch size."""
        key = tuple((value.dtype, value.shape, value.tobytes()) for value in values)
        if key not in self._found:
            if any(value.shape != values[0].shape for value in values):
                self._found[key] = self._growing(values)
            else:
                self._found[key] = self._polynomial(np.stack(values)) or self._power(np.stack(values))
        return self._found[key]

    @in_context_copy
    def _polynomial(self, values: Known) -> str | None:
        """Lengths and counts: at most quadratic, with whole coefficients. Three sizes fix it; the others test it."""
        table, powers = values.reshape(len(values), -1), np.vander(self._sizes, 3)
        with np.errstate(all="ignore"):
            steps = np.linalg.solve(powers[:3], table[:3].astype(float) - table[0].astype(float)).round().astype(INT64)
            steps[2] += table[0].astype(INT64)
        if not np.array_equal((powers @ steps).astype(table.dtype), table):
            return None
        draft, (square, slope, offset) = self._draft, steps.reshape(3, *values.shape[1:])
        factor = draft.constant(slope)
        if square.any():
            factor = draft.add("Add", factor, draft.add("Mul", self._batch, draft.constant(square)))
        total = draft.add("Add", draft.add("Mul", self._batch, factor), draft.constant(offset))
        return total if values.dtype == INT64 else draft.cast(total, values.dtype)

    def _power(self, values: Known) -> str | None:
        """Factors such as one over the batch size, or over its root."""
        if values.dtype not in FLOATS:
            return None
        draft, wide = self._draft, FLOAT32 if values.dtype.itemsize < 4 else values.dtype
        for exponent in (1, -1, 0.5, -0.5, 2, -2):
            factors = values.astype(float) / self._sizes.reshape(-1, *[1] * (values.ndim - 1)) ** float(exponent)
            if np.allclose(factors, factors[0], rtol=4 * np.finfo(wide).eps, atol=0):
                power = draft.add("Pow", draft.cast(self._batch, wide), draft.constant(exponent, wide))
                return draft.cast(draft.add("Mul", power, draft.constant(factors[0], wide)), values.dtype)
        return None

    def _growing(self, values: Sequence[Known]) -> str | None:
        """What NumPy made for the batch: the same for each row, or counting from zero."""
        draft, first = self._draft, values[0]
        if any(value.ndim != first.ndim for value in values):
            return None
        shape = self.of([np.array(value.shape, INT64) for value in values])
        row = first[
            tuple(
                slice(None if len(set(lengths)) == 1 else 1) for lengths in zip(*(v.shape for v in values), strict=True)
            )
        ]
        if shape and all(_are_equal(value, np.broadcast_to(row, value.shape)) for value in values):
            return draft.add("Expand", draft.constant(row, None), shape)
        if shape and all(np.array_equal(value.ravel(), np.arange(value.size)) for value in values):
            count = draft.add("ReduceProd", shape, keepdims=0)
            numbers = draft.add("Range", draft.constant(0), count, draft.constant(1))
            return draft.cast(draft.add("Reshape", numbers, shape), first.dtype)
        return None
