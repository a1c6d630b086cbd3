"""Makes the batch size dynamic. Of graphs built for several sizes, each constant that differs becomes a formula."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from locograd._base.dtypes import FLOAT32, FLOATS, INT64
from locograd._base.modes import in_context_copy
from locograd.onnx._export.builder import ExportError, GraphBuilder, NodeSpec
from locograd.onnx._types import Known

_ADVICE = "With batch_axis=None the model is exported for the example's sizes only"


def generalise(graphs: Sequence[GraphBuilder], sizes: Sequence[int], source: str, axis: int) -> None:
    """Makes the first graph serve every batch size, which it reads from `axis` of the input `source`."""
    first = graphs[0]
    for other in graphs[1:]:
        for own, theirs in zip_longest(first.onnx_nodes, other.onnx_nodes):
            if own != theirs:
                about = (first if own else other).made_by[(own or theirs).outputs[0]]
                raise ExportError(f"export: from {about} on, the ops themselves change with the batch size. {_ADVICE}")
    later, first.onnx_nodes, constants = first.onnx_nodes, [], list(first.constants)
    formulas = _Formulas(first, np.array(sizes), source, axis)
    for name in constants:
        values = [graph.constants[name] for graph in graphs]
        if all(_are_equal(value, values[0]) for value in values[1:]):
            continue
        if (formula := formulas.of(values)) is None:
            raise ExportError(
                f"export: a constant of {first.made_by[name]} follows the batch size by no simple formula. {_ADVICE}"
            )
        del first.constants[name]
        first.onnx_nodes.append(NodeSpec("Identity", (formula,), (name,), {}))
    first.onnx_nodes += later


def _are_equal(first: Known, second: Known) -> bool:
    return first is second or (first.shape == second.shape and first.tobytes() == second.tobytes())


class _Formulas:
    """Fits a formula in the batch size to a constant's values, and adds the nodes that compute it."""

    def __init__(self, graph: GraphBuilder, sizes: Known, source: str, axis: int) -> None:
        self._graph, self._sizes = graph, sizes
        self._batch = graph.add("Gather", graph.add("Shape", source), graph.constant(axis))
        self._found: dict[tuple[object, ...], str | None] = {}

    def of(self, values: Sequence[Known]) -> str | None:
        """The name of a value that is each of `values` at its batch size."""
        key = tuple((value.dtype, value.shape, value.tobytes()) for value in values)
        if key not in self._found:
            if any(value.shape != values[0].shape for value in values):
                self._found[key] = self._batch_shaped(values)
            else:
                self._found[key] = self._polynomial(np.stack(values)) or self._power(np.stack(values))
        return self._found[key]

    @in_context_copy
    def _polynomial(self, values: Known) -> str | None:
        """Fits a quadratic with whole coefficients, for lengths and counts. Three sizes fix it; the others test it."""
        table, powers = values.reshape(len(values), -1), np.vander(self._sizes, 3)
        with np.errstate(all="ignore"):
            terms = np.linalg.solve(powers[:3], table[:3].astype(float) - table[0].astype(float)).round().astype(INT64)
            terms[2] += table[0].astype(INT64)
        if not np.array_equal((powers @ terms).astype(table.dtype), table):
            return None
        graph, (square, slope, offset) = self._graph, terms.reshape(3, *values.shape[1:])
        factor = graph.constant(slope)
        if square.any():
            factor = graph.add("Add", factor, graph.add("Mul", self._batch, graph.constant(square)))
        total = graph.add("Add", graph.add("Mul", self._batch, factor), graph.constant(offset))
        return total if values.dtype == INT64 else graph.cast(total, values.dtype)

    def _power(self, values: Known) -> str | None:
        """Fits a power of the batch size, for factors such as one over it or over its root."""
        if values.dtype not in FLOATS:
            return None
        graph, wide = self._graph, FLOAT32 if values.dtype.itemsize < 4 else values.dtype
        for exponent in (1, -1, 0.5, -0.5, 2, -2):
            factors = values.astype(float) / self._sizes.reshape(-1, *[1] * (values.ndim - 1)) ** float(exponent)
            if np.allclose(factors, factors[0], rtol=4 * np.finfo(wide).eps, atol=0):
                power = graph.add("Pow", graph.cast(self._batch, wide), graph.constant(exponent, wide))
                return graph.cast(graph.add("Mul", power, graph.constant(factors[0], wide)), values.dtype)
        return None

    def _batch_shaped(self, values: Sequence[Known]) -> str | None:
        """Fits an array whose shape follows the batch: the same in each row, or counting from zero."""
        graph, first = self._graph, values[0]
        if any(value.ndim != first.ndim for value in values):
            return None
        shape = self.of([np.array(value.shape, INT64) for value in values])
        lengths = zip(*(value.shape for value in values), strict=True)
        row = first[tuple(slice(None if len(set(seen)) == 1 else 1) for seen in lengths)]
        if shape and all(_are_equal(value, np.broadcast_to(row, value.shape)) for value in values):
            return graph.add("Expand", graph.constant(row, None), shape)
        if shape and all(np.array_equal(value.ravel(), np.arange(value.size)) for value in values):
            count = graph.add("ReduceProd", shape, keepdims=0)
            numbers = graph.add("Range", graph.constant(0), count, graph.constant(1))
            return graph.cast(graph.add("Reshape", numbers, shape), first.dtype)
        return None
