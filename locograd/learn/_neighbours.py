"""Exact nearest neighbours, found one block of distances at a time, and the estimators that use them."""

import math
import operator
from typing import Any, Self

from locograd import _functions as lg
from locograd._base.dtypes import FLOAT32, FLOAT64
from locograd._base.errors import ArgumentError, ShapeError
from locograd._graph import apply
from locograd._ops.linalg.distances import CLOSE_COSINE, NearDistances
from locograd._tensor.compute import compute
from locograd._tensor.tensor import Tensor, node_of

_METRICS = ("euclidean", "cosine", "jaccard")
_BLOCK = 1 << 21  # elements of a block of distances, of data, or of the neighbours of a block of queries
_FEW_COLUMNS = 8  # up to here, differences cost little more than a product


def knn(query: Any, data: Any, k: int, metric: str = "euclidean") -> tuple[Tensor, Tensor]:
    """The distances to, and the indices of, the `k` rows of `data` nearest to each row of `query`; nearest first.

    Parameters
    ----------
    query, data : array_like
        Matrices with a row for each point.
    k : int
    metric : {"euclidean", "cosine", "jaccard"}
        For Jaccard, a row is the set of the columns in which it is not zero.

    Examples
    --------
    >>> distances, indices = lg.learn.knn([[0.0, 0.0]], [[3.0, 4.0], [9.0, 9.0], [0.0, 1.0]], 2)
    >>> lg.compute(distances, indices)
    (array([[1., 5.]]), array([[2, 0]]))
    """
    query, data, k = as_points("query", query), as_points("data", data), operator.index(k)
    if metric not in _METRICS:
        raise ArgumentError(f"knn: metric is one of {', '.join(_METRICS)}, not {metric!r}")
    if query.shape[1] != data.shape[1]:
        raise ShapeError(f"knn: query {query.shape} and data {data.shape} have different numbers of columns")
    if not 1 <= k <= len(data):
        raise ArgumentError(f"knn: k is {k}, but should be from 1 to the {len(data)} rows of data")
    dtype = FLOAT32 if query.dtype == data.dtype == FLOAT32 else FLOAT64

    columns = data.shape[1]
    blocks = -(-len(data) // max(k, min(2048, _BLOCK // columns)))
    length = max(k, -(-len(data) // blocks))
    rows = max(1, _BLOCK // max(length, k * columns, k * blocks))
    query = _prepare(query.rechunk((rows, -1)), metric)
    data = _prepare(data.rechunk((length, -1)), metric)

    indices = _nearest(query.detach(), data.detach(), k, length, metric)
    # The distances of the chosen few are worked out again, so that only they have gradients.
    distances = _distances(query[:, None], lg.take(data, indices, 0), metric)
    order = lg.argsort(distances, 1)
    return lg.take_along_axis(distances, order, 1).astype(dtype), lg.take_along_axis(indices, order, 1)


def as_points(name: str, value: Any) -> Tensor:
    points = Tensor(node_of(value))
    if points.ndim != 2 or not points.shape[1]:
        raise ShapeError(f"{name} has shape {points.shape}, but should have a row of coordinates for each point")
    return points


def _prepare(points: Tensor, metric: str) -> Tensor:
    """The points in float64: as indicators for Jaccard, and of unit length for cosines."""
    points = (points != 0 if metric == "jaccard" else points).astype(FLOAT64)
    if metric != "cosine":
        return points
    largest = abs(points.detach()).max(1, keepdims=True)
    points = points / lg.where(largest == 0, 1, largest)  # or the squares could overflow or vanish
    squares = lg.square(points).sum(1, keepdims=True)
    return points / lg.sqrt(lg.where(squares == 0, 1, squares))


def _nearest(query: Tensor, data: Tensor, k: int, length: int, metric: str) -> Tensor:
    """The best `k` of each block of `length` rows, and then the best of those."""
    blocks = -(-len(data) // length)
    padded = lg.pad(data, ((0, blocks * length - len(data)), (0, 0)), constant_values=math.nan)  # NaN comes last
    stacked = padded.rechunk((length, -1)).reshape(blocks, length, data.shape[1])
    if metric == "euclidean" and data.shape[1] <= _FEW_COLUMNS:
        first, *others = (lg.square(query[:, i, None, None] - stacked[:, :, i]) for i in range(data.shape[1]))
        ranks = sum(others, first)
    elif metric == "jaccard":
        ranks = _jaccard(lg.einsum("qc,blc->qbl", query, stacked), query.sum(1)[:, None, None] + stacked.sum(2))
    else:
        ranks = Tensor(apply(NearDistances(k, metric == "cosine"), node_of(query), node_of(stacked)))
    best, places = lg.topk(ranks, k, largest=False)
    candidates = places + length * lg.arange(blocks)[:, None]
    best, candidates = (x.rechunk({1: -1}).reshape(len(query), blocks * k) for x in (best, candidates))
    return lg.take_along_axis(candidates, lg.topk(best, k, largest=False)[1], 1)


def _jaccard(shared: Tensor, sizes: Tensor) -> Tensor:
    return (sizes - 2 * shared) / lg.maximum(sizes - shared, 1)


def _distances(x: Tensor, y: Tensor, metric: str) -> Tensor:
    if metric == "euclidean":
        squares = lg.square(x - y).sum(-1)
        return lg.where(squares == 0, 0, lg.sqrt(squares))
    shared = (x * y).sum(-1)
    if metric == "cosine":
        return lg.where(shared > CLOSE_COSINE, lg.square(x - y).sum(-1) / 2, lg.clip(1 - shared, 0, 2))
    return _jaccard(shared, x.sum(-1) + y.sum(-1))


class _NeighboursEstimator:
    """What the regressor and the classifier share. `fit` only remembers the data."""

    def __init__(self, n_neighbors: int = 5, *, metric: str = "euclidean") -> None:
        self.n_neighbors, self.metric = n_neighbors, metric
        self._known: tuple[Tensor, Tensor] | None = None

    def fit(self, data: Any, targets: Any) -> Self:
        """Remember the rows of `data`, and their `targets`."""
        data, targets = as_points("data", data), Tensor(node_of(targets))
        if targets.shape[:1] != data.shape[:1]:
            raise ShapeError(f"fit: data {data.shape} and targets {targets.shape} have different numbers of rows")
        self._check(targets)
        self._known = data, targets
        return self

    def _check(self, targets: Tensor) -> None:
        """Refuses targets that this estimator cannot predict."""

    def _targets_near(self, query: Any) -> Tensor:
        if self._known is None:
            raise ArgumentError(f"this {type(self).__name__} has no data yet; call fit first")
        data, targets = self._known
        return lg.take(targets, knn(query, data, self.n_neighbors, self.metric)[1], 0)


class KNeighborsRegressor(_NeighboursEstimator):
    """Predicts the mean target of the `n_neighbors` nearest rows, as scikit-learn's does with uniform weights."""

    def predict(self, query: Any) -> Tensor:
        """The mean target of the neighbours of each row of `query`."""
        return self._targets_near(query).mean(1)


class KNeighborsClassifier(_NeighboursEstimator):
    """Predicts by a vote of the `n_neighbors` nearest rows, as scikit-learn's does with uniform weights.

    Labels are integers from zero; `fit` reads them to find the largest.
    """

    def _check(self, targets: Tensor) -> None:
        if targets.ndim != 1 or targets.dtype.kind not in "iub" or not targets.size:
            raise ArgumentError(f"fit: labels are a vector of integers, not {targets.dtype} of shape {targets.shape}")
        lowest, highest = map(int, compute(targets.min(), targets.max()))
        if lowest < 0:
            raise ArgumentError(f"fit: labels run from zero, but one is {lowest}")
        self._classes = highest + 1

    def predict_proba(self, query: Any) -> Tensor:
        """Each class's share of the votes: a column for each label up to the largest."""
        return (self._targets_near(query)[..., None] == lg.arange(self._classes)).mean(1)

    def predict(self, query: Any) -> Tensor:
        """The label with the most votes; of several, the lowest."""
        return self.predict_proba(query).argmax(1)
