"""A zero gradient stays zero through every product, so what the loss leaves out may be NaN or infinite."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from locograd.nn import functional as F
from tests.support import assert_same, chunked_at_random

ENTRIES = np.array([[0, 0, 1, 2, 3, 3], [0, 2, 1, 3, 0, 3]])


def attend(x, w, **options):
    return F.scaled_dot_product_attention(x @ w, x * w[0], x + w[1], **options)


def in_a_layer(kind, *sizes, **options):
    def apply(x, w):
        lg.random.seed(0)
        result = kind(*sizes, **options).astype("float64")(x @ w)
        return result[0] if isinstance(result, tuple) else result

    return apply


# A function of data and weights, their shapes, and where the data is spoilt.
CASES = {
    "matrix and vector": (lambda x, w: x @ w, (5, 3), (3,), (1, 2)),
    "data on the right": (lambda x, w: w @ x, (3, 5), (2, 3), (1, 2)),
    "stacks": (lambda x, w: lg.tanh(x @ w) @ w, (2, 4, 3), (3, 3), (1, 2, 0)),
    "einsum": (lambda x, w: lg.einsum("bij,bjk,kl->lib", x, w, w[0]), (2, 4, 3), (2, 3, 3), (1, 2, 0)),
    "linear and layer norm": (lambda x, w: F.layer_norm(F.linear(x, w, w[:, 0]), 4, w[:, 1]), (5, 3), (4, 3), (1, 2)),
    "sparse weights": (lambda x, w: lg.sparse_coo(ENTRIES, w, (4, 4)) @ x, (4, 3), (6,), (2, 1)),
    "sparse data": (lambda x, w: lg.sparse_coo(ENTRIES, x, (4, 4)) @ w, (6,), (4, 3), (1,)),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), (2, 2, 5, 4), (3, 2, 3, 3), (1, 0, 1, 2)),
    "spoilt filter": (lambda w, x: F.conv2d(x, w, stride=2, groups=2), (4, 1, 2, 2), (2, 2, 5, 4), (1, 0, 1, 0)),
    "transposed": (lambda x, w: F.conv_transpose1d(x, w, stride=2), (2, 2, 5), (2, 3, 3), (1, 0, 2)),
    "attention": (attend, (2, 1, 4, 3), (3, 3), (1, 0, 2, 1)),
    "causal attention": (lambda x, w: attend(x, w, is_causal=True), (1, 2, 4, 3), (3, 3), (0, 1, 2, 1)),
    "biased attention": (lambda x, w: attend(x, w, attn_mask=w), (2, 1, 3, 3), (3, 3), (1, 0, 2, 1)),
    "RNN": (in_a_layer(nn.RNN, 2, 2), (3, 2, 2), (2, 2), (1, 0, 1)),
    "GRU": (in_a_layer(nn.GRU, 2, 2), (2, 2, 2), (2, 2), (1, 0, 1)),
    "LSTM": (in_a_layer(nn.LSTM, 2, 2), (2, 2, 2), (2, 2), (1, 0, 1)),
}


def check(name, spoiler=np.nan, order=1, chunked=False):
    """The derivatives are those with a number in the spoiler's place, which the loss does not depend on."""
    function, data_shape, weight_shape, place = CASES[name]
    random = np.random.default_rng(0)
    clean, weights = random.standard_normal(data_shape), random.standard_normal(weight_shape)
    spoilt = clean.copy()
    spoilt[place] = np.nan
    kept = np.isfinite(function(lg.tensor(spoilt), lg.tensor(weights)).compute())
    assert 0 < kept.sum() < kept.size
    spoilt[place] = spoiler

    def loss(x, w):
        return (lg.where(kept, function(x, w), 0) ** 2).sum()

    def penalty(x, w):
        return sum((grad**2).sum() for grad in lg.grad(loss, (0, 1))(x, w))

    grads = lg.grad(loss if order == 1 else penalty, (0, 1))
    inputs = [chunked_at_random(random, array) if chunked else lg.tensor(array) for array in (spoilt, weights)]
    for actual, expected in zip(lg.compute(*grads(*inputs)), lg.compute(*grads(clean, weights)), strict=True):
        assert np.isfinite(expected).all()
        assert_same(actual, expected, 1e-9)


