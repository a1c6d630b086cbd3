"""The rows that a loader's `indices` and `weights` choose for an epoch, and `random_split`."""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from numbers import Integral, Real
from typing import Any

import numpy as np

from locograd._backends.namespace import HOST, Array
from locograd._base.errors import ArgumentError, OutOfRangeError, ShapeError, UnsupportedTypeError
from locograd._data.order import permutation
from locograd._ops.random import UINT64, philox
from locograd._tensor.host_arrays import copy_to_host
from locograd._tensor.tensor import Tensor, unwrap_labelled

# Each sets a use of a seed apart from the others, from a shuffle and from lg.random.
_OF_COUNTS, _OF_DRAWS, _OF_SPLITS = 0x243F6A8885A308D3, 0x13198A2E03707344, 0xA4093822299F31D0
_PAGE = 1 << 14  # draws that are counted at once


def random_split(n: int, fractions: Sequence[float], seed: int = 0) -> list[np.ndarray[Any, Any]]:
    """Divide the numbers of `n` rows at random into parts, for a `DataLoader`'s `indices`.

    Parameters
    ----------
    n : int
        The number of rows.
    fractions : sequence of float or int
        The size of each part: fractions that add up to 1, or numbers of rows that add up to `n`. Rows that rounding
        down leaves over go to the first parts, one each.
    seed : int, default 0
        The same seed gives the same parts, whatever `lg.random.seed` is.

    Returns
    -------
    list of numpy.ndarray
        The rows of each part. They ascend, so that a loader reads them in one pass.

    Examples
    --------
    >>> [len(rows) for rows in lg.random_split(10, [0.8, 0.2])]
    [8, 2]
    """
    for name, value in (("n", n), ("seed", seed)):
        if not isinstance(value, Integral) or not 0 <= int(value) < 1 << 64:
            raise ArgumentError(f"random_split: {name} must be an integer of at least 0, not {value!r}")
    sizes = _part_sizes(int(n), fractions)
    rows = permutation(0, int(n), int(seed) ^ _OF_SPLITS, 0).astype(np.int64, copy=False)
    return [np.sort(part) for part in np.split(rows, list(accumulate(sizes))[:-1])]


def _part_sizes(n: int, fractions: Any) -> list[int]:
    parts = list(fractions) if np.iterable(fractions) else []
    if not parts or not all(isinstance(part, Real) and float(part) >= 0 for part in parts):
        raise ArgumentError(f"random_split: fractions must be numbers of at least 0, as [0.8, 0.2], not {fractions!r}")
    if all(isinstance(part, Integral) for part in parts) and sum(map(int, parts)) == n:
        return list(map(int, parts))
    if not math.isclose(total := math.fsum(parts), 1, rel_tol=1e-6):  # float32 is no closer
        raise ArgumentError(
            f"random_split: fractions must add up to 1, or be counts that add up to {n}, not to {total}"
        )
    # 100 * 0.29 is a little under 29.
    sizes = [math.floor(n * float(part) / total * (1 + 1e-14)) for part in parts]
    wanted = [i for i, part in enumerate(parts) if part]
    for i in range(n - sum(sizes)):
        sizes[wanted[i % len(wanted)]] += 1
    return sizes


