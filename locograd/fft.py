"""Differentiable discrete Fourier transforms, spelled as in NumPy.

Single precision stays single, half precision becomes single, and integers become double. A transform along a chunked
axis moves the chunking to another axis, and leaves it there.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from locograd._base.chunks import as_axis
from locograd._base.device import check_device
from locograd._base.dtypes import COMPLEXES, FLOAT64, FLOATS, as_dtype
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions import shifting
from locograd._functions.creation import new_tensor
from locograd._functions.dispatch.registry import like_numpys
from locograd._graph import Node
from locograd._ops.fourier.cut_axes import transform, transform_axes
from locograd._ops.fourier.lines import Fft, Kind
from locograd._ops.math.elementwise import call, cast, divide, multiply, subtract, where
from locograd._ops.sources import iota
from locograd._tensor.placement import LocaleChoice
from locograd._tensor.tensor import Tensor, node_of, operand_of

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
Integers: TypeAlias = Sequence[int] | None
_FORWARD, _INVERSE = -1, 1  # the sign of the exponent

_like_numpy = like_numpys(np.fft)


def _op(name: str, x: Node, kind: Kind, sign: int, n: int | None, axis: int, norm: Norm) -> Fft:
    axis = as_axis(axis, x.ndim)
    if kind == "r2c" and x.dtype in COMPLEXES:
        raise UnsupportedTypeError(f"{name} takes real values, not {x.dtype}; take the real part, or use fft")
    if n is None:
        n = 2 * (x.shape[axis] - 1) if kind == "c2r" else x.shape[axis]
    if (n := operator.index(n)) < 1:
        raise ArgumentError(f"{name}: a transform needs at least one point, but has {n} along axis {axis} of {x.shape}")
    if norm not in (None, "backward", "ortho", "forward"):
        raise ArgumentError(f"{name}: norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    scale = n**-0.5 if norm == "ortho" else 1 / n if (norm == "forward") == (sign == _FORWARD) else 1.0
    return Fft(axis, kind, n, sign, scale, doubled=kind == "c2r")


def _along_axis(name: str, a: Any, kind: Kind, sign: int, n: int | None, axis: int, norm: Norm) -> Tensor:
    x = node_of(a)
    return Tensor(transform(x, _op(name, x, kind, sign, n, axis, norm)))


def _along_axes(name: str, a: Any, kind: Kind, sign: int, s: Integers, axes: Integers, norm: Norm) -> Tensor:
    """The transform along the last of `axes` is of `kind`, and the others are complex."""
    x = node_of(a)
    if not all(value is None or isinstance(value, Iterable) for value in (s, axes)):
        raise UnsupportedTypeError(f"{name}: s and axes must be sequences or None, but are {s!r} and {axes!r}")
    axes = [as_axis(axis, x.ndim) for axis in (range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes)]
    if s is not None and len(s) != len(axes):
        raise ShapeError(f"{name}: {len(s)} lengths in s do not fit {len(axes)} axes")
    if not axes and kind != "c2c":
        raise ShapeError(f"{name} needs at least one axis")
    lengths: list[int | None] = [x.shape[axis] for axis in axes]
    if s is not None:
        lengths = [own if n == -1 else n for n, own in zip(s, lengths, strict=True)]
    elif kind == "c2r":
        lengths[-1] = None
    kinds: list[Kind] = [kind if i == len(axes) - 1 else "c2c" for i in range(len(axes))]
    ops = [_op(name, x, one, sign, n, axis, norm) for one, n, axis in zip(kinds, lengths, axes, strict=True)]
    if kind == "c2r":
        return Tensor(transform(transform_axes(x, ops[:-1]), ops[-1]))
    if kind == "r2c":
        x = transform(x, ops.pop(), axes)
    return Tensor(transform_axes(x, ops[::-1]))


@_like_numpy
def fft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The discrete Fourier transform along one axis.

    Parameters
    ----------
    a : array_like
    n : int, optional
        The number of points. `a` is cropped to it, or padded with zeros.
    axis : int
    norm : {"backward", "ortho", "forward"}, optional
        Which direction divides by `n`: by default the inverse. With "ortho", both divide by its root.

    Examples
    --------
    >>> lg.fft.fft(lg.tensor([1.0, 2.0, 3.0, 4.0], chunks=2)).compute()
    array([10.+0.j, -2.+2.j, -2.+0.j, -2.-2.j])
    """
    return _along_axis("fft", a, "c2c", _FORWARD, n, axis, norm)


@_like_numpy
def ifft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The inverse of `fft`."""
    return _along_axis("ifft", a, "c2c", _INVERSE, n, axis, norm)


@_like_numpy
def rfft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """`fft` of real values, at the ``n // 2 + 1`` frequencies that are not negative."""
    return _along_axis("rfft", a, "r2c", _FORWARD, n, axis, norm)


