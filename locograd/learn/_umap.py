"""UMAP: a layout that keeps a fuzzy graph of nearest neighbours, found by gradient descent."""

import math
from typing import Any

import numpy as np

from locograd import _functions as lg
from locograd import random
from locograd._base.errors import ArgumentError
from locograd._tensor.compute import persist
from locograd._tensor.grad_mode import enable_grad
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor
from locograd.learn._neighbours import as_points, knn
from locograd.optim import Adam

_NEGATIVES = 16  # random points that each point is pushed from in a step
_REPULSION = 5  # over attraction, for each end of an edge
_ROWS = 16_384  # of a chunk of the graph
_FIRST_RATE = 0.5
_BISECTIONS = 20


def umap(
    data: Any,
    n_neighbors: int = 15,
    n_components: int = 2,
    min_dist: float = 0.1,
    steps: int = 500,
    seed: int = 0,
    *,
    metric: str = "euclidean",
) -> Tensor:
    """A float32 UMAP layout of the rows of `data`, in which neighbours stay close. It is computed at once.

    Parameters
    ----------
    data : array_like
        A matrix with a row for each point.
    n_neighbors : int
        How many neighbours a point has, besides itself. More show more of the global structure.
    n_components : int
        The layout's columns.
    min_dist : float
        How closely points may be packed, from 0 to 1.
    steps : int
    seed : int
        The result depends on this, and not on `locograd.random.seed`.
    metric : str
        As for `knn`.
    """
    points = as_points("data", data).detach()
    if not 2 <= n_neighbors < len(points):
        raise ArgumentError(f"umap: n_neighbors is {n_neighbors}, but should be from 2 to below the {len(points)} rows")
    if n_components < 1 or steps < 0 or not 0 <= min_dist <= 1:
        raise ArgumentError(f"umap: {n_components=} must be positive, {steps=} not negative, {min_dist=} from 0 to 1")
    if not lg.isfinite(points).all():
        raise ArgumentError("umap: the data has NaNs or infinities; drop those rows, or fill them in")
    with STREAM.seeded(seed), enable_grad():
        neighbours, weights, degrees = _graph(points, n_neighbors, metric)
        layout = _principal_components(points, n_components).rechunk((_ROWS, -1)).persist().requires_grad_()
        optimizer, curve = Adam([layout]), _fit_curve(min_dist)
        for step in range(steps):
            optimizer.lr = _FIRST_RATE * (1 - step / steps)
            optimizer.zero_grad()
            _loss(layout, neighbours, weights, degrees, *curve).backward()
            optimizer.step()
    return layout.detach().persist()


def _graph(points: Tensor, k: int, metric: str) -> tuple[Tensor, ...]:
    """Each point's neighbours, the weights of its edges to them, and the weight of all edges that meet it."""
    distances, neighbours = persist(*(x[:, 1:].rechunk((_ROWS, -1)) for x in knn(points, points, k + 1, metric)))
    gaps = distances - distances[:, :1]
    # The width is bisected as a logarithm, around the point's own scale.
    scale = lg.maximum(gaps.max(1, keepdims=True), 1e-30)
    middle, reach = lg.zeros_like(scale), 12.0
    for _ in range(_BISECTIONS):
        reach /= 2
        too_wide = lg.exp(-gaps / scale * lg.exp(-middle)).sum(1, keepdims=True) > math.log2(k)
        middle = lg.where(too_wide, middle - reach, middle + reach)
    outward = lg.exp(-gaps / scale * lg.exp(-middle)).astype("float32").persist()

    returns = lg.take(neighbours, neighbours, 0) == lg.arange(len(points), chunks=_ROWS)[:, None, None]
    inward = lg.where(returns, lg.take(outward, neighbours, 0), 0).sum(2)
    either = outward + inward - outward * inward
    weights = lg.where(returns.any(2), either / 2, either)  # both ends list such an edge
    return (neighbours, *persist(weights, lg.scatter_add(weights.sum(1), neighbours, weights)))


def _principal_components(points: Tensor, count: int) -> Tensor:
    """A first layout, about twenty wide, by a few rounds of subspace iteration."""
    points = points.astype("float64")
    centred = points - points.mean(0).compute()
    basis = random.normal(size=(points.shape[1], count + 4)).compute()
    for _ in range(6):
        basis = np.linalg.qr((centred.T @ (centred @ basis)).compute())[0]
    scores = centred @ np.pad(basis, ((0, 0), (0, count)))[:, :count]
    extent = abs(scores).max().item()
    jitter = random.normal(0, 1e-3, scores.shape, chunks=scores.chunks)
    return (scores * (10 / (extent or 1)) + jitter).astype("float32")


def _fit_curve(min_dist: float) -> tuple[float, float]:
    """`a` and `b` for which ``1 / (1 + a * d ** (2 * b))`` is nearest to a flat top with an exponential tail."""
    d = np.linspace(0, 3, 300)[1:]
    wanted, guess = np.exp(-np.maximum(d - min_dist, 0)), np.array([0.0, 1.0])
    slopes = np.stack([np.ones_like(d), 2 * np.log(d)], 1)
    for _ in range(50):  # Gauss-Newton, in log(a) and b
        near = 1 / (1 + np.exp(slopes @ guess))
        guess += np.linalg.lstsq((near * (1 - near))[:, None] * slopes, near - wanted)[0] / 2
    return math.exp(guess[0]), float(guess[1])


def _loss(layout: Tensor, neighbours: Tensor, weights: Tensor, degrees: Tensor, a: float, b: float) -> Tensor:
    def odds_against(others: Tensor, softening: float) -> Tensor:
        return a * lg.exp(b * lg.log(lg.square(layout[:, None] - others).sum(2) + softening))

    strangers = random.integers(0, len(layout), (len(layout), _NEGATIVES), chunks=(_ROWS, -1))
    pull = (weights * lg.log1p(odds_against(lg.take(layout, neighbours, 0), 1e-6))).sum()
    push = (degrees * lg.log1p(1 / odds_against(lg.take(layout.detach(), strangers, 0), 1e-2)).mean(1)).sum()
    return 2 * pull + _REPULSION * push