@pytest.mark.parametrize("name", CASES)
def test_what_the_loss_leaves_out_reaches_no_gradient(name):
    check(name)
    check(name, np.inf, chunked=True)


@pytest.mark.parametrize("name", CASES)
def test_nor_a_second_derivative(name):
    check(name, order=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["convolution", "spoilt filter", "transposed", "attention", "causal attention", "LSTM"]
)
def test_nor_in_a_kernel(name, tune, monkeypatch):
    tune(compiled=True)
    # Fused kernels take long to compile.
    monkeypatch.setattr("locograd._plan.codegen.program._Compiler._pays", lambda *_: False)
    check(name)
    check(name, -np.inf)


@pytest.mark.parametrize("chunks", [-1, 2])
def test_a_row_of_nan_leaves_the_gradient_of_the_other_rows(chunks, anywhere):
    random = np.random.default_rng(0)
    x, y, start = random.standard_normal((6, 3)), random.standard_normal(6), random.standard_normal(3)
    x[4] = np.nan
    others, targets = np.delete(x, 4, 0), np.delete(y, 4)
    data = lg.tensor(x, chunks=chunks)
    for predict in (lambda w: data @ w, lambda w: F.conv1d(data[:, None], w[None, None])[:, 0, 0]):
        w = lg.tensor(start, requires_grad=True)
        lg.nanmean((predict(w) - y) ** 2).backward()
        assert_same(w.grad, 2 * others.T @ (others @ start - targets) / 5)


def test_a_value_and_a_gradient_that_are_not_finite_stay_so():
    x, w = lg.tensor([[np.nan, 1.0, np.inf], [2.0, 3.0, 4.0]]), lg.zeros(3, requires_grad=True)
    assert_same(x @ w, [np.nan, 0.0])
    (x @ w).sum().backward()
    assert_same(w.grad, [np.nan, 4.0, np.inf])


@pytest.mark.parametrize("compiled", [False, True])
def test_the_length_of_a_zero_vector_has_a_zero_gradient(compiled, tune):
    tune(compiled=compiled)
    sparse = lambda x: lg.sparse_coo([[0, 0], [0, 1]], x, (1, 2))  # noqa: E731
    for square in (lambda x: x @ x, lambda x: F.conv1d(x[None, None], x[None, None]), lambda x: sparse(x) @ x):
        assert_same(lg.grad(lambda x, square=square: lg.sqrt(square(x)).sum())(np.zeros(2)), [0.0, 0.0])


@pytest.mark.slow
def test_a_gap_in_large_images_passes_through_two_convolutions(tune, monkeypatch):
    """These go by Winograd's method, whose zeros must be exact."""
    tune(compiled=True)
    monkeypatch.setattr("locograd._plan.codegen.program._Compiler._pays", lambda *_: False)
    random = np.random.default_rng(0)
    clean, w = random.standard_normal((2, 8, 16, 16)), random.standard_normal((8, 8, 3, 3)) / 8
    spoilt, kept = clean.copy(), np.ones((2, 1, 16, 16), bool)
    spoilt[1, 3, 7, 8], kept[1, :, 5:10, 6:11] = np.nan, False
    grad = lg.grad(lambda w, x: lg.where(kept, F.conv2d(lg.tanh(F.conv2d(x, w, padding=1)), w, padding=1), 0).sum())
    assert_same(grad(w, spoilt), grad(w, clean).compute(), 1e-9)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_later_nan_never_reaches_a_causal_query(compiled, tune):
    tune(compiled=compiled)
    x = np.random.default_rng(0).standard_normal((1, 40, 4))
    spoilt = x.copy()
    spoilt[0, 37] = np.nan
    actual, expected = (F.scaled_dot_product_attention(y, y, y, is_causal=True).compute() for y in (spoilt, x))
    expected[0, 37:] = np.nan
    assert_same(actual, expected)