@_like_numpy
def irfft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The inverse of `rfft`. `n` is the length of the result, which is even by default."""
    return _along_axis("irfft", a, "c2r", _INVERSE, n, axis, norm)


@_like_numpy
def hfft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The real spectrum, of length `n`, of a signal with Hermitian symmetry whose first half is `a`."""
    return _along_axis("hfft", a, "c2r", _FORWARD, n, axis, norm)


@_like_numpy
def ihfft(a: Any, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The inverse of `hfft`."""
    return _along_axis("ihfft", a, "r2c", _INVERSE, n, axis, norm)


@_like_numpy
def fftn(a: Any, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Tensor:
    """`fft` along several axes.

    Parameters
    ----------
    a : array_like
    s : sequence of int, optional
        The number of points along each of `axes`. -1 stands for the axis's length.
    axes : sequence of int, optional
        By default the last ``len(s)`` axes, or all.
    norm : {"backward", "ortho", "forward"}, optional
    """
    return _along_axes("fftn", a, "c2c", _FORWARD, s, axes, norm)


@_like_numpy
def ifftn(a: Any, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Tensor:
    """The inverse of `fftn`."""
    return _along_axes("ifftn", a, "c2c", _INVERSE, s, axes, norm)


@_like_numpy
def rfftn(a: Any, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Tensor:
    """`rfft` along the last of `axes`, and `fft` along the others."""
    return _along_axes("rfftn", a, "r2c", _FORWARD, s, axes, norm)


@_like_numpy
def irfftn(a: Any, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Tensor:
    """The inverse of `rfftn`. `s` is the shape of the result along `axes`."""
    return _along_axes("irfftn", a, "c2r", _INVERSE, s, axes, norm)


@_like_numpy
def fft2(a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None) -> Tensor:
    """`fftn`, by default along the last two axes."""
    return _along_axes("fft2", a, "c2c", _FORWARD, s, axes, norm)


@_like_numpy
def ifft2(a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None) -> Tensor:
    """The inverse of `fft2`."""
    return _along_axes("ifft2", a, "c2c", _INVERSE, s, axes, norm)


@_like_numpy
def rfft2(a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None) -> Tensor:
    """`rfftn`, by default along the last two axes."""
    return _along_axes("rfft2", a, "r2c", _FORWARD, s, axes, norm)


@_like_numpy
def irfft2(a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None) -> Tensor:
    """The inverse of `rfft2`."""
    return _along_axes("irfft2", a, "c2r", _INVERSE, s, axes, norm)


def _frequencies(name: str, n: int, d: Any, dtype: Any, device: Any, *, negative: bool) -> Node:
    check_device(device)
    if not isinstance(n, int | np.integer) or n < 1:
        raise ArgumentError(f"{name}: n must be a positive integer, not {n!r}")
    if (dtype := FLOAT64 if dtype is None else as_dtype(dtype)) not in FLOATS:
        raise UnsupportedTypeError(f"{name}: dtype must be a real floating-point type, not {dtype}")
    n = int(n)
    cycles = iota(n if negative else n // 2 + 1)
    if negative:
        cycles = where(call("less", cycles, (n + 1) // 2), cycles, subtract(cycles, n))
    return cast(multiply(cycles, divide(1.0, multiply(operand_of(d), float(n)))), dtype)


def fftfreq(
    n: int, d: Any = 1.0, device: Any = None, *, dtype: Any = None, chunks: Any = None, locale: LocaleChoice = None
) -> Tensor:
    """The frequencies of the result of `fft`, in cycles a unit, for `n` points that are `d` units apart.

    Examples
    --------
    >>> lg.fft.fftfreq(4, 0.5).compute()
    array([ 0. ,  0.5, -1. , -0.5])
    """
    return new_tensor(_frequencies("fftfreq", n, d, dtype, device, negative=True), chunks, locale, False)


def rfftfreq(
    n: int, d: Any = 1.0, device: Any = None, *, dtype: Any = None, chunks: Any = None, locale: LocaleChoice = None
) -> Tensor:
    """The frequencies of the result of `rfft`, for `n` points that are `d` units apart."""
    return new_tensor(_frequencies("rfftfreq", n, d, dtype, device, negative=False), chunks, locale, False)


def _rolled_by_half(x: Any, axes: int | Iterable[int] | None, direction: int) -> Tensor:
    node = node_of(x)
    given = range(node.ndim) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    axes = [as_axis(axis, node.ndim) for axis in given]
    return shifting.roll(Tensor(node), [direction * (node.shape[axis] // 2) for axis in axes], axes)


@_like_numpy
def fftshift(x: Any, axes: int | Iterable[int] | None = None) -> Tensor:
    """`x` rolled so that the frequency zero is in the middle of the given, or all, axes."""
    return _rolled_by_half(x, axes, 1)


@_like_numpy
def ifftshift(x: Any, axes: int | Iterable[int] | None = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _rolled_by_half(x, axes, -1)
