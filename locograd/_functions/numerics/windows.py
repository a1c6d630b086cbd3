"""Windows that taper a signal of `M` samples, in float64."""

import math
from typing import Any

from locograd._functions.creation import arange
from locograd._functions.dispatch.registry import export
from locograd._functions.elementwise import cos, sqrt
from locograd._functions.numerics.ufuncs import i0
from locograd._tensor.tensor import Tensor


def _offsets(count: int, chunks: Any) -> Tensor:
    """From -1 to 1."""
    return arange(1 - count, count, 2, chunks=chunks) / max(count - 1, 1)


@export
def bartlett(M: int, *, chunks: Any = None) -> Tensor:
    """The triangular window."""
    return 1 - abs(_offsets(M, chunks))


@export
def hanning(M: int, *, chunks: Any = None) -> Tensor:
    """The Hann window, a raised cosine."""
    return 0.5 + 0.5 * cos(math.pi * _offsets(M, chunks))


@export
def hamming(M: int, *, chunks: Any = None) -> Tensor:
    """The Hamming window."""
    return 0.54 + 0.46 * cos(math.pi * _offsets(M, chunks))


@export
def blackman(M: int, *, chunks: Any = None) -> Tensor:
    """The Blackman window."""
    angle = math.pi * _offsets(M, chunks)
    return 0.42 + 0.5 * cos(angle) + 0.08 * cos(2 * angle)


@export
def kaiser(M: int, beta: Any, *, chunks: Any = None) -> Tensor:
    """The Kaiser window, which is differentiable in `beta`."""
    return i0(sqrt(1 - _offsets(M, chunks) ** 2) * beta) / i0(beta)
