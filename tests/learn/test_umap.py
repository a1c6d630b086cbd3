"""UMAP keeps neighbours together, and depends on its seed alone."""

import numpy as np
import pytest
from sklearn.manifold import trustworthiness

import locograd as lg
from locograd.learn import _umap
from tests.examples.test_array_examples import printed


def test_groups_stay_together_and_apart():
    random, labels = np.random.default_rng(0), np.arange(90) % 3
    points = random.normal(size=(90, 10)) + 6 * np.eye(10)[labels]
    start, layout = (lg.learn.umap(points, 5, steps=steps).compute() for steps in (0, 40))
    assert trustworthiness(points, layout) > trustworthiness(points, start) + 0.02
    assert (labels[lg.learn.knn(layout, layout, 5)[1].compute()] == labels[:, None]).all()


@pytest.mark.large
def test_the_digits_are_laid_out_faithfully_and_plotted(tmp_path):
    result = printed("embed_digits.py", f"--steps 100 --locales 0 --plot {tmp_path / 'plot.png'}")
    assert result["trustworthiness"] > 0.97 and result["held-out accuracy"] > 0.97
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_graph_is_that_of_the_definition(monkeypatch, pretend):
    pretend(2)
    monkeypatch.setattr(_umap, "_ROWS", 16)
    points, k = np.random.default_rng(0).random((40, 3)), 5
    expected = np.zeros((40, 40))
    for i, distances in enumerate(np.linalg.norm(points[:, None] - points, axis=2)):
        near = distances.argsort()[1 : k + 1]
        gaps, low, high = distances[near] - distances[near[0]], 1e-9, 10
        for _ in range(60):
            sigma = (low + high) / 2
            low, high = (low, sigma) if np.exp(-gaps / sigma).sum() > np.log2(k) else (sigma, high)
        expected[i, near] = np.exp(-gaps / sigma)
    expected = expected + expected.T - expected * expected.T
    neighbours, weights, degrees = lg.compute(*_umap._graph(lg.tensor(points, chunks=7), k, "euclidean"))
    actual = np.zeros((40, 40))
    np.put_along_axis(actual, neighbours, weights, 1)
    np.testing.assert_allclose(actual + actual.T, expected, atol=1e-4)
    np.testing.assert_allclose(degrees, expected.sum(1), atol=1e-4)


def test_the_curve_has_the_published_coefficients():
    assert _umap._fit_curve(0.1) == pytest.approx((1.577, 0.895), abs=1e-3)


def test_only_its_own_seed_counts_and_other_draws_go_on_undisturbed(client):
    points = np.random.default_rng(0).random((30, 4)).repeat(2, 0)
    first = lg.learn.umap(points, 4, 3, steps=2).compute()
    after = lg.random.uniform().item()
    lg.random.seed(0)
    assert lg.random.uniform().item() == after
    again, other = (lg.learn.umap(lg.tensor(points, chunks=25), 4, 3, steps=2, seed=seed).compute() for seed in (0, 1))
    assert first.shape == (60, 3) and np.isfinite(first).all()
    np.testing.assert_allclose(again, first, atol=1e-3)
    assert abs(other - first).max() > 0.1
