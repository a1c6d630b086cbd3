"""The error function, which NumPy lacks, as a short Taylor series about the nearest point of a grid."""

import math
from functools import cache

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import DType, accumulator

_POINTS_PER_UNIT = 128
_LIMIT = 6  # from here on the function rounds to one


@cache
def _coefficients(dtype: DType) -> Array:
    """Row ``n`` has the coefficient of the n-th power at each point; the last term is below the dtype's rounding."""
    x = np.arange(_LIMIT * _POINTS_PER_UNIT + 1) / _POINTS_PER_UNIT
    derivatives = [np.array([math.erf(point) for point in x]), 2 / math.sqrt(math.pi) * np.exp(-x * x)]
    for n in range(5 if dtype.itemsize == 8 else 2):
        derivatives.append(-2 * x * derivatives[-1] - 2 * n * derivatives[-2])  # from f'' = -2 x f'
    return np.array([derivative / math.factorial(n) for n, derivative in enumerate(derivatives)], dtype)


def erf(xp: Namespace, x: Array) -> Array:
    x = x.astype(accumulator(x.dtype), copy=False)
    size = xp.minimum(xp.abs(x), _LIMIT)
    nearest = xp.rint(xp.fmin(size, _LIMIT) * _POINTS_PER_UNIT)  # `fmin` gives a NaN a valid row
    gap, rows = size - nearest / _POINTS_PER_UNIT, nearest.astype(np.intp)
    highest, *others = xp.asarray(_coefficients(x.dtype))[::-1]
    result = highest.take(rows)
    for coefficient in others:
        result *= gap
        result += coefficient.take(rows)
    return xp.copysign(result, x)