class Selection:
    """Some of a loader's `rows`, or weighted draws from them. An epoch has `length` of them.

    `indices` are in the order given, and `ascending` are those that an epoch can give, sorted.
    """

    def __init__(self, rows: int, indices: Any, weights: Any) -> None:
        self.indices = np.arange(rows) if indices is None else _as_indices(indices, rows)
        self.length = len(self.indices)
        self.is_ascending = bool((self.indices[:-1] <= self.indices[1:]).all())
        self.ascending = self.indices if self.is_ascending else np.sort(self.indices)
        # By these a checkpoint notices other rows.
        self.digests = {} if indices is None else {"indices": digest(self.indices)}
        self._cumulative: Array | None = None  # the weight of the `ascending` rows before each, and of all
        if weights is not None:
            scaled = _as_weights(weights, rows, self.ascending)
            self.digests["weights"] = digest(scaled)
            self.ascending = self.ascending[scaled > 0]
            self._cumulative = np.append(0, np.cumsum(scaled[scaled > 0], dtype=np.float64))

    def counts(self, edges: Any) -> Array:
        """How many of the `ascending` rows each segment has."""
        return np.diff(np.searchsorted(self.ascending, edges))

    def height(self, edges: Any) -> int:
        """The most rows that an epoch may take from one segment."""
        return int(self.counts(edges).max()) if self._cumulative is None else self.length

    def draw(self, edges: Any, seed: int, epoch: int) -> tuple[Array, Callable[[Array], Array]]:
        """How many rows an epoch takes from each segment, and what gives the rows at positions of that list."""
        if self._cumulative is None:
            return self.counts(edges), self.ascending.__getitem__
        # Independent draws, in two steps: each one's segment now, and its row within that when a batch needs it.
        firsts = np.searchsorted(self.ascending, edges)
        bounds, counts = self._cumulative[firsts], np.zeros(len(firsts) - 1, np.int64)
        for start in range(0, self.length, _PAGE):
            draws = _uniform(np.arange(start, min(start + _PAGE, self.length)), seed ^ _OF_COUNTS, epoch)
            np.add.at(counts, np.searchsorted(bounds, draws * bounds[-1], "right") - 1, 1)
        return counts, partial(self._weighted_rows, firsts, np.cumsum(counts), seed, epoch)

    def _weighted_rows(self, firsts: Array, ends: Array, seed: int, epoch: int, positions: Array) -> Array:
        assert self._cumulative is not None
        segments = np.searchsorted(ends, positions, "right")
        low, high = self._cumulative[firsts[segments]], self._cumulative[firsts[segments + 1]]
        points = low + _uniform(positions, seed ^ _OF_DRAWS, epoch) * (high - low)
        found = np.searchsorted(self._cumulative, points, "right") - 1
        return self.ascending[np.minimum(found, firsts[segments + 1] - 1)]  # a point may round up to `high`


def _uniform(positions: Array, seed: int, epoch: int) -> Array:
    return (philox(HOST, positions.astype(UINT64), seed, epoch) >> 11) / 2**53


def digest(values: Array) -> str:
    checksum = hashlib.sha256(values.astype(values.dtype.newbyteorder("<"), copy=False).data).hexdigest()[:16]
    return f"{len(values)} values with checksum {checksum}"


def as_vector(name: str, value: Any) -> Array:
    value = unwrap_labelled(value)
    if not isinstance(value, Tensor):
        value = (
            np.arange(value.start, value.stop, value.step) if isinstance(value, range) else copy_to_host(value, None)
        )
    if value.ndim != 1:
        raise ShapeError(f"{name} must have one dimension, not the shape {value.shape}")
    return value.detach().compute() if isinstance(value, Tensor) else value


def _as_indices(value: Any, rows: int) -> Array:
    indices = as_vector("DataLoader: indices", value)
    if indices.dtype == bool:
        if len(indices) != rows:
            raise ShapeError(
                f"DataLoader: a mask as indices needs one value for each of {rows} rows, not {len(indices)}"
            )
        indices = np.flatnonzero(indices)
    if not len(indices):
        raise ArgumentError("DataLoader has no batches: indices choose no rows")
    if indices.dtype.kind not in "iu":
        raise UnsupportedTypeError(f"DataLoader: indices must be integers or a mask, not {indices.dtype}")
    for index in (int(indices.min()), int(indices.max())):
        if not -rows <= index < rows:
            raise OutOfRangeError(f"DataLoader: index {index} is out of range for {rows} rows")
    return indices.astype(np.int64, copy=False) % rows


def _as_weights(value: Any, rows: int, chosen: Array) -> Array:
    """Those of the `chosen` rows, over the largest. In float32, so that their last bits change no draw."""
    weights = as_vector("DataLoader: weights", value)
    if len(weights) != rows:
        raise ShapeError(
            f"DataLoader: weights must have one value for each of the tensors' {rows} rows, with or without indices, "
            f"not {len(weights)}; for weights of classes, pass class_weights[labels]"
        )
    if weights.dtype.kind == "c":
        raise UnsupportedTypeError(f"DataLoader: weights must be real, not {weights.dtype}")
    weights = weights[chosen].astype(np.float64, copy=False)
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        problem = f"that of row {chosen[bad[0]]} is {weights[bad[0]]}"
        raise ArgumentError(f"DataLoader: weights must be finite and at least 0, but {problem}")
    if not weights.any():
        raise ArgumentError("DataLoader has no rows to draw: their weights are all 0")
    return (weights / weights.max()).astype(np.float32)
