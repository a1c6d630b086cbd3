"""Permutations, samples, and integers between arrays of bounds."""

from collections import Counter

import numpy as np
import pytest
import scipy.stats

import locograd as lg
from tests.support import assert_same

P = np.array([0.1, 0.0, 0.2, 0.3, 0.4])
DRAWS = {
    "permutation": lambda chunked, **options: lg.random.permutation(9, **options),
    "shuffled": lambda chunked, **options: lg.random.permutation(chunked(np.arange(12.0).reshape(3, 4)), 1, **options),
    "choice": lambda chunked, **options: lg.random.choice(chunked(np.arange(5) * 2), (3, 4), **options),
    "weighted": lambda chunked, **options: lg.random.choice(5, 20, p=chunked(P), **options),
    "distinct": lambda chunked, **options: lg.random.choice(chunked(np.eye(5)), 3, False, chunked(P), **options),
    "integers": lambda chunked, **options: lg.random.integers(chunked(np.arange(5)), 9, (2, 5), **options),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_does_not_depend_on_chunks(name, pretend):
    expected = DRAWS[name](np.asarray).compute()
    pretend(3)
    lg.random.seed(0)
    result = DRAWS[name](lambda array: lg.tensor(array, chunks=2), chunks=2, dtype=expected.dtype)
    assert result.chunks[0][0] == 2
    assert_same(result, expected)


def test_every_order_is_as_likely():
    orders = Counter(tuple(lg.random.permutation(3, dtype="uint8").tolist()) for _ in range(300))
    assert {tuple(sorted(order)) for order in orders} == {(0, 1, 2)}
    assert len(orders) == 6
    assert scipy.stats.chisquare(list(orders.values())).pvalue > 0.01


def test_a_sample_follows_its_probabilities():
    counts = np.bincount(lg.random.choice(5, 20_000, p=P).compute())
    assert counts[1] == 0
    assert scipy.stats.chisquare(counts[P > 0], 20_000 * P[P > 0]).pvalue > 0.01


def test_a_sample_without_replacement_is_distinct_and_starts_by_its_probabilities():
    samples = np.array([lg.random.choice(5, 4, False, P).compute() for _ in range(300)])
    assert (np.sort(samples) == [0, 2, 3, 4]).all()
    assert scipy.stats.chisquare(np.bincount(samples[:, 0])[P > 0], 300 * P[P > 0]).pvalue > 0.01


def test_a_shuffled_tensor_has_a_gradient():
    x = lg.arange(5.0, chunks=2, requires_grad=True)
    (lg.random.permutation(x) ** 2).sum().backward()
    assert x.grad.tolist() == [0, 2, 4, 6, 8]


def test_integers_stay_within_their_own_bounds():
    low = np.array([-128, 0, 126])
    values = lg.random.integers(low, low + 1, (200, 3), "int8", endpoint=True).compute()
    assert (values.min(0).tolist(), values.max(0).tolist()) == ([-128, 0, 126], [-127, 1, 127])
    assert lg.random.integers(0, [2**64], 50, "uint64").max().item() > 2**63


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: lg.random.integers([0, 5], 5), "empty"),
        (lambda: lg.random.integers(lg.tensor([0, 5]), 5).compute(), "empty"),
        (lambda: lg.random.integers([0, 1], 5, 1), "size"),
        (lambda: lg.random.choice(3, 4, False), "without replacement"),
        (lambda: lg.random.choice(0), "from 0"),
        (lambda: lg.random.choice(2, p=[0.5, 0.6]), "sum to 1"),
        (lambda: lg.random.choice(2, p=lg.tensor([1.5, -0.5])).compute(), "negative"),
        (lambda: lg.random.choice(5, 5, False, P), "5 positive"),
        (lambda: lg.random.choice(4, p=P), r"\(5,\)"),
        (lambda: lg.random.uniform([0, 2], 1), "below low"),
        (lambda: lg.random.normal(0, np.array([1.0, -1.0])), "negative"),
        (lambda: lg.random.normal(0, np.float32(-1)), "negative"),
    ],
)
def test_an_impossible_draw_is_refused(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
