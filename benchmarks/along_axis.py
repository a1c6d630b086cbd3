"""The sorts, gathers, scatters and cumulative ops that `all_to_all` times.

Each function takes a number of bytes of input. It gives lazy scalars that depend on every element of the result and of
its gradient, and their true values.
"""

from collections.abc import Callable
from functools import partial
from math import gcd

import numpy as np

import locograd as lg

Checks = tuple[list[lg.Tensor | float], list[float]]

_CHUNK = 1 << 20  # elements
_WIDTH = 16


def _positions(count: int, width: int = 1) -> lg.Tensor:
    return lg.arange(count, chunks=_CHUNK // width)


def _permutation(count: int, width: int = 1) -> tuple[lg.Tensor, lg.Tensor]:
    """One that sends each chunk all over the array, and its inverse."""
    step = next(step for step in range(int(0.618 * count), count) if gcd(step, count) == 1)
    forth, back = (_positions(count, width) * factor % count for factor in (step, pow(step, -1, count)))
    return forth, back


def _rows(numbers: lg.Tensor, width: int = _WIDTH) -> lg.Tensor:
    """A different row for each number."""
    return numbers[:, None] * float(width) + np.arange(width, dtype=float)


def _errors(function: Callable[[lg.Tensor], lg.Tensor], x: lg.Tensor, *truth: lg.Tensor) -> Checks:
    """`truth` is the result, a cotangent and the gradient. The result is checked first, which halves the disk used."""
    result, cotangent, gradient = truth
    forward = abs(function(x) - result).max().item()
    return [forward, abs(lg.grad(lambda x: (function(x) * cotangent).sum())(x) - gradient).max()], [0, 0]


def _sort(nbytes: int) -> Checks:
    """The gradient is an argsort and a scatter."""
    ranks, order = _positions(nbytes // 8) * 1.0, _permutation(nbytes // 8)[0] * 1.0
    return _errors(lg.sort, order, ranks, ranks, order)


def _sort_columns(width: int, nbytes: int) -> Checks:
    count = nbytes // (8 * width)
    ranks, order = _rows(_positions(count, width), width), _rows(_permutation(count, width)[0], width)
    return _errors(partial(lg.sort, axis=0), order, ranks, ranks, order)


def _argsort(nbytes: int) -> Checks:
    """Of two keys, each of which fills half of the array."""
    half = nbytes // 16
    at = _positions(2 * half)
    return [abs(lg.argsort(at % 2 * 1.0, descending=True) - (at % half * 2 + (at < half))).max()], [0]


def _gather(take: Callable[[lg.Tensor, lg.Tensor], lg.Tensor], nbytes: int) -> Checks:
    count = nbytes // (16 * _WIDTH) * 2
    rows, (order, inverse) = _rows(_positions(count, _WIDTH)), _permutation(count, _WIDTH)
    return _errors(lambda x: take(x, order), rows, _rows(order), rows, _rows(inverse))


def _take_along(x: lg.Tensor, order: lg.Tensor) -> lg.Tensor:
    return lg.take_along_axis(x, order[:, None], 0)


def _take_points(x: lg.Tensor, order: lg.Tensor) -> lg.Tensor:
    return x.reshape(-1, 2, _WIDTH)[order // 2, order % 2]


def _skewed(nbytes: int) -> Checks:
    """All indices fall in the first chunk."""
    repeats = nbytes // (8 * _WIDTH * 1000)
    at = _positions(1000 * repeats, _WIDTH)
    chosen = _rows(at % 1000)
    return _errors(lambda x: x[at % 1000], _rows(at), chosen, chosen, _rows(at) * repeats * (at < 1000)[:, None])


def _scatter(put: Callable[..., lg.Tensor], nbytes: int) -> Checks:
    count = nbytes // (16 * _WIDTH) * 2
    rows, (order, inverse) = _rows(_positions(count, _WIDTH)), _permutation(count, _WIDTH)
    return _errors(lambda values: put(lg.zeros_like(rows), order, values), rows, _rows(inverse), rows, _rows(order))


def _assign(x: lg.Tensor, order: lg.Tensor, values: lg.Tensor) -> lg.Tensor:
    x[order] = values
    return x


def _cumsum(width: int, nbytes: int) -> Checks:
    count = nbytes // (8 * width)
    at, row = _positions(count, width)[:, None], lg.arange(width) % 7 + 1.0
    x = (at >= 0) * row
    return _errors(partial(lg.cumsum, axis=0), x, (at + 1) * row, x, (count - at) * row)


def _cumprod(nbytes: int) -> Checks:
    """The factors are 2 and 1/2 in turn."""
    at = _positions(nbytes // 16 * 2)
    x, left = 2 - 1.5 * (at % 2), len(at) - at
    return _errors(lg.cumprod, x, 2.0 - at % 2, lg.ones_like(x), (left // 2 * 3 + left % 2) / x)


OPERATIONS: dict[str, Callable[[int], Checks]] = {
    "sort": _sort,
    "sort-columns": partial(_sort_columns, 4096),
    "argsort": _argsort,
    "gather": partial(_gather, lambda x, order: x[order]),
    "gather-along": partial(_gather, _take_along),
    "gather-points": partial(_gather, _take_points),
    "gather-skewed": _skewed,
    "scatter-add": partial(_scatter, lg.scatter_add),
    "assign": partial(_scatter, _assign),
    "cumsum": partial(_cumsum, 1),
    "cumsum-thin": partial(_cumsum, _CHUNK),
    "cumprod": _cumprod,
}
