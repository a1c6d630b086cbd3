"""Nearest neighbours are scikit-learn's by brute force, however the points are chunked."""

import numpy as np
import pytest
from sklearn import neighbors

import locograd as lg
from locograd._backends.namespace import HOST
from locograd.learn import _neighbours, _umap
from tests.support import assert_same, chunked_at_random


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(_neighbours, "_BLOCK", 400)


def brute_force(query, data, k, metric):
    return neighbors.NearestNeighbors(n_neighbors=k, algorithm="brute", metric=metric).fit(data).kneighbors(query)


@pytest.mark.parametrize(("metric", "k"), [("euclidean", 1), ("euclidean", 4), ("cosine", 4), ("euclidean", 101)])
def test_neighbours_of_chunked_points(metric, k, pretend, small_blocks):
    pretend(3)
    random = np.random.default_rng(k)
    query, data = random.normal(size=(23, 11)), random.normal(size=(101, 11))
    found = lg.learn.knn(chunked_at_random(random, query), chunked_at_random(random, data), k, metric)
    for actual, expected in zip(lg.compute(*found), brute_force(query, data, k, metric), strict=True):
        assert_same(actual, expected)


def test_jaccard_with_ties_and_empty_sets(anywhere, small_blocks):
    random = np.random.default_rng(0)
    sets = random.random((90, 12)) < 0.2
    sets[[3, 70]] = False
    distances, indices = lg.compute(
        *lg.learn.knn(lg.tensor(sets[:20], chunks=7), lg.tensor(sets, chunks=9), 6, "jaccard")
    )
    assert_same(distances, brute_force(sets[:20], sets, 6, "jaccard")[0])
    every, order = brute_force(sets[:20], sets, 90, "jaccard")
    by_index = np.take_along_axis(every, order.argsort(1), 1)
    assert_same(indices, by_index.round(12).argsort(1, kind="stable")[:, :6])


def test_close_points_in_groups_that_are_far_apart(small_blocks):
    random = np.random.default_rng(0)
    points = random.normal(size=(60, 2)) + 1e9 * random.integers(0, 2, (60, 1))
    expected = np.square(points[:, None] - points).sum(2).argsort(1)[:, :3]
    assert_same(lg.learn.knn(points, chunked_at_random(random, points), 3)[1], expected)


def by_subtraction(points, k):
    distances = np.sqrt(np.square(points[:, None].astype(float) - points).sum(2))
    order = distances.argsort(1, kind="stable")[:, :k]
    return np.take_along_axis(distances, order, 1).astype(points.dtype), order


@pytest.mark.parametrize(("dtype", "apart"), [("float64", 1e8), ("float64", 1e15), ("float32", 1e8)])
def test_groups_that_are_far_apart_in_many_columns(dtype, apart, anywhere, small_blocks):
    random = np.random.default_rng(0)
    groups = random.integers(0, 2, (70, 1)) * (np.arange(12) < 6)
    points = (random.normal(size=(70, 12)) + apart * groups).astype(dtype)
    points[50:55] = points[5:10]
    found = lg.learn.knn(points[:20], lg.tensor(points, chunks=(27, 5)), 4)
    for actual, expected in zip(lg.compute(*found), by_subtraction(points, 4), strict=True):
        assert_same(actual, expected[:20])


@np.errstate(over="ignore")
def test_a_column_whose_squares_overflow():
    points = np.random.default_rng(0).normal(size=(30, 12))
    points[::2, 0] = 1e200
    assert_same(lg.learn.knn(points, points, 3)[1], by_subtraction(points, 3)[1])


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_cosines_of_tiny_angles(scale):
    """Across the axis, the offsets divided by the length along it are the angles."""
    offsets = np.random.default_rng(0).normal(size=(30, 11))
    points = np.column_stack([np.full(30, 1e9), offsets]) * scale
    distances, indices = lg.learn.knn(points, points, 3, "cosine")
    lengths, order = by_subtraction(offsets, 3)
    assert_same(indices, order)
    assert_same(distances * 2e18, lengths**2, 1e-9)


