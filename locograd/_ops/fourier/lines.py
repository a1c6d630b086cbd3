"""The discrete Fourier transform of each line along an axis that is in one chunk."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import COMPLEXES, complex_dtype, real_dtype
from locograd._base.errors import ShapeError
from locograd._graph import KERNEL_FLOATS, Node, Op, Signature, Spec, apply
from locograd._ops.blocks import replace_at, span_of
from locograd._ops.layout import layout_like

Kind: TypeAlias = Literal["c2c", "r2c", "c2r"]
_TRANSPOSED: dict[Kind, Kind] = {"c2c": "c2c", "r2c": "c2r", "c2r": "r2c"}


@dataclass(frozen=True)
class Fft(Op):
    """``scale * sum(x[j] * exp(sign * 2j * pi * j * k / n))`` for each ``k``.

    "r2c" takes real values, and gives the ``n // 2 + 1`` frequencies that are not negative. "c2r" takes those, and
    gives the real part of the sum. With `doubled`, a frequency counts twice if it also stands for its negative. So
    the two are each other's transposes, and "c2c" is its own.
    """

    axis: int
    kind: Kind
    n: int
    sign: int
    scale: float = 1.0
    doubled: bool = False
    linear = handwritten = reads_lines = True
    kernel_dtypes = KERNEL_FLOATS | COMPLEXES
    waits = True  # cuFFT allocates when it makes a plan

    @property
    def taken(self) -> int:
        """The length of a line of its input."""
        return self.n // 2 + 1 if self.kind == "c2r" else self.n

    @property
    def given(self) -> int:
        """The length of a line of its result."""
        return self.n // 2 + 1 if self.kind == "r2c" else self.n

    @property
    def paired(self) -> tuple[int, int]:
        """The bounds of the frequencies that differ from their negatives."""
        return 1, (self.n + 1) // 2

    def signature(self, x: Spec) -> Signature:
        if x.shape[self.axis] != self.taken:
            raise ShapeError(f"fft: axis {self.axis} of shape {x.shape} is not of length {self.taken}")
        labels = replace_at(range(x.ndim), self.axis, None)
        dtype = real_dtype(x.dtype) if self.kind == "c2r" else complex_dtype(x.dtype)
        return Signature((labels,), labels, replace_at(x.shape, self.axis, self.given), dtype)

    def forward(self, xp: Namespace, x: Array) -> Array:
        if self.kind == "c2r":
            result = xp.fft.irfft(self._as_for_irfft(xp, x), self.n, self.axis, "forward")
        elif self.kind == "r2c":
            result = xp.fft.rfft(x, None, self.axis)
            if self.sign > 0:
                result = xp.conjugate(result)
            if self.doubled:
                span_of(result, self.axis, self.paired)[...] *= 2
        else:
            result = xp.fft.fft(x, None, self.axis) if self.sign < 0 else xp.fft.ifft(x, None, self.axis, "forward")
        return result if self.scale == 1 else result * self.scale

    def _as_for_irfft(self, xp: Namespace, x: Array) -> Array:
        """`irfft` has a positive sign, and doubles. cuFFT's also counts on the unpaired frequencies being real."""
        x = xp.conjugate(x) if self.sign < 0 else x.copy()
        if not self.doubled:
            span_of(x, self.axis, self.paired)[...] *= 0.5
        for bounds in ((0, 1), (self.paired[1], self.taken)):
            unpaired = span_of(x, self.axis, bounds)
            unpaired[...] = unpaired.real.copy()
        return x

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        # A seed may come cut along the axis, and would then be gathered.
        return (apply(replace(self, kind=_TRANSPOSED[self.kind]), layout_like(grad, out.spec)),)
