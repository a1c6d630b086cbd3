"""The initialisers' laws, and their laziness."""

import math

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from locograd._tensor import evaluation
from locograd.nn import init
from tests.support import assert_same

SHAPE = (40, 30, 4)  # fans of 120 and 160
LAWS = [  # the mean, the deviation, and the largest distance from the mean
    (lambda w: init.uniform_(w, 1, 3), 2, 3**-0.5, 1),
    (lambda w: init.normal_(w, 1, 0.5), 1, 0.5, math.inf),
    (lambda w: init.trunc_normal_(w, 1, 2, -1, 3), 1, 2 * 0.53956, 2),
    (lambda w: init.xavier_uniform_(w, 2), 0, 2 / 140**0.5, 2 * (3 / 140) ** 0.5),
    (lambda w: init.xavier_normal_(w), 0, 140**-0.5, math.inf),
    (lambda w: init.kaiming_uniform_(w, 5**0.5), 0, 360**-0.5, 120**-0.5),
    (lambda w: init.kaiming_normal_(w, mode="fan_out", nonlinearity="relu"), 0, 80**-0.5, math.inf),
    (lambda w: init.orthogonal_(w, 3), 0, 3 / 120**0.5, 3),
    (lambda w: init.constant_(w, 0.5), 0.5, 0, 0),
]


@pytest.mark.parametrize(("fill", "mean", "deviation", "reach"), LAWS)
def test_a_law_is_followed_lazily_whatever_the_chunks(fill, mean, deviation, reach, monkeypatch):
    weights = [nn.Parameter(lg.zeros(SHAPE), chunks=chunks) for chunks in (None, ((25, 0, 15), (7, 23), (4,)))]
    with monkeypatch.context() as patch:
        patch.setattr(evaluation, "start", None)
        for weight in weights:
            lg.random.seed(1)
            assert fill(weight) is weight and weight.is_leaf and weight.requires_grad
    values = weights[0].compute()
    assert weights[1].chunks[0] == (25, 0, 15)
    assert_same(weights[1], values, 1e-7)
    assert abs(values.mean() - mean) <= 0.05 * deviation and values.std() == pytest.approx(deviation, rel=0.03)
    assert abs(values - mean).max() <= reach


def test_truncated_values_are_the_quantiles_of_uniform_ones():
    values = init.trunc_normal_(lg.zeros(1000), a=-1, b=9).compute()
    lg.random.seed(0)
    assert_same(lg.random.uniform(math.erf(-(0.5**0.5)), 1, 1000), np.vectorize(math.erf)(values / 2**0.5), 1e-13)


@pytest.mark.parametrize("shape", [(30, 30), (9, 4), (4, 9)])
def test_orthogonal_matrices_are_so(shape):
    values = init.orthogonal_(lg.zeros(shape)).compute()
    assert_same(np.linalg.svd(values, compute_uv=False), np.ones(min(shape)), 1e-13)


def test_data_can_be_filled_but_a_slice_cannot():
    layer = nn.Linear(3, 2)
    init.eye_(layer.weight.data)
    assert_same(layer.weight, np.eye(2, 3, dtype="float32"))
    init.zeros_(layer.weight[0])
    assert layer.weight.tolist() == [[0, 0, 0], [0, 1, 0]]
    with pytest.raises(ValueError, match="two or more axes"):
        init.xavier_normal_(layer.bias)
