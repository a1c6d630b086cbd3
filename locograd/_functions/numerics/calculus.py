"""Differences, integrals and convolutions of sampled values. Along a chunked axis, only the halo moves."""

import math
from typing import Any

from locograd._base.chunks import as_axes, as_axis
from locograd._base.dtypes import BOOL, FLOATS, INEXACT, INT64, accumulator
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions import reductions
from locograd._functions.arranging.operands import (
    along,
    as_reals,
    as_tensor,
    as_vector,
    common_dtype,
    conjugated,
    float_dtype,
    widened,
)
from locograd._functions.dispatch.labels import positional, same_shape
from locograd._functions.dispatch.registry import array_function
from locograd._functions.elementwise import where
from locograd._functions.padding import extend_axis, pad
from locograd._functions.reductions import Axes
from locograd._functions.shifting import diff
from locograd._graph import apply
from locograd._ops.linalg.correlate import Correlate
from locograd._tensor.tensor import Tensor, shape_of


def _derivative(f: Tensor, axis: int, spacing: Any, edge_order: int) -> Tensor:
    length = f.shape[axis]
    if length <= edge_order:
        raise ShapeError(f"gradient: axis {axis} of shape {f.shape} needs at least {edge_order + 1} elements")

    def part(x: Tensor, start: int | None, stop: int | None) -> Tensor:
        return along(x, axis, slice(start, stop))

    if not shape_of(spacing):
        slopes = diff(f, axis=axis) / spacing
        inner, shares = (part(f, 2, None) - part(f, None, -2)) / (2 * spacing), [0.5, 0.5]
    elif shape_of(spacing) == (length,):
        steps = diff(widened(as_tensor(spacing))).reshape([-1 if i == axis else 1 for i in range(f.ndim)])
        slopes, before, after = diff(f, axis=axis) / steps, part(steps, None, -1), part(steps, 1, None)
        share = before / (before + after)
        inner = (1 - share) * part(slopes, None, -1) + share * part(slopes, 1, None)
        # Between equal steps the middle value cancels, so it must not bring in a NaN.
        central = (part(f, 2, None) - part(f, None, -2)) / (before + after)
        inner = where((inner != inner) & (before == after).all(), central, inner)
        shares = [part(share, None, 1), 1 - part(share, -1, None)]  # type: ignore[list-item]
    else:
        raise ShapeError(f"gradient: coordinates of shape {shape_of(spacing)} do not fit axis {axis} of {f.shape}")
    first, last = part(slopes, None, 1), part(slopes, -1, None)
    if edge_order == 2:
        first = first + shares[0] * (first - part(slopes, 1, 2))
        last = last + shares[1] * (last - part(slopes, -2, -1))
    return Tensor(extend_axis(inner._node, axis, first._node, last._node)).rechunk(f.chunks)