def test_a_row_of_zeros_is_at_a_cosine_distance_of_one():
    data = np.array([[-1.0, 0], [0, 3], [0, 0], [2, 0]])
    distances, indices = lg.learn.knn([[0.0, 0], [1, 0]], data, 3, "cosine")
    assert_same(distances, [[1.0, 1, 1], [0, 1, 1]])
    assert_same(indices, [[0, 1, 2], [3, 1, 2]])


def test_umap_finds_the_same_graph_wherever_the_groups_lie():
    random = np.random.default_rng(0)
    points, groups = random.integers(-99, 99, (40, 12)) / 64, np.arange(40)[:, None] % 2
    near, far = (_umap._graph(lg.tensor(points + apart * groups), 5, "euclidean") for apart in (100, 1e9))
    for actual, expected in zip(far, near, strict=True):
        assert_same(actual, expected.compute())


@pytest.mark.parametrize("columns", [1, 12])
def test_points_far_from_the_origin_and_rows_with_nan(columns):
    data = 1e9 + np.array([[np.nan], [0.0], [3.0], [1.0], [7.0]]) * np.eye(1, columns)
    distances, indices = lg.learn.knn(data[3:4], data, 3)
    assert_same(distances, [[0.0, 1.0, 2.0]])
    assert_same(indices, [[3, 1, 2]])
    assert_same(lg.learn.knn(data[3:4], data, 5)[1], [[3, 1, 2, 4, 0]])


def test_the_whole_distance_matrix_is_never_made(monkeypatch):
    sizes, matmul = [], np.matmul
    monkeypatch.setattr(_neighbours, "_BLOCK", 1 << 14)
    monkeypatch.setattr(HOST, "matmul", lambda *a, **k: sizes.append((made := matmul(*a, **k)).size) or made)
    points = np.random.default_rng(0).random((600, 64))
    assert_same(lg.learn.knn(points, points, 2)[1][:, 0], np.arange(600))
    assert sum(sizes) == 600 * 600 and max(sizes) <= 1 << 14


def test_distances_are_differentiable():
    random = np.random.default_rng(0)
    lg.testing.check_grad(lambda q, d: lg.learn.knn(q, d, 3)[0], random.random((4, 3)), random.random((9, 3)))


def test_the_classifier_and_the_regressor(small_blocks):
    random = np.random.default_rng(0)
    query, data, labels = random.random((15, 9)), random.random((80, 9)), random.integers(0, 4, 80)
    chunked = lg.tensor(data, chunks=(30, 4))
    ours = lg.learn.KNeighborsClassifier(4).fit(chunked, lg.tensor(labels, chunks=17))
    theirs = neighbors.KNeighborsClassifier(4).fit(data, labels)
    assert_same(ours.predict_proba(query), theirs.predict_proba(query))
    assert_same(ours.predict(query), theirs.predict(query))
    expected = neighbors.KNeighborsRegressor(3).fit(data, data[:, :2]).predict(query)
    assert_same(lg.learn.KNeighborsRegressor(3).fit(chunked, chunked[:, :2]).predict(query), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lg.learn.knn(x, x, 6), "k is 6.*5 rows"),
        (lambda x: lg.learn.knn(x, x, 1, "manhattan"), "manhattan"),
        (lambda x: lg.learn.knn(x[:, :1], x, 1), "columns"),
        (lambda x: lg.learn.knn(x[0], x, 1), r"query has shape \(2,\)"),
        (lambda x: lg.learn.KNeighborsClassifier().fit(x, x[:, 0]), "integers"),
        (lambda x: lg.learn.KNeighborsClassifier().fit(x, [0, 1, -1, 0, 0]), "-1"),
        (lambda x: lg.learn.KNeighborsRegressor().fit(x, [1.0]), "rows"),
        (lambda x: lg.learn.KNeighborsRegressor().predict(x), "fit first"),
        (lambda x: lg.learn.umap(x), "n_neighbors is 15"),
        (lambda x: lg.learn.umap(x * np.nan, 2), "NaN"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(lg.LocogradError, match=message):
        call(np.ones((5, 2)))
