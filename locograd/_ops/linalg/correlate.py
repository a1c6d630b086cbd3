"""The correlation of two vectors, whose gradients are correlations too."""

from dataclasses import dataclass

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.errors import ShapeError
from locograd._graph import Node, Op, Place, Signature, Spec, Window, apply
from locograd._ops.linalg.matrices import NEITHER, Gradients
from locograd._ops.movement.slicing import flip_axis
from locograd._ops.summation import total_dtype

_MOST_PRODUCTS = 1 << 20  # that are held at a time


@dataclass(frozen=True)
class Correlate(Op):
    """``out[i] = sum(x[i + k + offset] * w[k])`` over the `k` for which both exist, for `i` below `length`.

    Either `w` is in one chunk, or, with `long_weights`, the result is. `gradients` is as in `matrices`. Leading
    axes, which `vmap` adds, make a stack of vectors.
    """

    offset: int
    length: int
    long_weights: bool = False
    gradients: Gradients = NEITHER
    positional = True

    def signature(self, x: Spec, w: Spec) -> Signature:
        if x.shape[:-1] != w.shape[:-1]:
            raise ShapeError(f"correlate: shapes {x.shape} and {w.shape} differ in their leading axes")
        stack, shape = tuple(range(x.ndim - 1)), (*x.shape[:-1], self.length)
        if self.long_weights:
            window = Window("k", 1, self.offset, self.length)
            return Signature(((*stack, window), (*stack, "k")), (*stack, None), shape, x.dtype, "add")
        window = Window("i", 1, self.offset, w.shape[-1])
        return Signature(((*stack, window), (*stack, None)), (*stack, "i"), shape, x.dtype)

    def forward(self, xp: Namespace, place: Place, x: Array, w: Array) -> Array:
        result = xp.empty(place.shape, x.dtype)
        for line in np.ndindex(place.shape[:-1]):
            result[line] = self._of_vectors(xp, place, x[line], w[line])
        return result

    def _of_vectors(self, xp: Namespace, place: Place, x: Array, w: Array) -> Array:
        first, (start, stop), first_weight = place.output[-1][0], place.inputs[0][-1], place.inputs[1][-1][0]
        origin, dtype = first + first_weight + self.offset, total_dtype(x.dtype, len(w))
        padded, weights = xp.zeros((place.shape[-1] + len(w) - 1,), dtype), w.astype(dtype, copy=False)
        low, high = max(start - origin, 0), min(stop - origin, len(padded))
        if low < high:
            padded[low:high] = x[low + origin - start : high + origin - start]
        if not xp.on_device:  # CuPy's may take an FFT, which would spread a NaN everywhere
            result = xp.correlate(padded, weights.conj())  # which conjugates them again
            if not xp.isnan(result).any() or (not any(self.gradients) and xp.isfinite(weights).all()):
                return result.astype(x.dtype, copy=False)
        return self._term_by_term(xp, padded, weights, low, high).astype(x.dtype, copy=False)

    def _term_by_term(self, xp: Namespace, padded: Array, w: Array, low: int, high: int) -> Array:
        """Leaves out the padding and the zeros of gradients, which would make NaN of an infinity or keep a NaN."""
        result, positions = xp.empty((len(padded) - len(w) + 1,), w.dtype), xp.arange(len(padded))
        counts = (positions >= low) & (positions < high)
        counts = counts & (padded != 0) if self.gradients[0] else counts
        shape, step = (len(result), len(w)), max(_MOST_PRODUCTS // len(w), 1)
        windows, counted = (xp.lib.stride_tricks.as_strided(v, shape, v.strides * 2) for v in (padded, counts))
        for row in range(0, len(result), step):
            rows = slice(row, row + step)
            wanted = counted[rows] & (w != 0) if self.gradients[1] else counted[rows]
            result[rows] = xp.where(wanted, windows[rows] * w, xp.zeros((), w.dtype)).sum(1, dtype=w.dtype)
        return result

    def backward(self, grad: Node, out: Node, x: Node, w: Node) -> tuple[Node, Node]:
        first, second = self.gradients
        long, short, gradients = (w, grad, (second, True)) if self.long_weights else (grad, w, (True, second))
        of_x = Correlate(1 - short.shape[-1] - self.offset, x.shape[-1], False, gradients)
        of_w = Correlate(self.offset, w.shape[-1], not self.long_weights, (first, True))
        return apply(of_x, long, flip_axis(short, short.ndim - 1)), apply(of_w, x, grad)