@array_function(positional)
def gradient(f: Any, *varargs: Any, axis: Axes = None, edge_order: int = 1) -> Any:
    """Central differences along each axis, as by `numpy.gradient`. For the derivative of a function, see `grad`.

    `varargs` is one spacing for all axes, or for each a spacing or a vector of coordinates.

    Examples
    --------
    >>> lg.gradient(lg.tensor([0.0, 1.0, 4.0, 9.0], chunks=2), 0.5).compute()
    array([ 2.,  4.,  8., 10.])
    """
    x = as_tensor(f)
    axes, spacings = as_axes(axis, x.ndim), varargs or (1.0,)
    if len(spacings) == 1 and not shape_of(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise ArgumentError(f"gradient: {len(spacings)} spacings do not fit {len(axes)} axes")
    if edge_order not in (1, 2):
        raise ArgumentError(f"gradient: edge_order is 1 or 2, not {edge_order}")
    results = tuple(
        _derivative(widened(x), one, step if type(step) in (int, float) else widened(as_tensor(step)), edge_order)
        for one, step in zip(axes, spacings, strict=True)
    )
    results = tuple(result.astype(float_dtype(x.dtype)) for result in results)
    return results[0] if len(results) == 1 else results


@array_function(positional)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """The integral along `axis` by the trapezoidal rule, of samples at `x` or `dx` apart."""
    values, steps = as_tensor(y), dx
    own = as_axis(axis, values.ndim)
    if x is not None and len(shape_of(x)) == 1:
        steps = diff(x).reshape([len(x) - 1 if i == own and len(x) else int(i != own) for i in range(values.ndim)])
    elif x is not None:
        steps = diff(x, axis=axis)
    return as_tensor(steps * (along(values, own, slice(1, None)) + along(values, own, slice(-1))) / 2.0).sum(axis)


@array_function(positional)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Tensor:
    """The differences of neighbours in the flattened tensor, between `to_begin` and `to_end`."""
    x = as_tensor(ary).ravel()
    if x.dtype not in INEXACT and any(end is not None and as_tensor(end).dtype in FLOATS for end in (to_begin, to_end)):
        raise UnsupportedTypeError(f"ediff1d: floats cannot begin or end the differences of {x.dtype}")
    before, after = (None if end is None else as_tensor(end, x.dtype).ravel()._node for end in (to_begin, to_end))
    return Tensor(extend_axis((x[1:] - x[:-1])._node, 0, before, after))


@array_function(same_shape)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Tensor:
    """`p` with each jump of over `discont`, by default half a period, lessened by whole periods."""
    x = as_reals("unwrap", p)
    axis, steps = as_axis(axis, x.ndim), diff(x, axis=axis)
    is_whole = (steps + period).dtype not in FLOATS
    half = period // 2 if is_whole else period / 2
    wrapped = (steps + half) % period - half
    if not is_whole or period % 2 == 0:
        wrapped = where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    widths = [(min(x.shape[axis], 1) * (i == axis), 0) for i in range(x.ndim)]
    return (x + pad(jumps.cumsum(axis), widths)).astype(jumps.dtype)


def _running(name: str, x: Any, axis: int | None, dtype: Any, initial: int | None) -> Tensor:
    if axis is None and len(shape_of(x)) > 1:
        raise ArgumentError(f"cumulative_{name}: shape {shape_of(x)} has several axes, so one must be given")
    result = (reductions.cumsum if name == "sum" else reductions.cumprod)(as_tensor(x), axis, dtype)
    widths = [(int(i == as_axis(axis or 0, result.ndim)), 0) for i in range(result.ndim)]
    return result if initial is None else pad(result, widths, constant_values=initial)


@array_function(positional)
def cumulative_sum(x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """`cumsum`, which with `include_initial` starts with a zero."""
    return _running("sum", x, axis, dtype, 0 if include_initial else None)


@array_function(positional)
def cumulative_prod(x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """`cumprod`, which with `include_initial` starts with a one."""
    return _running("prod", x, axis, dtype, 1 if include_initial else None)


def _slide(name: str, signal: Tensor, kernel: Tensor, mode: str) -> Tensor:
    """The correlation with a kernel that is no longer than the signal."""
    if mode not in ("full", "same", "valid"):
        raise ArgumentError(f"{name}: mode is 'full', 'same' or 'valid', not {mode!r}")
    if not (taps := len(kernel)):
        raise ShapeError(f"{name}: a vector is empty")
    dtype = common_dtype(signal, kernel)
    padding = {"full": taps - 1, "same": taps // 2, "valid": 0}[mode]
    length = len(signal) if mode == "same" else len(signal) + 2 * padding - taps + 1
    operands = (x.astype(INT64 if dtype == BOOL else accumulator(dtype))._node for x in (signal, kernel))
    return Tensor(apply(Correlate(-padding, length), *operands)).astype(dtype)


@array_function(positional)
def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    """The convolution of two vectors, of which the shorter is gathered. `mode` may also be "same" or "valid"."""
    signal, kernel = sorted((as_vector("convolve", a), as_vector("convolve", v)), key=lambda x: -len(x))
    return _slide("convolve", signal, kernel[::-1], mode)


@array_function(positional)
def correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    """The cross-correlation of two vectors, with `v` conjugated. See `convolve`."""
    x, y = as_vector("correlate", a), conjugated(as_vector("correlate", v))
    return _slide("correlate", x, y, mode) if len(x) >= len(y) else _slide("correlate", y, x, mode)[::-1]
