"""`pad`, with NumPy's modes. The padding joins the first and last chunks, so the others stay where they are."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from locograd._base.chunks import as_axis
from locograd._base.dtypes import FLOATS, double_of
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions import elementwise, reductions
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function
from locograd._functions.gather import take
from locograd._graph import Node
from locograd._ops.blocks import replace_at
from locograd._ops.layout import with_layout
from locograd._ops.movement.shape import along_axis, broadcast
from locograd._ops.movement.slicing import concatenate, slice_axis
from locograd._ops.sources import iota
from locograd._tensor.tensor import Tensor, convert, holds_tensors, node_of

# Each mode gives the values at `positions`, which lie before the start of the axis or beyond its end.


def _part(x: Node, axis: int, positions: range) -> Tensor:
    return Tensor(slice_axis(x, axis, positions))


def _constant(x: Node, axis: int, positions: range, value: Any) -> Tensor:
    return Tensor(node_of(value))


def _edge(x: Node, axis: int, positions: range, _: Any = None) -> Tensor:
    end = 0 if positions.start < 0 else x.shape[axis] - 1
    return _part(x, axis, range(end, end + 1))


def _linear_ramp(x: Node, axis: int, positions: range, end: Any) -> Tensor:
    steps = Tensor(along_axis(iota(len(positions)), axis, x.ndim))
    steps = steps if positions.start < 0 else len(positions) - 1 - steps
    ramp = steps * ((_edge(x, axis, positions).astype(double_of(x.dtype)) - end) / len(positions)) + end
    return elementwise.floor(ramp) if x.dtype.kind in "iu" else ramp


def _statistic(function: Callable[..., Tensor], x: Node, axis: int, positions: range, length: Any) -> Tensor:
    inside = range(x.shape[axis])
    if length is not None:
        if length < 1:
            raise ArgumentError(f"pad: stat_length must be positive, but is {length}")
        inside = inside[:length] if positions.start < 0 else inside[-length:]
    result = function(_part(x, axis, inside), axis, keepdims=True)
    return elementwise.rint(result) if x.dtype.kind in "iu" and result.dtype in FLOATS else result


def _wrap(x: Node, axis: int, positions: range, _: Any) -> Tensor:
    length = x.shape[axis]
    if len(positions) > length:
        return take(Tensor(x), np.array(positions) % length, axis)
    return _part(x, axis, range(positions.start % length, positions.start % length + len(positions)))


def _mirror(with_edge: bool, x: Node, axis: int, positions: range, kind: Any) -> Tensor:
    if kind not in ("even", "odd"):
        raise ArgumentError(f"pad: reflect_type is 'even' or 'odd', not {kind!r}")
    length = x.shape[axis]
    if length == 1:
        return _edge(x, axis, positions)
    period = length - 1 + with_edge
    turns, within = np.divmod(np.array(positions), period)
    sources = np.where(turns % 2, length - 1 - within, within)
    if len(positions) > period:
        image = take(Tensor(x), sources, axis)
    else:
        image = _part(x, axis, range(int(sources[0]), int(sources[-1]) - 1, -1))
    if kind == "even":
        return image
    # Each two odd reflections shift the values by twice the rise from the first to the last.
    first, last = _part(x, axis, range(1)), _part(x, axis, range(length - 1, length))
    if len(positions) <= period:
        return 2 * _edge(x, axis, positions) - image
    odd, even_turns = (Tensor(along_axis(node_of(v), axis, x.ndim)) for v in (turns % 2 == 1, turns - turns % 2))
    return elementwise.where(odd, 2 * last - image, image) + even_turns.astype(x.dtype) * (last - first)


# The function of each mode, the keyword that it takes, and that keyword's default.
_MODES: dict[str, tuple[Callable[..., Tensor], str | None, Any]] = {
    "constant": (_constant, "constant_values", 0),
    "empty": (_constant, None, 0),
    "edge": (_edge, None, None),
    "linear_ramp": (_linear_ramp, "end_values", 0),
    "maximum": (partial(_statistic, reductions.max), "stat_length", None),
    "minimum": (partial(_statistic, reductions.min), "stat_length", None),
    "mean": (partial(_statistic, reductions.mean), "stat_length", None),
    "reflect": (partial(_mirror, False), "reflect_type", "even"),
    "symmetric": (partial(_mirror, True), "reflect_type", "even"),
    "wrap": (_wrap, None, None),
}


@array_function(positional)
def pad(array: Any, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Tensor:
    """`array` with values added before and after each axis, as by `numpy.pad`.

    Parameters
    ----------
    array : array_like
    pad_width : int, pair, one pair an axis, or dict from axes to those
    mode : {"constant", "edge", "linear_ramp", "maximum", "mean", "minimum", "reflect", "symmetric", "wrap", "empty"}
    **kwargs
        The mode's `constant_values`, `end_values`, `stat_length` or `reflect_type`.

    Examples
    --------
    >>> lg.pad(lg.tensor([1, 2]), (0, 3), "wrap").compute()
    array([1, 2, 1, 2, 1])
    """
    x = node_of(array)
    if mode not in _MODES:
        raise ArgumentError(f"pad: mode {mode!r} is not one of {', '.join(_MODES)}")
    values_at, keyword, default = _MODES[mode]
    if unknown := sorted(set(kwargs) - {keyword}):
        raise ArgumentError(f"pad: mode {mode!r} does not take {', '.join(unknown)}")
    options = _pairs(keyword, kwargs.get(keyword or "", default), x)
    for axis, (before, after) in enumerate(_widths(pad_width, x)):
        length = x.shape[axis]
        if not length and (before or after) and values_at is not _constant:
            raise ShapeError(f"pad: mode {mode!r} cannot extend the empty axis {axis} of shape {np.shape(array)}")
        sides = [
            _pad_block(values_at(x, axis, positions, option), x, axis, len(positions)) if positions else None
            for positions, option in zip((range(-before, 0), range(length, length + after)), options[axis], strict=True)
        ]
        x = extend_axis(x, axis, *sides)
    return Tensor(x)


def _pairs(name: str | None, value: Any, x: Node) -> Any:
    """`value` as one pair for each axis."""
    value = Tensor(node_of(value)) if holds_tensors([value]) else np.asarray(value)
    try:
        np.broadcast_to(np.empty(value.shape, bool), (x.ndim, 2))
    except ValueError:
        raise ShapeError(f"pad: {name} of shape {value.shape} gives no pair to each axis of shape {x.shape}") from None
    return np.broadcast_to(value, (x.ndim, 2))


def _widths(pad_width: Any, x: Node) -> Any:
    if isinstance(pad_width, dict):
        given = {as_axis(axis, x.ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2) for axis in range(x.ndim)]
    widths = _pairs("pad_width", np.asarray(pad_width), x)
    if widths.dtype.kind not in "iu":
        raise UnsupportedTypeError(f"pad: pad_width must be integers, not {widths.dtype}")
    if (widths < 0).any():
        raise ArgumentError(f"pad: pad_width must not be negative, but is {pad_width}")
    return widths.tolist()


def _pad_block(values: Tensor, x: Node, axis: int, width: int) -> Node:
    node = broadcast(convert(values._node, x.dtype), replace_at(x.shape, axis, width))
    return with_layout(node, replace_at(x.spec.chunks, axis, node.spec.chunks[axis]), node.spec.locales)


def extend_axis(x: Node, axis: int, before: Node | None, after: Node | None) -> Node:
    """`x` between two others. One that is longer than any chunk of a chunked axis keeps chunks of its own."""
    if before is None and after is None:
        return x
    sizes = [size for size in x.spec.chunks[axis] if size] or [0]
    largest, is_chunked = max(sizes), len(sizes) > 1
    for side, end in ((before, 0), (after, -1)):
        if side is None:
            continue
        if side.ndim != x.ndim:
            raise ShapeError(f"shapes {side.shape} and {x.shape} cannot be joined along axis {axis}")
        if side.shape[axis] <= largest or not is_chunked:
            sizes[end] += side.shape[axis]
        else:
            count, rest = divmod(side.shape[axis], largest)
            own = [largest] * count + [rest] * bool(rest)
            sizes = sizes + own if end else own + sizes
    return concatenate([part for part in (before, x, after) if part is not None], axis, tuple(sizes))
