"""Where CuPy departs from NumPy, as read in the source of CuPy 14.2. The stand-in departs alike.

Each function here takes NumPy's function and then its arguments. What CuPy leaves undefined is refused, or answered
as NumPy would not.
"""

import numpy as np

from locograd._base.dtypes import bfloat16

# These have no loop for it, and would fail or give float32.
_WITHOUT_BFLOAT16 = "argmax argmin argsort cumprod cumsum einsum matmul searchsorted sort triu where"


def _is_integer(*operands):
    return np.result_type(*operands).kind in "iu"


def _floor_divide(function, x, y):
    return function(x, y) if _is_integer(x, y) else np.floor(x / y)


def _remainder(function, x, y):
    return function(x, y) if _is_integer(x, y) else x - np.floor(x / y) * y


def _fmod(function, x, y):
    if not _is_integer(x, y):
        return function(x, y)
    return np.nan_to_num(function(x, y, dtype=float)).astype(np.result_type(x, y))


def _power(function, x, y):
    if not _is_integer(x, y):
        return function(x, y)
    return function(x, np.where(y < 0, y & 1, y).astype(np.result_type(x, y))) * ((y >= 0) | (abs(x) == 1))


def _shift(function, x, y):
    if np.any((y < 0) | (y >= 8 * np.result_type(x, y).itemsize)):
        raise ValueError("a shift by a negative count, or by the type's width or more, is undefined")
    return function(x, y)


def _position_of_any_nan(function, x, axis, **options):
    missing = x != x
    last = x.shape[axis] - 1 - np.flip(missing, axis).argmax(axis, **options)
    return np.where(missing.any(axis, **options), last, function(x, axis, **options))


def _scan(function, x, axis, *arguments, **options):
    if not x.size and x.shape[axis]:
        raise ValueError("a scan of no rows launches a kernel with no blocks")
    return function(x, axis, *arguments, **options)


def _fill(function, x, value):
    return function(x, 0 if value == 0 else value)  # by memset, which has no negative zero


def _astype(function, x, dtype, **options):
    if {"casting", "subok"} & set(options):
        raise TypeError("astype has `casting` and `subok` only to refuse them")
    return function(x, dtype, **options)


def _solve(function, a, b):
    if b.ndim > 1 and a.shape[:-1] != b.shape[:-1]:
        raise ValueError("solve does not broadcast")
    if a.ndim > 2 and a.size and not b.size:
        raise ValueError("solve divides by zero for a stack with no right-hand sides")
    return function(a, b)


_DIFFERENT = {
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "power": _power,
    **dict.fromkeys(["left_shift", "right_shift"], _shift),
    **dict.fromkeys(["argmax", "argmin"], _position_of_any_nan),
    **dict.fromkeys(["cumsum", "cumprod"], _scan),
    "fill": _fill,
    "astype": _astype,
    "solve": _solve,
}


def as_cupy_would(function, *arguments, **options):
    """NumPy's function or method on NumPy's arrays, with the result or the refusal of its namesake."""
    name, dtypes = function.__name__, [value.dtype for value in arguments if isinstance(value, np.ndarray)]
    if bfloat16 in dtypes and name in _WITHOUT_BFLOAT16.split():
        raise TypeError(f"{name} does not take bfloat16")
    if isinstance(function, np.ufunc):
        for dtype in (dtype for dtype in dtypes if dtype.kind in "iu"):
            [dtype.type(value) for value in arguments if type(value) is int]  # stricter than CuPy in comparisons
    if name in _DIFFERENT:
        return _DIFFERENT[name](function, *arguments, **options)
    return function(*arguments, **options)


def uploaded(array):
    """A number goes up by `fill`."""
    result = np.array(array)
    if not result.ndim:
        as_cupy_would(np.ndarray.fill, result, array)
    return result
