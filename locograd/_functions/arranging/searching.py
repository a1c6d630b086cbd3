"""Finding and choosing elements by conditions. Where they decide a shape, they are computed at once."""

from collections.abc import Sequence
from math import prod
from typing import Any

from locograd._base.chunks import as_axes
from locograd._base.dtypes import BOOL
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions import gather, manipulation, reductions
from locograd._functions.arranging.index_arrays import bounded, flatnonzero
from locograd._functions.arranging.operands import as_integers, as_tensor, as_vector, common_dtype
from locograd._functions.creation import zeros, zeros_like
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function
from locograd._functions.elementwise import where
from locograd._ops.layout import detach
from locograd._tensor.tensor import PYTHON_NUMBERS, Tensor, node_of, shape_of


@array_function(positional)
def nonzero(a: Any) -> tuple[Tensor, ...]:
    """The indices along each axis of the elements that are not zero.

    Examples
    --------
    >>> lg.compute(*lg.nonzero(lg.tensor([[0, 3], [4, 0]], chunks=1)))
    (array([0, 1]), array([1, 0]))
    """
    if not (shape := shape_of(a)):
        raise ShapeError("nonzero: a tensor of no dimensions has no indices; use atleast_1d first")
    flat = flatnonzero(a)
    if len(shape) == 1:
        return (flat,)
    return tuple(flat // max(prod(shape[axis + 1 :]), 1) % max(length, 1) for axis, length in enumerate(shape))


@array_function(positional)
def argwhere(a: Any) -> Tensor:
    """The indices of the elements that are not zero, a row for each."""
    return manipulation.stack(nonzero(a), 1) if shape_of(a) else zeros((len(flatnonzero(a)), 0), "int64")


@array_function(positional)
def compress(condition: Any, a: Any, axis: int | None = None) -> Tensor:
    """The slices along `axis`, or the elements, at which the vector `condition` holds."""
    (x, axis), mask = manipulation.node_and_axis(a, axis), as_vector("compress", condition).astype(BOOL)
    if len(mask) != x.shape[axis]:
        return gather.take(Tensor(x), flatnonzero(mask), axis)
    return Tensor(gather.take_node(x, gather.true_positions(mask._node, gather.edges_along(x, axis)), axis))


@array_function(positional)
def extract(condition: Any, arr: Any) -> Tensor:
    """The elements at which `condition` holds, both flattened."""
    return compress(as_tensor(condition).ravel(), arr)


@array_function(positional)
def trim_zeros(filt: Any, trim: str = "fb", axis: int | Sequence[int] | None = None) -> Tensor:
    """`filt` without the zeros at the front ("f") or back ("b") of the given, or all, axes."""
    x, trim = as_tensor(filt), trim.lower()
    if trim not in ("f", "b", "fb", "bf"):
        raise ArgumentError(f"trim_zeros: trim is 'f', 'b' or 'fb', not {trim!r}")
    index = [slice(None)] * x.ndim
    for one in as_axes(axis, x.ndim):
        found = flatnonzero(reductions.any(Tensor(detach(x._node)), [i for i in range(x.ndim) if i != one]))
        first, last = found[[0, -1]].tolist() if len(found) else (0, -1)
        index[one] = slice(first if "f" in trim else 0, last + 1 if "b" in trim or last < 0 else None)
    return x[tuple(index)]


@array_function(positional)
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    """For each element, the choice of the first condition that holds, or `default`."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ArgumentError(f"select: {len(condlist)} conditions do not go with {len(choicelist)} choices")
    conditions = [as_tensor(condition) for condition in condlist]
    if other := {condition.dtype for condition in conditions} - {BOOL}:
        raise UnsupportedTypeError(f"select: the conditions must be bool, not {other.pop()}")
    return _first_that_holds(conditions, list(choicelist), default)


def _first_that_holds(conditions: Sequence[Tensor], choices: Sequence[Any], default: Any) -> Tensor:
    result = default
    if strong := [as_tensor(choice) for choice in choices if type(choice) not in PYTHON_NUMBERS]:
        # Or two Python numbers would meet first, and become 64-bit.
        result = where(False, strong[0].astype(common_dtype(*strong)), default)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = where(condition, choice, result)
    return as_tensor(result)


@array_function(positional)
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Tensor:
    """For each element, that of the choice which `a` names. `mode` may also be "wrap" or "clip"."""
    options = list(choices)
    if not options:
        raise ArgumentError("choose: there are no choices")
    index = bounded("choose", as_integers("choose", a), len(options), mode)
    return _first_that_holds([index == i for i in range(len(options))], options, options[-1])


@array_function(positional)
def piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Tensor:
    """Each function, or number, where its condition holds; one more is for the rest. The functions get all of `x`."""
    values = as_tensor(x)
    is_one = not isinstance(condlist, list | tuple) and len(shape_of(condlist)) <= values.ndim
    is_one = is_one or (values.ndim > 0 and not shape_of(condlist[0]))
    conditions = [as_tensor(condition, BOOL) for condition in ([condlist] if is_one else condlist)]
    if len(funclist) - len(conditions) not in (0, 1):
        raise ArgumentError(f"piecewise: {len(conditions)} conditions do not go with {len(funclist)} functions")
    pieces = [Tensor(node_of(f(values, *args, **kw) if callable(f) else f, values.dtype)) for f in funclist]
    result = pieces.pop() if len(pieces) > len(conditions) else zeros_like(values)
    for condition, piece in zip(conditions, pieces, strict=True):
        result = where(condition, piece, result)
    return manipulation.broadcast_to(result, values.shape).copy()
